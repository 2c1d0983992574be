"""Times each op beside its reference on random shapes, to find the sizes that nobody tuned for."""

import argparse
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from bench import measure
from bench.workload import DTYPES, compiled, passes
from pyrep import ops
from pyrep.ops import samples
from pyrep.ops.samples import Sample


@dataclass(frozen=True)
class Family:
    sample: Callable[..., Sample]
    largest: tuple[int, ...]
    work: Callable[..., float] = lambda *sizes: 100 * math.prod(sizes)
    """In multiply-adds, with 100 for each value that is only streamed."""


def _mlp(rows: int, inputs: int, width: int, outputs: int) -> Sample:
    return samples.mlp(rows, inputs, (f"{width} bias relu", f"{width} bias relu", f"{outputs} bias"))


def _edge_network(batch: int, slots: int, dim: int, width: int) -> Sample:
    return samples.edge_network(batch, slots, dim, (f"{width} bias silu", f"{width} bias"), masked=True)


def _conv2d(batch: int, channels: int, side: int, outputs: int, kernel: int, stride: int) -> Sample:
    return samples.conv2d(batch, channels, side, outputs, kernel, stride=stride, padding=kernel // 2, relu=True)


def _frame_maps(batch: int, channels: int, patches: int, hidden: int, moving: int) -> Sample:
    return samples.frame_maps(batch, channels, 5 * patches, hidden, 9, 5, moving)


def _stack_frames(stacks: int, depth: int, side: int, channels: int) -> Sample:
    return samples.stack_frames(stacks, depth, side, side, channels, frames=100)


def _ema_in_place(count: int, size: int) -> Sample:
    """The tests' sample copies its targets, which takes longer than the update."""

    def call(module: Any, *tensors: Tensor) -> Tensor:
        module.ema_update_(tensors[:count], tensors[count:], decay=0.9)
        return tensors[0]

    return replace(samples.ema_update_(count, size), call=call)


def _edge_work(batch: int, slots: int, dim: int, width: int) -> float:
    return batch * slots**2 * (width + 50) * (2 * dim + 2 * width + 200)


def _conv2d_work(batch: int, channels: int, side: int, outputs: int, kernel: int, stride: int) -> float:
    return batch * side**2 * (channels * outputs * kernel**2 / stride**2 + 100 * (channels + outputs))


_CONV2D_SIZES = 256, 256, 128, 256, 8, 4
FAMILIES = {
    "edge_messages": Family(samples.edge_messages, (2048, 64, 256, 1024), _edge_work),
    "edge_network": Family(_edge_network, (2048, 64, 256, 1024), _edge_work),
    "mlp": Family(_mlp, (2**15, 4096, 2048, 512), lambda n, i, w, o: n * (w + 100) * (i + w + o + 100)),
    "conv2d": Family(_conv2d, _CONV2D_SIZES, _conv2d_work),
    "conv2d_channels_last": Family(lambda *sizes: _conv2d(*sizes).channels_last(), _CONV2D_SIZES, _conv2d_work),
    "frame_maps": Family(_frame_maps, (256, 8, 16, 64, 100), lambda n, c, p, h, _: 2000 * n * p**2 * (h + 8) * (c + 2)),
    "rescale": Family(samples.rescale, (2**20, 2**16)),
    "hinge_loss": Family(samples.hinge_loss, (2**18, 64, 1024)),
    "batch_hinge_loss": Family(samples.batch_hinge_loss, (4096, 64, 512), lambda b, k, d: 100 * b**2 * k * d),
    "cosine_loss": Family(samples.cosine_loss, (16, 2**16, 2**14)),
    "count_closer": Family(samples.count_closer, (2**14, 2**14, 1024)),
    "stack_frames": Family(_stack_frames, (1024, 8, 128, 4), lambda n, d, s, c: 200 * n * d * s**2 * c),
    "ema_update_": Family(_ema_in_place, (512, 2**22)),
}


def shapes(family: Family, seed: int, most_work: float) -> Iterator[list[int]]:
    """Each size is log-uniform, from 1 to its largest."""
    draw = random.Random(seed).random
    while True:
        sizes = [round(largest ** draw()) for largest in family.largest]
        if family.work(*sizes) <= most_work:
            yield sizes


def time_shape(sample: Sample, args: argparse.Namespace) -> list[tuple[float, float]]:
    """Our seconds and the reference's: without gradients, and then with the backward pass."""
    torch.compiler.reset()
    wrap = compiled if args.compiled else lambda function: function
    ways = [passes(wrap(partial(sample.call, module)), sample.tensors) for module in (ops, ops.reference)]
    timed = []
    for index, mode in enumerate([torch.no_grad, torch.enable_grad][: 1 + sample.differentiable]):
        with mode():
            seconds = measure.seconds_per_call(dict(enumerate(way[index] for way in ways)), args.device, args.seconds)
        timed.append((seconds[0], seconds[1]))
    return timed


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.survey", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="OP")
    parser.add_argument("--shapes", type=int, default=30, help="how many for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=float, default=2e9, help="the most multiply-adds in a reference's forward")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compiled", action="store_true", help="put both sides through torch.compile")
    parser.add_argument("--seconds", type=float, default=0.03, help="time spent on each measurement")
    args = parser.parse_args()
    rows = []
    for op in args.ops:
        gains: list[list[float]] = []
        for sizes in islice(shapes(FAMILIES[op], args.seed, args.work), args.shapes):
            torch.manual_seed(args.seed)
            timed = time_shape(FAMILIES[op].sample(*sizes).to(DTYPES[args.dtype], args.device), args)
            gains.append([theirs / ours for ours, theirs in timed])
            if min(gains[-1]) < 1:
                both = (f"{1e6 * ours:.0f} µs ({theirs / ours:.2f}x)" for ours, theirs in timed)
                print("Slower:", op, ",".join(map(str, sizes)), *both, flush=True)
        summaries = [f"{statistics.median(column):.1f}x, {min(column):.2f}x" for column in zip(*gains, strict=True)]
        rows.append([op, sum(min(each) < 1 for each in gains), *summaries])
    print(tabulate(rows, ["Op", "Shapes lost", "Forward: median, worst", "With backward"], "github"))


if __name__ == "__main__":
    main()
