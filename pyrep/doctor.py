"""Says what is installed, and checks every op against its reference on every device present."""

import platform
import sys
from importlib.metadata import version

import torch

from pyrep.ops import _backend
from pyrep.ops.samples import SAMPLES


def describe() -> dict[str, str]:
    """Versions and hardware, as runs and benchmarks record them."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "pyrep": version("pyrep-rl"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "cpu": f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads",
        "instruction set": f"{_backend.cpu.name} (of {', '.join(_backend.INSTRUCTION_SETS)})",
        "cuda targets": _backend.native.CUDA_TARGETS or "none: built without CUDA",
        "gpus": ", ".join(gpus) or "none",
    }


def check(device: str) -> bool:
    """Prints a line for each op, and returns whether all agree with their references."""
    healthy = True
    for name, make in SAMPLES.items():
        torch.manual_seed(0)
        sample, faults = make(), []
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            try:
                if not sample.to(dtype, device).excess() <= 1:
                    faults.append(f"wrong values in {dtype}")
            except RuntimeError as error:
                faults.append(str(error))
        print(f"{device:8}{name:18}{'FAILED: ' + '; '.join(dict.fromkeys(faults)) if faults else 'ok'}")
        healthy = healthy and not faults
    return healthy


def main() -> int:
    for key, value in describe().items():
        print(f"{key:17}{value}")
    print()
    verdicts = [check(device) for device in ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
