"""The benchmarks run, check values, and report. Speed itself is not tested."""

import json
import sys

import pytest

from bench import __main__ as runner
from bench import measure, report, survey, workload
from pyrep.ops.samples import SAMPLES

SMALL = {"batch": 4, "slots": 3, "tensors": 3}


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "matmul_flops", lambda *_: 1e11)
    monkeypatch.setattr(measure, "bandwidth", lambda *_: 1e10)

    def run(op, *flags):
        shape = ",".join(str(SMALL.get(name, 8)) for name in runner.workload_module(op).DIMENSIONS.split(","))
        monkeypatch.setattr(
            sys, "argv", ["bench", op, "--shape", shape, "--seconds", "0.001", "--out", str(tmp_path), *flags]
        )
        runner.main()
        return json.loads((tmp_path / "results.json").read_text())["results"][0]["timings"]

    return run


@pytest.mark.parametrize("op", [op for op in runner.OPS if op not in ("cswm_update", "mpr_update", "care_update")])
def test_every_workload(op, bench):
    timings = bench(op, "--skip", "compiled")
    assert {"pyrep", "eager"} <= timings.keys()
    assert all(timing["total_ms"] > 0 for timing in timings.values())


def test_outputs(bench, tmp_path):
    assert bench("hinge_loss", "--trace")["compiled"]["peak_mb"] > 0
    assert (tmp_path / "results.png").exists()
    assert "pyrep::hinge_loss_backward" in next(tmp_path.glob("trace-*.json")).read_text()


def test_wrong_values_are_not_timed(bench, monkeypatch):
    monkeypatch.setattr(workload.ops, "cosine_loss", lambda pred, *_, **__: pred.sum())
    with pytest.raises(SystemExit, match="pyrep is off by"):
        bench("cosine_loss", "--skip", "compiled")


def test_the_survey_covers_every_op_and_names_the_losers(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["survey", "--shapes", "1", "--work", "1e6", "--seconds", "0.001"])
    monkeypatch.setattr(measure, "seconds_per_call", lambda ways, *_: [f() is None or 2 - i for i, f in ways.items()])
    survey.main()
    lines = capsys.readouterr().out.splitlines()
    families = list(SAMPLES)
    families.insert(families.index("conv2d") + 1, "conv2d_channels_last")
    assert [line.split()[1] for line in lines if line.startswith("Slower") and "(0.50x)" in line] == families


def test_a_loss_is_called_a_loss():
    timings = {"pyrep": report.Timing(1, 2, 0, 0), "eager": report.Timing(1, 1, 0, 0)}
    assert "0.50x SLOWER" in report.table(report.Result("op", "1", "fp32", 1, timings))
