import json
import resource
import shutil
import signal
from functools import cache

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pyrep.agents import cswm
from pyrep.cli import main
from pyrep.errors import BusyError
from pyrep.run.folder import RunFolder
from tests.run.processes import checkpoints, pyrep_process, saves, wait_for_saves

COMMANDS = {
    "cswm": "cswm --env shapes --preset quick --episodes 3 --eval-episodes 20 --width 16 --steps 100",
    "mpr": "mpr --env breakout --steps 150 --warmup 110 --updates-per-step 1 --hidden 8 --batch-size 4 --frame-size 36 "
    "--replay-size 100 --max-episode-steps 90 --eval-episodes 1",
    "care": "care --env reach,door-open --steps 70 --warmup 20 --width 16 --episode-steps 12 --eval-episodes 1 "
    "--eval-every 30 --replay-per-task 50 --scale-rewards --scale-states --batch-per-task 8",
}


def contents(run):
    folder = RunFolder(run)
    rows = [{key: value for key, value in row.items() if key != "wall_s"} for row in folder.read_log()]
    weights = {name: tensor.numpy().tobytes() for name, tensor in folder.checkpoints.load_weights().items()}
    return rows, weights, folder.read_results()["metrics"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @cache
    def run(method):
        main(f"train {COMMANDS[method]} --out {(out := tmp_path_factory.mktemp(method))}".split())
        return contents(out)

    return run


def training(method, run):
    return pyrep_process(f"train {COMMANDS[method]} --checkpoint-seconds 0 --out {run}")


@pytest.mark.parametrize(("method", "moments"), [("cswm", (9, 50)), ("mpr", (60, 125)), ("care", (28, 75))])
def test_killed_twice_a_run_ends_with_the_same_bits(method, moments, tmp_path, uninterrupted):
    """It saves at every step, so the kills mostly land inside a save."""
    for start, moment in zip((training(method, tmp_path), pyrep_process(f"resume {tmp_path}")), moments, strict=True):
        with start as process:
            wait_for_saves(process, tmp_path, moment)
        assert not (tmp_path / "results.json").exists()
        assert 1 <= len(checkpoints(tmp_path)) <= 2
    main(["resume", str(tmp_path)])
    assert contents(tmp_path) == uninterrupted(method)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["model.safetensors"]
    events, rows = EventAccumulator(str(tmp_path / "tensorboard")).Reload(), RunFolder(tmp_path).read_log()
    assert [event.step for event in events.Scalars("wall_s")] == [row["step"] for row in rows]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_saves_and_stops(number, tmp_path):
    with pyrep_process(f"train {COMMANDS['cswm']} --steps 1000000 --out {tmp_path}") as process:
        next(line for line in process.stderr if "step/s" in line)
        with pytest.raises(BusyError, match="in use by another process"):
            cswm.resume(tmp_path)
        assert not checkpoints(tmp_path)
        process.send_signal(number)
        said = process.communicate()[1]
    step = cswm.evaluate(tmp_path)["step"]
    assert step > 0
    assert f"Saved at step {step}. To go on: pyrep resume {tmp_path}" in said
    assert "leaked" not in said
    assert process.returncode in (130, -signal.SIGTERM)
    assert "Traceback" not in said


@pytest.fixture(scope="module")
def _stopped_by_a_full_disk(tmp_path_factory):
    run = tmp_path_factory.mktemp("full")
    with training("cswm", run) as process:
        wait_for_saves(process, run, 20)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))  # writes fail part of the way
        return run, process.communicate()[1]


@pytest.fixture
def stopped(_stopped_by_a_full_disk, tmp_path):
    return shutil.copytree(_stopped_by_a_full_disk[0], tmp_path / "moved")


def test_a_full_disk(_stopped_by_a_full_disk, stopped, uninterrupted, capsys):
    said = _stopped_by_a_full_disk[1]
    assert "cannot write" in said
    assert "Traceback" not in said
    last = saves(stopped)
    main(["resume", str(stopped)])
    assert f"from step {last - 1}." in capsys.readouterr().err
    assert contents(stopped) == uninterrupted("cswm")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"x" * 9, lambda data: b""])
def test_a_torn_checkpoint_and_log_are_passed_over(damage, stopped, uninterrupted, capsys):
    good, last = checkpoints(stopped)[-1], saves(stopped)
    good.with_name(f"state-{last + 1:08}.safetensors").write_bytes(damage(good.read_bytes()))
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 99, "lo')
    main(["resume", str(stopped)])
    said = capsys.readouterr().err
    assert "is damaged" in said
    assert f"from step {last - 1}." in said
    assert contents(stopped) == uninterrupted("cswm")


def test_newer_formats_are_refused_and_left_alone(stopped):
    safetensors.torch.save_file({"x": torch.ones(1)}, checkpoints(stopped)[-1], {"format": "2"})
    before = checkpoints(stopped)
    with pytest.raises(SystemExit, match=r"safetensors: it has format 2.*upgrade pyrep"):
        main(["resume", str(stopped)])
    assert checkpoints(stopped) == before
    (stopped / "config.json").write_text(json.dumps(json.loads((stopped / "config.json").read_text()) | {"format": 2}))
    with pytest.raises(SystemExit, match=r"config\.json: it has format 2"):
        main(["eval", str(stopped)])


def test_a_run_from_a_gpu_goes_on_and_opens_here(stopped):
    """All that a GPU leaves in a checkpoint is its generators' states, which are of another kind."""
    folder, record = RunFolder(stopped), json.loads((stopped / "config.json").read_text())
    state, foreign = folder.checkpoints.latest(), {"cuda": torch.zeros(16, dtype=torch.uint8)}
    state["device_random"] = state["training"]["learner"]["sampler"]["generator"] = foreign
    folder.checkpoints.save(state)
    record["settings"]["device"] = "cuda:7"
    (stopped / "config.json").write_text(json.dumps(record))
    assert cswm.resume(stopped, device="cpu")["metrics"] == cswm.evaluate(stopped, device="cpu")["metrics"]


def test_divergence_names_the_term_and_keeps_a_good_checkpoint(tmp_path):
    with pytest.raises(SystemExit, match=r"(critic|actor)_loss became (nan|-?inf) at step 21"):
        main(f"train {COMMANDS['care']} --learning-rate 1e30 --checkpoint-seconds 0 --out {tmp_path}".split())
    assert all(tensor.isfinite().all() for tensor in RunFolder(tmp_path).checkpoints.latest()["model"].values())


def test_a_finished_run_is_left_as_it_is(tmp_path):
    command = f"train {COMMANDS['cswm']} --steps 2 --out {tmp_path}".split()
    main(command)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    main(["resume", str(tmp_path)])
    with pytest.raises(SystemExit, match="never overwrites"):
        main(command)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
