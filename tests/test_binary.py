"""Loading the binary: errors are clear, and the instruction set suits the CPU."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from pyrep import doctor
from pyrep.ops import _backend


def python(code, *, prefix=(), **env):
    command = [*prefix, sys.executable, "-P", "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "broken"])
def test_a_bad_binary_is_a_clear_error(content, tmp_path):
    package = tmp_path / "pyrep"
    shutil.copytree(_backend.__file__.removesuffix("/ops/_backend.py"), package, ignore=shutil.ignore_patterns("*.so"))
    (package / "__init__.py").write_text("")  # so that it does not look for an installed binary
    if content:
        (package / "_native.so").write_bytes(content)
    # Only the standard finders, since an editable install's would lead back to the real binary.
    done = python(f"import sys; del sys.meta_path[:-3]; sys.path.insert(0, {str(tmp_path)!r}); import pyrep.ops")
    assert "ImportError: pyrep's compiled module is missing or broken" in done.stderr


def test_the_instruction_set_can_be_chosen():
    slowest, code = next(iter(_backend.INSTRUCTION_SETS)), "from pyrep.ops import _backend; print(_backend.cpu.name)"
    assert python(code, PYREP_ISA=slowest).stdout.strip() == slowest
    assert "PYREP_ISA is 'mmx', but this CPU runs only" in python(code, PYREP_ISA="mmx").stderr


def test_ops_need_only_torch():
    code = "import torch, sys; before = set(sys.modules); import pyrep.ops; print(*set(sys.modules) - before)"
    assert {name.partition(".")[0] for name in python(code).stdout.split()} - {"torch"} == {"pyrep"}


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86 and qemu-user")
@pytest.mark.parametrize(("model", "expected"), [("Nehalem", "baseline (of baseline)"), ("Haswell", "avx2 (of")])
def test_an_old_cpu_gets_code_that_it_can_run(model, expected):
    # Without NumPy, whose BLAS may have been told to assume the host's CPU.
    code = "import sys; sys.modules['numpy'] = None; from pyrep import doctor; exit(doctor.main())"
    done = python(code, prefix=["qemu-x86_64", "-cpu", model], PYREP_ISA="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert expected in done.stdout


def test_doctor(capsys, monkeypatch):
    assert doctor.main() == 0
    assert "instruction set" in capsys.readouterr().out
    monkeypatch.setattr("pyrep.ops.reference.hinge_loss", lambda pred, *_, **__: pred.sum())
    assert doctor.main() == 1
    assert "hinge_loss        FAILED: wrong values" in capsys.readouterr().out
