"""Builds and loads the binary whose CUDA kernels run on the CPU."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from filelock import FileLock

from pyrep.ops import _backend

HERE = Path(__file__).parent
SANITIZED = "PYREP_TEST_SANITIZED" in os.environ
"""Set in the process that runs under AddressSanitizer."""
EMULATED_SETS = ["avx512_bf16"] if list(_backend.INSTRUCTION_SETS)[-1] in ("avx2", "avx512") else []
"""What the sanitized binary runs that this CPU cannot, since tiles and workspaces change with the vectors' width."""


def build(*, sanitize):
    folder = HERE.parents[1] / "build" / f"shim-{sys.implementation.cache_tag}{'-asan' * sanitize}"
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"], "LD_PRELOAD": ""}
    options = {"SANITIZE": sanitize, "Python_EXECUTABLE": sys.executable, "pybind11_DIR": pybind11.get_cmake_dir()}
    options["PYREP_ONLY_SETS"] = ";".join(["baseline", *(_backend.INSTRUCTION_SETS if sanitize else [])])
    options["EMULATE_AVX512"] = sanitize and bool(EMULATED_SETS)
    configure = ["-S", HERE, "-B", folder, "-GNinja", *(f"-D{key}={value}" for key, value in options.items())]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # xdist's workers share the folder
        for arguments in (configure, ["--build", folder]):
            done = subprocess.run(["cmake", *arguments], env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return next(folder.glob("_native*.so"))


@functools.cache
def load():
    spec = importlib.util.spec_from_file_location("cuda_shim._native", build(sanitize=SANITIZED))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def setting(name):
    """One of the integers that runtime.cpp exports."""
    return ctypes.c_int.in_dll(ctypes.CDLL(load().__file__), name)
