import json
import os
import subprocess
import sys
from functools import partial

import cv2
import metaworld
import numpy as np
import psutil
import pytest
from metaworld.policies import ENV_POLICY_MAP

from pyrep.agents import care
from pyrep.agents.care.playing import Trial, play
from pyrep.agents.care.tasks import find_tasks
from pyrep.cli import main
from pyrep.envs.metaworld import MT10, MetaWorldTask
from pyrep.envs.pool import Pool
from tests.care.toy import SHIPPED
from tests.run.processes import is_alive, pyrep_process, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:Constant")  # the scripted policies' actions exceed their range


def test_the_benchmarks_are_the_packages():
    assert tuple(metaworld.env_dict.MT10_V3) == MT10
    assert set(SHIPPED) == set(metaworld.env_dict.MT50_V3)
    tasks, trained = find_tasks(care.configure(preset="zero-shot"))
    assert (trained, [task.name for task in tasks[8:]]) == (8, ["drawer-open-v3", "window-open-v3"])


def rollout(env, state, policy, steps):
    rows = [state.copy()]
    for _ in range(steps):
        state, reward, _, _, info = env.step(policy.get_action(state.copy()).clip(-1, 1))
        rows.append([*state, reward, info["success"]])
    return np.concatenate(rows)


@pytest.mark.parametrize("name", SHIPPED)
def test_an_episode_is_the_packages_own_whatever_came_before(name):
    """Resuming, and going on after an evaluation, both rest on this."""
    ours, theirs, policy = MetaWorldTask(name, 1), metaworld.ALL_V3_ENVIRONMENTS[name](), ENV_POLICY_MAP[name]()
    rollout(ours, ours.reset(seed=7)[0], policy, 70)
    actual = rollout(ours, ours.reset(seed=3)[0], policy, 70)
    theirs.set_task(ours.variation(3))
    np.testing.assert_array_equal(actual, rollout(theirs, theirs.reset()[0], policy, 70))


def test_seeds_pick_goals_and_no_global_is_touched():
    def goals(env, count):
        return [tuple(env.reset(seed=seed)[0][36:]) for seed in range(count)]

    before = np.random.get_state()[1].copy(), metaworld._N_GOALS
    fixed, full = goals(MetaWorldTask("reach-v3", 0, goals=1), 3), goals(MetaWorldTask("reach-v3", 0), 52)
    assert (len(set(fixed)), len(set(full)), full[50:]) == (1, 50, full[:2])
    assert fixed[0] == full[0] != goals(MetaWorldTask("reach-v3", 1), 1)[0]
    assert any(full[0])  # the goal is visible
    np.testing.assert_equal((np.random.get_state()[1], metaworld._N_GOALS), before)


def test_scripted_policies_pass_the_evaluation_and_standing_still_does_not():
    pool = Pool(MT10, [partial(MetaWorldTask, name, 1) for name in MT10], workers=2)
    policies = [ENV_POLICY_MAP[name]() for name in MT10]

    def scripted(states):
        return np.stack([p.get_action(state.copy()) for p, state in zip(policies, states, strict=True)]).clip(-1, 1)

    solved = [np.mean(task.successes) for task in play(scripted, pool, [Trial(4, True)] * 10, 500)]
    idle = play(lambda states: np.zeros((10, 4)), pool, [Trial(1, True)] * 10, 500)
    pool.close()
    assert min(solved) >= 0.75
    assert np.mean(solved) >= 0.9
    assert [task.successes for task in idle] == [[False]] * 10


def test_through_the_command_line(tmp_path):
    flags = "--preset fixed-goal --steps 20 --warmup 10 --eval-every 10 --width 16"
    main(f"train care --env drawer-close,Reach {flags} --out {tmp_path}/run".split())
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["protocol"]["name"] == "meta-world-fixed-goal"
    assert results["metrics"]["best_success"] >= results["metrics"]["success"]
    command = [sys.executable, "-m", "pyrep", "eval", tmp_path / "run", "--json"]
    assert json.loads(subprocess.check_output(command))["metrics"].items() <= results["metrics"].items()


def test_video(tmp_path):
    care.train(care.configure(env="reach", steps=1, episode_steps=3, eval_episodes=1, width=8, out=tmp_path / "run"))
    command = [sys.executable, "-m", "pyrep", "eval", tmp_path / "run", "--video", tmp_path / "policy.mp4"]
    done = subprocess.run(command, env=os.environ | {"MUJOCO_GL": "osmesa"}, capture_output=True, text=True)
    if "cannot render" in done.stderr or "glGetError" in done.stderr:
        pytest.skip("MuJoCo cannot render without libosmesa6")
    video = cv2.VideoCapture(str(tmp_path / "policy.mp4"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 3, done.stderr
    assert video.read()[1].std() > 10
    assert "Traceback" not in done.stderr


def test_no_worker_outlives_a_killed_run(tmp_path):
    with pyrep_process(f"train care --env reach,push --workers 2 --out {tmp_path}") as run:
        next(line for line in run.stderr if line.startswith("Training in"))
        workers = psutil.Process(run.pid).children()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_alive, workers)))
