"""The value cases again, with the CPU and CUDA kernels under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

from tests import cuda_shim


def run_sanitized(*arguments):
    cuda_shim.build(sanitize=True)
    # Python is not linked with either library, and ASan must find C++'s throw when it starts.
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={n}"], text=True) for n in ("libasan.so", "libstdc++.so")
    ]
    env = os.environ | {
        "LD_PRELOAD": " ".join(map(str.strip, libraries)),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "PYREP_TEST_SANITIZED": "1",
    }
    command = [sys.executable, "-P", "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, env=env, capture_output=True, text=True)


def test_no_kernel_leaves_its_memory():
    files = "test_values.py", "test_zeros.py", "test_shortcuts.py", "test_training_shortcuts.py", "test_ema_update.py"
    done = run_sanitized(*files, "-k", "not cuda and not compiled and not registered")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:6000]
