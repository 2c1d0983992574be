"""Times pyrep beside its alternatives, after checking that they all compute the same thing."""

import argparse
import importlib
import os
import pkgutil
from pathlib import Path
from typing import Any

import torch

from bench import measure, report, workloads
from bench.workload import DTYPES, Workload
from pyrep.doctor import describe

# Among millions of ReLUs a few flip with any rounding, so these are wider than the tests' limits.
ERROR_LIMITS = {"fp32": 5e-3, "bf16": 0.15, "fp16": 0.15}
# On the CPU torch sums some 16-bit gradients in 16 bits. The table shows how far off that leaves a baseline.
SLOPPY_LIMIT = 0.9
OPS = [module.name for module in pkgutil.iter_modules(workloads.__path__)]


def workload_module(op: str) -> Any:
    """Imported only when asked for, since each has its own dependencies."""
    return importlib.import_module(f"bench.workloads.{op}")


def _form_of(shape: str) -> list[bool]:
    return [size.isdecimal() for size in shape.split(",")]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help=f"any of {', '.join(OPS)} (default: all but the agents' updates)"
    )
    parser.add_argument(
        "--shape", action="append", help="sizes with commas; may be repeated (default: the op's own list)"
    )
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["fp32"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=0.7, help="time spent on each measurement")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="WORD", help="leave out baselines named with these words"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="folder for the table, JSON and plot")
    parser.add_argument("--trace", action="store_true", help="also write a torch.profiler trace of each workload")
    parser.add_argument("--nvtx", action="store_true", help="also run each step in NVTX ranges, for Nsight")
    args = parser.parse_args()
    args.ops = args.ops or [op for op in OPS if op == "ema_update" or not op.endswith("_update")]
    for op in args.ops:
        if op not in OPS:
            parser.error(f"unknown op {op!r}: choose from {', '.join(OPS)}")
        module = workload_module(op)
        for shape in args.shape or ():
            if _form_of(shape) != _form_of(module.SHAPES[0]):
                parser.error(f"--shape for {op} is {module.DIMENSIONS}, such as {module.SHAPES[0]}, not {shape}")
    return args


def run_named_steps(workload: Workload) -> None:
    for name, contender in workload.contenders.items():
        with torch.profiler.record_function(name):
            contender.step()


def time_workload(op: str, shape: str, dtype: str, args: argparse.Namespace) -> report.Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    sizes = [int(size) if size.isdecimal() else size for size in shape.split(",")]
    workload = workload_module(op).set_up(*sizes, dtype=DTYPES[dtype], device=args.device)
    workload.contenders = contenders = {
        name: contender
        for name, contender in workload.contenders.items()
        if name in ("pyrep", "eager") or not any(word in name for word in args.skip)
    }
    errors = {name: contender.error and contender.error() for name, contender in contenders.items()}
    for name, error in errors.items():
        sloppy = dtype != "fp32" and not name.startswith("pyrep")
        if error is not None and not error <= (SLOPPY_LIMIT if sloppy else ERROR_LIMITS[dtype]):
            raise SystemExit(f"{op} {shape} {dtype}: {name} is off by {error:.2g}, so nothing was timed")

    functions = {function: function for c in contenders.values() for function in (c.forward, c.step)}
    seconds = measure.seconds_per_call(functions, args.device, args.seconds)
    timings = {
        name: report.Timing(
            1e3 * seconds[c.forward], 1e3 * seconds[c.step], measure.peak_bytes(c.step, args.device) / 1e6, errors[name]
        )
        for name, c in contenders.items()
    }
    if args.trace:
        with torch.profiler.profile() as trace:
            run_named_steps(workload)
        trace.export_chrome_trace(str(args.out / f"trace-{op}-{shape.replace(',', 'x')}-{dtype}.json"))
    if args.nvtx:
        with torch.autograd.profiler.emit_nvtx():
            run_named_steps(workload)
    arithmetic = workload.flops and workload.flops / measure.matmul_flops(DTYPES[dtype], args.device)
    floor = max(arithmetic, workload.traffic / measure.bandwidth(args.device))
    return report.Result(op, shape, dtype, 1e3 * floor, timings)


def main() -> None:
    args = parse()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    args.out.mkdir(parents=True, exist_ok=True)
    allocator = [f"{key}={value}" for key, value in os.environ.items() if key.startswith(("MALLOC_", "THP_MEM"))]
    machine = describe() | {"device": args.device, "allocator": " ".join(allocator) or "default"}
    results = []
    for op in args.ops:
        for dtype in args.dtype:
            for shape in args.shape or workload_module(op).SHAPES:
                results.append(time_workload(op, shape, dtype, args))
                print(report.table(results[-1]), end="", flush=True)
                report.write(results, machine, args.out)  # each time, so that a run cut short still reports
    print(f"\nWritten to {args.out}")


if __name__ == "__main__":
    main()
