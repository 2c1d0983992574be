"""Whole runs, through the command line."""

import copy
import json
import re

import numpy as np
import pytest
import torch

from pyrep import data
from pyrep.agents import cswm
from pyrep.agents.cswm import authors
from pyrep.agents.cswm.evaluation import slot_match
from pyrep.agents.cswm.model import Spaces
from pyrep.agents.cswm.update import Learner
from pyrep.cli import main
from pyrep.errors import DivergedError
from tests.cswm.test_model import SIZES, parity
from tests.data.test_files import Hostile, write_authors

TINY = "--preset quick --width 16 --conv-width 4 --steps 5 --batch-size 16 --episodes 20 --eval-episodes 30"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pyrep(command):
    main(command.split())


def printed_metrics(command, capsys):
    capsys.readouterr()
    pyrep(command)
    return json.loads(capsys.readouterr().out)["metrics"]


def metrics_of(run):
    with open(f"{run}/results.json") as file:  # noqa: PTH123
        return json.load(file)["metrics"]


def test_learns_shapes(tmp_path, capsys):
    pyrep("train cswm --env shapes --preset quick --steps 1500 --episodes 300 --eval-episodes 1000")
    run = tmp_path / "runs" / "cswm-shapes-1"
    results = json.loads((run / "results.json").read_text())
    metrics = results["metrics"]
    assert metrics["hits1_10step"] > 0.9 > 0.7 > metrics["static_hits1_10step"]
    assert metrics["slot_match"] > 0.95
    assert results["timing"]["update_ms"] > 0
    assert str(run.relative_to(tmp_path) / "slots.png") in capsys.readouterr().out
    assert {path.name for path in run.iterdir()} == {
        ".lock",
        "tensorboard",
        "checkpoints",
        "config.json",
        "horizon.png",
        "metrics.jsonl",
        "results.json",
        "slots.png",
    }
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 10
    assert printed_metrics(f"eval {run} --json", capsys) == metrics

    model, frames = cswm.load(run), data.collect("shapes", 1, 3, seed=9)
    z = model.encode(frames.frames)
    torch.testing.assert_close(model.rollout(z[:1], frames.actions[None])[0], z[1:], atol=0.5, rtol=0)


@pytest.mark.parametrize("env", ["cubes", "balls", "pong", "space_invaders"])
def test_every_world_runs(env):
    pyrep(f"train cswm --env {env} {TINY} --episodes 4 --eval-episodes 4 --episode-steps 10 --out run")
    assert 0 < metrics_of("run")["mrr_10step"] <= 1


def test_a_seed_gives_one_run_from_a_world_or_from_any_file_of_it(tmp_path):
    pyrep("collect --env shapes --episodes 20")
    pyrep("collect --env shapes --episodes 30 --steps 10 --seed 2 --out eval.h5")
    episodes = data.load("shapes-1.h5")
    frames, actions = episodes.frames.reshape(20, 101, 50, 50, 3), episodes.actions.reshape(20, 100)
    np.savez("user.npz", obs=frames / np.float32(255), actions=actions)
    write_authors("theirs.h5", frames, actions)
    sources = [
        "",
        *(f"--data {name} --eval-data eval.h5" for name in ("shapes-1.h5", "user.npz", "theirs.h5")),
        "--seed 2",
    ]
    for index, source in enumerate(sources):
        pyrep(f"train cswm --env shapes {TINY} {source} --out {index}")
    weights = [(tmp_path / str(i) / "checkpoints" / "model.safetensors").read_bytes() for i in range(5)]
    assert weights[0] == weights[1] == weights[2] == weights[3] != weights[4]
    assert metrics_of("0") == metrics_of("3")


def test_a_file_alone_is_split(capsys):
    np.savez("video.npz", frames=np.random.default_rng(0).integers(0, 256, (401, 20, 30), np.uint8))
    pyrep(f"train cswm --data video.npz {TINY} --out run")
    assert metrics_of("run")["episodes_10step"] == 4
    assert printed_metrics("eval run --json", capsys) == metrics_of("run")


@pytest.mark.parametrize("size", SIZES)
def test_an_imported_checkpoint_gets_the_authors_scores(size, capsys):
    file, weights = parity(size)
    torch.save(weights, "model.pt")
    pyrep("import cswm model.pt --out run")
    random = np.random.default_rng(0)
    frames = data.collect("balls" if size == "medium" else "shapes", 130, 1).frames.reshape(130, 2, 50, 50, -1)
    actions = random.integers(0, 6 if size == "medium" else 20, (130, 1))
    metrics = printed_metrics(f"eval run --json --data {write_authors('eval.h5', frames, actions)}", capsys)

    model, read = authors.model_from(weights).eval(), sorted(range(130), key=str)[:100]
    predicted, targets = model.step(model.encode(frames[read, 0]), actions[read, 0]), model.encode(frames[read, 1])
    distances = (targets[:, None] - predicted).square().sum((2, 3))
    ranks = 1 + (distances < distances.diagonal()[:, None]).sum(1)
    assert metrics["paper_hits1_1step"] == pytest.approx((ranks == 1).double().mean().item(), abs=0.011)
    assert metrics["paper_mrr_1step"] == pytest.approx((1 / ranks).mean().item(), abs=0.002)
    assert torch.equal(cswm.load("run").encode(file["obs"]), model.encode(file["obs"]))


def test_collapsed_and_broken_models():
    model, episodes = (
        cswm.WorldModel(cswm.configure(env="shapes", width=8), Spaces(3, 50, 50, 20)),
        data.collect("shapes", 100, 10),
    )
    torch.nn.init.zeros_(model.encoder[5].weight)
    torch.nn.init.zeros_(model.transition.node[5].weight)
    metrics = cswm.score(model, episodes)
    assert (metrics["hits1_10step"], metrics["paper_hits1_10step"]) == pytest.approx((0.01, 1))
    assert metrics["slot_match"] < 0.01
    torch.nn.init.constant_(model.transition.node[5].bias, float("nan"))
    with pytest.raises(DivergedError):
        cswm.score(model, episodes)


def test_slot_match_needs_one_slot_for_each_object():
    episodes = data.collect("shapes", 500, 1)
    positions = torch.from_numpy(episodes.positions[episodes.first_frames])
    assert slot_match(positions.flip(1) @ torch.randn(2, 2) + 3, episodes)["slot_match"] == pytest.approx(1)
    assert slot_match(positions[:, [0] * 5], episodes)["slot_match"] == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train cswm", "give a world with --env"),
        ("train cswm --env shape", "Did you mean 'shapes'"),
        ("train cswm --env shapes --preset quik", "Did you mean 'quick'"),
        ("train cswm --env shapes --steps 0", "steps must be at least 1"),
        ("train cswm --env shapes --sigma nan", "sigma must be"),
        ("train cswm --env shapes --device gpu", "device must be"),
        ("train cswm --env shapes --out .", "in use"),
        (f"train cswm --env shapes {TINY} --slots 3", "must divide among the slots"),
        (f"train cswm --env shapes {TINY} --learning-rate 1e30 --out diverged", "loss became"),
        (f"train cswm --env shapes {TINY} --eval-data wide.h5", "is out of range: actions run from 0 to 19"),
        (f"train cswm --env shapes {TINY} --eval-data small.h5", r"frames of \[50, 50, 3\]"),
        (f"train cswm --env shapes {TINY} --eval-data narrow.h5", "all would go to its first slot"),
        ("train cswm --data absent.h5", "absent.h5 is not a file"),
        ("collect --env shapes --out wide.h5", "exists already"),
        ("eval nowhere", "cannot open the run"),
        ("import cswm hostile.pt", "only tensors are loaded"),
        ("import cswm other.pt", "not a state dict of the authors' C-SWM"),
    ],
)
def test_errors_name_the_cause_and_leave_no_run(command, message, tmp_path, capsys):
    for name, options in {"wide": {"objects": 6}, "small": {"size": 4}, "narrow": {"objects": 1}}.items():
        data.save(data.collect("shapes", 20, 10, **options), f"{name}.h5")
    torch.save({"weights": Hostile()}, "hostile.pt")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "other.pt")
    with pytest.raises(SystemExit) as stop:
        pyrep(command)
    printed = capsys.readouterr()
    assert stop.value.code
    assert re.search(message, f"{stop.value}{printed.err}")
    assert not (tmp_path / "runs").exists()
    assert "ran" not in printed.out


@pytest.mark.parametrize("preset", ["quick", "quick,ae"])
def test_a_late_blow_up_does_not_spoil_the_run(preset, monkeypatch, tmp_path):
    update, weights = Learner.update, {}

    def blowing_up(learner):
        if learner.updates == 85:
            learner.model.transition.node[-1].bias.data += 30
        losses = update(learner)
        weights[learner.updates] = copy.deepcopy(learner.model.state_dict())
        return losses

    def kept_step(run):
        pyrep(f"train cswm --env shapes {TINY} --preset {preset} --steps 100 --out {run}")
        step = json.loads((tmp_path / run / "metrics.jsonl").read_text().splitlines()[-1]).get("kept_step")
        return step, cswm.load(run).state_dict()

    assert kept_step("calm")[0] is None
    monkeypatch.setattr(Learner, "update", blowing_up)
    step, kept = kept_step("blown")
    assert step == 80
    torch.testing.assert_close(kept, weights[80], rtol=0, atol=0)
