"""From evaluation episodes to a run's scores, and the protocol that they were taken under."""

import statistics
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from pyrep.agents.care.config import Config
from pyrep.agents.care.model import Agent
from pyrep.agents.care.playing import Played, Trial, play
from pyrep.agents.care.tasks import Task, in_metaworld, maker_of
from pyrep.envs.pool import Pool


def new_pool(tasks: Sequence[Task], config: Config) -> Pool:
    return Pool([task.name for task in tasks], [maker_of(task, config) for task in tasks], config.workers)


class Evaluation:
    def __init__(self, agent: Agent, tasks: Sequence[Task], pool: Pool, episodes: int) -> None:
        self.agent, self.tasks, self.pool, self.config = agent, tasks, pool, agent.config
        # Given its goal, nothing in Meta-World is random, so a second episode would only repeat the first.
        self.trials = [
            Trial(min(episodes, self.config.goals), True) if in_metaworld(task) else Trial(episodes, False)
            for task in tasks
        ]

    def play(self, pause: Callable[[], None] | None = None) -> list[Played]:
        return play(self.agent.act, self.pool, self.trials, self.config.episode_steps, pause)

    def scores(self, played: Sequence[Played]) -> dict[str, float]:
        """An episode that stops at its first success has no return worth reporting."""
        by_kind: dict[str, dict[int, float]] = {"success": {}, "return": {}}
        for index, (trial, (successes, returns, _)) in enumerate(zip(self.trials, played, strict=True)):
            if any(success is not None for success in successes):
                by_kind["success"][index] = statistics.fmean(map(bool, successes))
            if returns and not trial.until_success:
                by_kind["return"][index] = statistics.fmean(returns)
        means: dict[str, float] = {}
        each: dict[str, float] = {}
        for kind, values in by_kind.items():
            each |= {f"{kind}/{self.tasks[index].name}": value for index, value in values.items()}
            for prefix, trained in (("", True), ("zero_shot_", False)):
                if group := [
                    value for index, value in values.items() if (index < self.agent.spaces.trained) == trained
                ]:
                    means[prefix + kind] = statistics.fmean(group)
        return means | each

    def protocol(self) -> dict[str, Any]:
        config, names, trained = self.config, self.agent.names, self.agent.spaces.trained
        episodes = max(trial.episodes for trial in self.trials)
        details = {"tasks": sorted(names[:trained]), "held_out": sorted(names[trained:]), "steps": config.steps}
        details |= {"episode_steps": config.episode_steps, "eval_episodes": episodes, "eval_every": config.eval_every}
        if not all(map(in_metaworld, self.tasks)):
            return {"name": "gymnasium", **details}
        known = {(50, 500, 50): "meta-world", (1, 150, 1): "meta-world-fixed-goal"}
        name = known.get((config.goals, config.episode_steps, episodes), "meta-world-custom")
        versions = {package: version(package) for package in ("metaworld", "mujoco")}
        return {"name": name, **details, "goals": config.goals, "rewards": "v2", **versions}
