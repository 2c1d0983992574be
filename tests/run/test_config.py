import subprocess
import sys
from dataclasses import fields

import pytest
from tyro._docstrings import get_field_docstring

from pyrep.agents import METHODS, package_of
from pyrep.cli import COMMANDS, main
from pyrep.run.folder import RunFolder


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_is_documented(method):
    kind = package_of(method).Config
    assert [field.name for field in fields(kind) if not get_field_docstring(kind, field.name, ())] == []


@pytest.mark.parametrize("command", [*(f"train {method}" for method in METHODS), *COMMANDS])
def test_help_waits_for_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pyrep", *command.split(), "--help"], capture_output=True, text=True
    )
    assert (done.returncode, "usage" in done.stdout) == (0, True)
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "ray", "matplotlib"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_file_which_overrides_its_preset(encoding, tmp_path):
    text = 'env = "shapes"\r\npreset = "quick"\r\nsteps = 9\r\neval-episodes = 0\r\nepisodes = 2\r\nout = "run"'
    (tmp_path / "run.toml").write_bytes(text.encode(encoding))
    main(f"train cswm --config {tmp_path}/run.toml --steps 1".split())
    expected = {"steps": 1, "eval_episodes": 0, "episodes": 2, "width": 128}
    assert RunFolder(tmp_path / "run").settings.items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = 0.1", "unknown setting 'learning_rat'. Did you mean 'learning_rate'"),
        ("discount = 1.5", "discount must be from 0 to 1, not 1.5"),
        ("discount = nan", "discount must be from 0 to 1, not nan"),
        ('steps = "ten"', "steps must be of type int"),
        ("seed = [1, 2]", "seed must be of type int"),
        ('precision = "bf17"', "Did you mean 'bf16'"),
        ('preset = "qiuck"', "Did you mean 'quick'"),
        ("n-step = 1\nn_step = 2", "n_step is given twice"),
        ("env = pong", r"cannot read .*line 1"),
        ("replay_size = 10_000_000_000\nsteps = 10_000_000_000", "GB for the replay buffer"),
    ],
)
def test_a_bad_file_is_refused_before_any_run_exists(text, message, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(f"train mpr --config {tmp_path}/run.toml --out {tmp_path}/run".split())
    assert not (tmp_path / "run").exists()
