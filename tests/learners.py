"""Small learners on random data. They need no emulator, which a GPU machine may lack."""

import numpy as np
import torch

from pyrep import data
from pyrep.agents import care, cswm, mpr
from pyrep.agents.care import model as care_model
from pyrep.agents.care import update as care_update
from pyrep.agents.cswm import datasets, sampling
from pyrep.agents.cswm import update as cswm_update
from pyrep.agents.mpr import model as mpr_model
from pyrep.agents.mpr import update as mpr_update
from pyrep.data.task_replay import TaskReplay

SMALL_CARE = {"width": 32, "depth": 2, "context_size": 16, "module_width": 16, "modules": 2, "batch_per_task": 32}


def cswm_learner(device="cpu", **settings):
    torch.manual_seed(0)
    config = cswm.configure(**{"env": "shapes", "width": 16, "conv_width": 4, "batch_size": 8, "steps": 16} | settings)
    episodes = data.collect(config.env, 3, 7)
    model = cswm.WorldModel(config, datasets.spaces_of(config, episodes, None)).to(device)
    return cswm_update.Learner(model, sampling.Sampler(episodes, config, torch.device(device)))


def add_frames(replay, count):
    random = np.random.default_rng(replay.count)
    for step in range(replay.count, replay.count + count):
        replay.add(random.integers(256, size=(44, 44, 1), dtype=np.uint8), step % 3, step % 4 == 0, step % 17 == 16)


def mpr_learner(device="cpu", **settings):
    torch.manual_seed(0)
    config = mpr.configure(**{"frame_size": 44, "hidden": 16, "batch_size": 8} | settings)
    replay = mpr_update.new_replay(config, (44, 44, 1), 80, torch.device(device))
    add_frames(replay, 60)
    return mpr_update.Learner(mpr.Agent(config, mpr_model.Spaces(1, 3)).to(device), replay)


def add_transitions(replay, count):
    random = np.random.default_rng(replay.count)
    for _ in range(count):
        states, next_states = random.normal(size=(2, 3, 5))
        replay.add(states, random.uniform(-1, 1, (3, 2)), random.normal(size=3), next_states, random.random(3) < 0.2)


def care_learner(device="cpu", **settings):
    torch.manual_seed(0)
    config = care.configure(**SMALL_CARE | settings)
    replay = TaskReplay(60, 3, 5, 2, scale_rewards=config.scale_rewards, device=torch.device(device))
    add_transitions(replay, 40)
    agent = care.Agent(config, care_model.Spaces(5, 2, dict.fromkeys("abc", ""), 3, 12), torch.randn(3, 12))
    return care_update.Learner(agent.to(device), replay)


CASES = {
    "cswm": (cswm_learner, {}),
    "cswm-cubes-mixed": (cswm_learner, {"env": "cubes", "negatives": "mixed"}),
    "cswm-vae": (cswm_learner, {"preset": "vae"}),
    "mpr": (mpr_learner, {}),
    "mpr-no-aug-bf16": (mpr_learner, {"preset": "no-aug", "precision": "bf16"}),
    "care": (care_learner, {"scale_rewards": True}),
    "care-pcgrad": (care_learner, {"preset": "pcgrad"}),
    "care-modular": (care_learner, {"preset": "soft-modularization"}),
}
