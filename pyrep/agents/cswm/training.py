"""What C-SWM gives the training loop."""

import sys
import zlib
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from pyrep.agents.cswm import datasets
from pyrep.agents.cswm.config import Config
from pyrep.agents.cswm.evaluation import outcome_of
from pyrep.agents.cswm.extractor import CONVS
from pyrep.agents.cswm.fallback import Fallback
from pyrep.agents.cswm.figures import horizon_figure, slots_figure
from pyrep.agents.cswm.model import WorldModel
from pyrep.agents.cswm.sampling import Sampler
from pyrep.agents.cswm.update import Learner
from pyrep.data import Episodes
from pyrep.errors import InputError
from pyrep.progress import Bar
from pyrep.run.device import build_if_fits
from pyrep.run.folder import Outcome, RunFolder
from pyrep.run.monitor import Monitor
from pyrep.run.training import Training


class CswmTraining(Training):
    method = "cswm"
    checkpointed = ("learner", "fallback")
    model: WorldModel

    def __init__(self, config: Config, device: torch.device) -> None:
        if config.env is None and config.data is None:
            raise InputError("give a world with --env, or a file with --data")
        self.config, self.name = config, config.data.stem if config.data else str(config.env)
        self.episodes, self.held_out = datasets.training_and_evaluation(config)
        spaces = datasets.spaces_of(config, self.episodes, self.held_out)
        maps = spaces.height * spaces.width * config.conv_width // CONVS[config.extractor][0].stride ** 2
        per_frame = 4 * (maps + 2 * config.slots * config.width) + self.episodes.frames[0].size
        batch = 2 * min(config.batch_size, self.episodes.transitions) * per_frame
        sizes = {"the frames": self.episodes.frames.nbytes, "a batch": batch}
        torch.manual_seed(config.seed)  # again, since a user's environment may have drawn from it
        self.model = build_if_fits(partial(WorldModel, config, spaces), sizes, device, copies=5)
        for episodes in filter(None, (self.episodes, self.held_out)):
            datasets.check_suits(self.model, episodes)
        self.facts = {"spaces": asdict(spaces), "data": _fingerprint(self.episodes) if config.data else None}
        self.learner = Learner(self.model, Sampler(self.episodes, config, device))
        self.fallback = Fallback(self.model, config.steps)

    def step(self, monitor: Monitor) -> None:
        comparable = self.learner.in_last_phase  # an autoencoder's loss says nothing about its transition's
        losses = monitor.update(self.learner.update)
        if comparable and (kept := self.fallback.note(monitor.step + 1, losses)):
            monitor.record({"kept_step": kept})
            Bar.write(f"The loss rose and stayed high, so the weights of step {kept} are kept.", sys.stderr)

    def finish(self, folder: RunFolder) -> Outcome:
        outcome = outcome_of(self.model, self.config, self.held_out)
        slots_figure(self.model, self.held_out or self.episodes).savefig(folder.path / "slots.png", dpi=100)
        if "hits1_1step" in outcome.metrics:
            horizon_figure(outcome.metrics).savefig(folder.path / "horizon.png", dpi=100)
        return outcome


def _fingerprint(episodes: Episodes) -> int:
    """So that a run never resumes on a file that has changed."""
    total = 0
    for array in (episodes.frames, episodes.lengths, episodes.actions):
        total = total if array is None else zlib.crc32(np.ascontiguousarray(array).data, total)
    return total
