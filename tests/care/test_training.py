import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from pyrep.agents import care
from pyrep.agents.care.config import PRESETS
from pyrep.agents.care.playing import Episodes
from pyrep.cli import main
from pyrep.envs.pool import Pool
from pyrep.errors import InputError
from tests.care.toy import SHIPPED, Echo, echo_tasks
from tests.learners import SMALL_CARE

BRIEF = SMALL_CARE | {
    "steps": 170,
    "update_every": 1,
    "action_repeat": 1,
    "warmup": 40,
    "eval_episodes": 20,
    "learning_rate": 4e-3,
    "temperature": 0.05,
}
BLIND = ("sac", "pcgrad")


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "zero-shot"])
def test_every_preset_learns(preset, tmp_path):
    results = care.train(care.configure(preset=preset, out=tmp_path, **BRIEF), echo_tasks(visible=preset in BLIND))
    assert results["metrics"]["success"] == 1


def test_that_problem_needs_the_tasks_identity(tmp_path):
    assert care.train(care.configure(preset="sac", out=tmp_path, **BRIEF), echo_tasks())["metrics"]["success"] <= 0.6


def test_a_held_out_task_is_solved_from_its_description_alone(tmp_path):
    tasks, steps = echo_tasks(), []

    class Counted(Echo):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    tasks.insert(0, care.Task("unseen", tasks[1].description, partial(Counted, -1)))
    metrics = care.train(care.configure(hold_out="unseen", out=tmp_path, workers=0, **BRIEF), tasks)["metrics"]
    assert (metrics["zero_shot_success"], metrics["success"], len(steps)) == (1, 1, 20)
    assert care.evaluate(tmp_path, tasks)["metrics"].items() <= metrics.items()
    assert care.load(tmp_path).act([[1, 0], [-1, 0]], "unseen").round(1).ravel() == pytest.approx([-0.5, 0.5], abs=0.3)
    assert {path.name for path in tmp_path.glob("*.png")} == {"success.png", "similarity.png", "attention.png"}
    with pytest.raises(InputError, match="needs those tasks again"):
        care.evaluate(tmp_path)


def test_workers_and_evaluations_leave_training_as_it_is(tmp_path):
    def weights(name, **settings):
        config = care.configure(out=tmp_path / name, **BRIEF | {"steps": 60, "eval_episodes": 2} | settings)
        return care.load(care.train(config, echo_tasks(turns=9))["run"]).state_dict()

    torch.testing.assert_close(weights("a", workers=2, eval_every=7), weights("b", workers=0), rtol=0, atol=0)


def test_an_episodes_last_state_is_its_own_and_is_bootstrapped():
    class Clock(Echo):
        def show(self):
            super().show()
            return np.float32([self.left, 0])

    episodes = Episodes(Pool(["clock"], [partial(Clock, turns=9)], 0), 1, max_steps=2, seed=0)
    seen = []
    for _ in range(3):
        before = episodes.states[0, 0]
        episodes.begin(np.zeros((1, 1), np.float32))
        (step,), _ = episodes.end()
        seen.append((before, step.state[0], step.terminated))
    assert seen == [(9, 8, False), (8, 7, False), (9, 8, False)]


def test_a_held_action_stops_at_the_episodes_end():
    episodes = Episodes(Pool(["echo"], [partial(Echo, turns=99)], 0), 1, max_steps=7, seed=0, repeat=3)
    seen = []
    for _ in range(4):
        episodes.begin(np.zeros((1, 1), np.float32))
        (step,), returns = episodes.end()
        seen.append((step.reward, returns))
    assert seen == [(-3, []), (-3, []), (-1, [-7]), (-3, [])]


def test_gymnasium_ids_with_a_file_of_descriptions(tmp_path):
    (tmp_path / "tasks.toml").write_text(f'"Pendulum-v1" = "{SHIPPED["reach-v3"]}"')
    flags = "--steps 12 --warmup 8 --eval-episodes 1 --width 8 --scale-states --scale-rewards"
    main(f"train care --tasks {tmp_path}/tasks.toml {flags} --out {tmp_path}/run".split())
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["protocol"]["name"] == "gymnasium"
    assert -2000 < results["metrics"]["return/Pendulum-v1"] < 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env raech", "unknown task 'raech'. Did you mean 'reach-v3'"),
        ("--env reach,Reach-v2", "reach-v3 is listed twice"),
        ("--env reach --hold-out reach", "no task to train on"),
        ("--env reach --hold-out push", "unknown task to hold out"),
        ("--env reach --episode-steps 501", "at most 500"),
        ("--env reach --top 7", "at most the 6 encoders"),
        ("--env Pendulum-v1", "has no description"),
        ("--env CartPole-v1 --preset sac", "bounded continuous actions"),
        ("--env Pendulum-v1,MountainCarContinuous-v0 --preset sac --workers 2", "same sizes of state and action"),
        ("--env Pendulum-v1 --preset sac --width 1000000", "GB for the model"),
        ("--preset sac,film", "needs a text or table context"),
    ],
)
def test_errors_name_the_cause_and_leave_no_run(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(f"train care {flags} --out {tmp_path}/run".split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_environment_is_named(workers):
    def broken():
        return gymnasium.wrappers.TransformReward(Echo(), lambda _: np.nan)

    pool = Pool(["odd"], [broken], workers)
    pool.run({0: ("reset", 0)})
    with pytest.raises(ArithmeticError, match="odd gave an observation or a reward that is not finite"):
        pool.run({0: ("step", np.zeros(1))})
    pool.close()
