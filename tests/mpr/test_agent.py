import copy
import importlib
import json

import cv2
import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyrep.agents import mpr
from pyrep.agents.mpr.config import PRESETS
from pyrep.agents.mpr.model import Noise, Spaces, dropped
from pyrep.agents.mpr.scores import metrics_of
from pyrep.agents.mpr.update import projected
from pyrep.cli import main
from tests.learners import mpr_learner


class Signals(gymnasium.Env):
    """One of three bands is lit. Naming it scores 1, for ten turns."""

    observation_space = gymnasium.spaces.Box(0, 255, (36, 36), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def show(self):
        self.band = self.np_random.integers(3)
        return np.repeat(np.arange(3) == self.band, 12 * 36).reshape(36, 36).astype(np.uint8) * 255

    def step(self, action):
        reward = float(action == self.band + 1)
        return self.show(), reward, False, False, {}


gymnasium.register("Signals-v0", Signals, max_episode_steps=10)


def test_solves_a_tiny_pixel_game(tmp_path):
    sizes = {
        "frame_size": 36,
        "stack": 1,
        "hidden": 32,
        "prediction_steps": 1,
        "n_step": 1,
        "discount": 0.3,
        "max_return": 2,
    }
    schedule = {"steps": 500, "warmup": 100, "updates_per_step": 1, "learning_rate": 1e-3, "eval_episodes": 20}
    results = mpr.train(mpr.configure(env="Signals-v0", out=tmp_path, **sizes, **schedule))
    assert results["metrics"]["score"] > 9.5  # random play scores 3.3


@pytest.mark.parametrize("settings", [*({"preset": name} for name in PRESETS), {"precision": "bf16"}], ids=str)
def test_every_trainable_parameter_moves_and_no_momentum_one_gets_a_gradient(settings):
    learner = mpr_learner(**settings)
    agent, before = learner.agent, copy.deepcopy(learner.agent)
    assert all(value.isfinite() for _ in range(2) for value in learner.update().values())
    for (name, new), old in zip(agent.named_parameters(), before.parameters(), strict=True):
        assert (new.grad is None) == ("momentum" in name), name
        assert not torch.equal(new, old), name


def test_native_and_reference_ops_give_the_same_losses(monkeypatch, float64):
    def losses():
        learner = mpr_learner(learning_rate=1e-3, decay=0.5)
        return [learner.update() for _ in range(5)]

    native = losses()
    monkeypatch.setattr("pyrep.ops._backend.has_kernel", lambda _: False)
    monkeypatch.setattr("pyrep.ops._shortcuts._shortcuts", {})
    monkeypatch.setattr(importlib.import_module("pyrep.ops.ema_update"), "_run_directly", lambda *_: False)
    torch.testing.assert_close(losses(), native, rtol=1e-5, atol=1e-6)


def test_an_update_reads_nothing_back():
    """Meta tensors have no values, so any read would raise."""
    learner = mpr_learner("meta")
    batch = learner.replay.sample(8)
    assert learner.losses(batch)[0].is_meta
    learner.replay.prioritise(batch.entries, batch.returns)


def test_gradients_are_clipped():
    learner = mpr_learner(max_grad_norm=1e-3)
    assert learner.update()["grad_norm"] > 0.01
    first_moments = [state["exp_avg"] for state in learner.optimiser.state.values()]
    assert torch.nn.utils.get_total_norm(first_moments) == pytest.approx(0.1 * 1e-3, rel=1e-3)


def test_the_papers_parameter_count():
    agent = mpr.Agent(mpr.configure(), Spaces(1, 6))
    assert sum(p.numel() for p in agent.parameters() if p.requires_grad) == 3_813_866


def test_the_distributional_projection():
    probabilities, moved = torch.tensor([[0.5, 0.25, 0.25]]), torch.tensor([[-9, 0.25, 1]])
    assert projected(probabilities, moved, torch.tensor([-1.0, 0, 1])).tolist() == [[0.5, 0.1875, 0.3125]]


def test_noise_equals_a_noisy_weight():
    noise, x = Noise(5, 3, 0.5), torch.randn(4, 5)
    torch.manual_seed(1)
    out = noise(x, draws=2)
    torch.manual_seed(1)
    for rows, actual, normal in zip(x.chunk(2), out.chunk(2), torch.randn(2, 8), strict=True):
        outer, inner = (normal.sign() * normal.abs().sqrt()).split([3, 5])
        torch.testing.assert_close(actual, F.linear(rows, noise.weight * outer.outer(inner), noise.bias * outer))


def test_human_normalised_scores():
    assert metrics_of([14.6, -20.7], "pong")["human_normalised"] == pytest.approx(0.5)
    assert "human_normalised" not in metrics_of([1], "tetris")


def test_atari_through_the_command_line(tmp_path, capsys):
    flags = "--steps 40 --warmup 36 --eval-episodes 2 --max-episode-steps 200 --hidden 8"
    main(f"train mpr --env ALE/MsPacman-v5 {flags} --out {tmp_path / 'run'}".split())
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert (results["protocol"]["env"], results["metrics"]["score"] >= 10) == ("ms_pacman", True)
    assert "latent_spread" in (tmp_path / "run" / "metrics.jsonl").read_text()
    capsys.readouterr()
    main(f"eval {tmp_path / 'run'} --json --video {tmp_path / 'game.mp4'}".split())
    assert json.loads(capsys.readouterr().out)["metrics"] == results["metrics"]
    assert cv2.VideoCapture(str(tmp_path / "game.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 200


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_dropout_keeps_each_value_independently_and_the_mean(share):
    maps = torch.ones(4001, 3, 7, 7, requires_grad=True)
    out = dropped(maps, share)
    assert out[out != 0].sub(1 / (1 - share)).abs().max() < 1e-3 / (1 - share)
    lost = (out == 0).permute(0, 2, 3, 1).flatten()[:-3].view(-1, 4).float()  # as they share a random word
    assert (lost.mean(0) - share).abs().max() < 0.005
    assert (lost.T.cov() * (1 - torch.eye(4))).abs().max() < 0.003
    assert torch.equal(torch.autograd.grad(out.sum(), maps)[0], out)
