"""The worlds. Importing this registers pyrep/Shapes-v0, pyrep/Cubes-v0 and pyrep/Balls-v0 with Gymnasium."""

import gymnasium

gymnasium.register("pyrep/Shapes-v0", "pyrep.envs.grid:GridEnv", max_episode_steps=100, kwargs={"look": "shapes"})
gymnasium.register("pyrep/Cubes-v0", "pyrep.envs.grid:GridEnv", max_episode_steps=100, kwargs={"look": "cubes"})
gymnasium.register("pyrep/Balls-v0", "pyrep.envs.balls:BallsEnv")
