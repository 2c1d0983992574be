"""Random calls of every op, and their comparison with the reference, for the tests, benchmarks and `pyrep doctor`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from pyrep import ops

# Relative error, as a norm over each whole result, against the reference in float64.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
# In 16 bits, rounding flips a few ReLUs, which moves gradients by about the square root of the rounding error.
KINKED_TOLERANCE = TOLERANCE | {torch.bfloat16: 0.12, torch.float16: 0.04}


@dataclass(frozen=True)
class Sample:
    call: Callable[..., Tensor]
    """`call(module, *tensors)`, where the module is `ops` or `ops.reference`."""
    tensors: Sequence[Tensor]
    differentiable: bool = True
    kinked: bool = False

    def to(self, dtype: torch.dtype, device: str | torch.device = "cpu") -> Self:
        """A copy whose floating-point tensors are new leaves of this dtype."""
        tensors = [t.detach().to(device, dtype if t.is_floating_point() else t.dtype, copy=True) for t in self.tensors]
        leaves = [t.requires_grad_(self.differentiable and t.is_floating_point()) for t in tensors]
        return replace(self, tensors=leaves)

    def channels_last(self) -> Self:
        """With its images and convolution weights in that layout, which `to` keeps."""
        tensors = [t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in self.tensors]
        return replace(self, tensors=tensors)

    def results(self, module: Any = ops) -> list[Tensor]:
        """The output, then the gradient of each tensor that requires one."""
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return with_gradients(self.call(module, *self.tensors), self.tensors)

    def expected(self) -> list[Tensor]:
        exact = self.to(torch.float64, self.tensors[0].device)
        for copy, tensor in zip(exact.tensors, self.tensors, strict=True):
            copy.requires_grad_(tensor.requires_grad)
        return exact.results(ops.reference)

    def excess(self, results: Sequence[Tensor] | None = None) -> float:
        """The worst error over the tolerance, so 1 or less passes."""
        dtype = self.tensors[0].dtype
        pairs = zip(results or self.results(), self.expected(), strict=True)
        errors = [relative_error(actual, expected.to(actual.dtype)) for actual, expected in pairs]
        gradient_tolerance = (KINKED_TOLERANCE if self.kinked else TOLERANCE)[dtype]
        return max([errors[0] / TOLERANCE[dtype], *(error / gradient_tolerance for error in errors[1:])])


def with_gradients(out: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    if not leaves:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, leaves, probe(out), materialize_grads=True)]


def probe(out: Tensor) -> Tensor:
    """An uneven output gradient that every dtype holds exactly."""
    values = torch.randint(-8, 9, out.shape, generator=torch.Generator().manual_seed(0)) / 8 + 1 / 16
    return values.to(out.device, out.dtype)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite unless both have the same shape, and are finite in the same places."""
    actual, expected = actual.detach().double(), expected.detach().double()
    finite = expected.isfinite()
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), finite):
        return float("inf")
    gap = (actual - expected)[finite].norm()
    return 0.0 if gap == 0 else (gap / expected[finite].norm()).item()


def _weight(width: int, inputs: int) -> Tensor:
    return torch.randn(width, inputs) / max(inputs, 1) ** 0.5


def _mask(batch: int, slots: int) -> Tensor:
    return torch.rand(batch, slots) < 0.7


def edge_messages(batch: int = 6, slots: int = 5, dim: int = 3, width: int = 40, *, masked: bool = False) -> Sample:
    def call(module: Any, *tensors: Tensor) -> Tensor:
        return module.edge_messages(*tensors[:9], mask=tensors[9] if masked else None)

    b1, b2, scale, shift, b3 = torch.randn(5, width) / 4
    w1, w2, w3 = _weight(width, 2 * dim), _weight(width, width), _weight(width, width)
    tensors = [torch.randn(batch, slots, dim), w1, b1, w2, b2, 1 + scale, shift, w3, b3]
    return Sample(call, tensors + [_mask(batch, slots)] * masked, kinked=True)


def _layers(inputs: int, layers: Sequence[str]) -> tuple[list[Tensor], Callable[..., list[ops.Layer]]]:
    """Tensors for layers such as "32 bias norm affine relu", and the function that assembles them."""
    words = [layer.split() for layer in layers]
    tensors: list[Tensor] = []
    plans: list[tuple[list[int | None], float | None, Any]] = []
    for (before, width), layer in zip(pairwise([inputs, *(int(w[0]) for w in words)]), words, strict=True):
        bias, scale, shift = torch.randn(3, width) / 4
        wanted = [True, "bias" in layer, "affine" in layer or "scale" in layer, "affine" in layer]
        places: list[int | None] = []
        for tensor, want in zip([_weight(width, before), bias, 1 + scale, shift], wanted, strict=True):
            places.append(len(tensors) if want else None)
            tensors += [tensor] * want
        activation = layer[-1] if layer[-1] in ops.layers.ACTIVATIONS else "none"
        plans.append((places, 1e-3 if "norm" in layer else None, activation))

    def assemble(values: Any) -> list[ops.Layer]:
        return [ops.Layer._make([*[i if i is None else values[i] for i in places], *rest]) for places, *rest in plans]

    return tensors, assemble


def edge_network(
    batch: int = 4,
    slots: int = 4,
    dim: int = 3,
    layers: Sequence[str] = ("24 bias norm affine silu", "18 gelu", "7 bias"),
    *,
    masked: bool = False,
    aggregate: str = "mean",
) -> Sample:
    weights, assemble = _layers(2 * dim, layers)

    def call(module: Any, z: Tensor, *rest: Tensor) -> Tensor:
        return module.edge_network(z, assemble(rest), mask=rest[-1] if masked else None, aggregate=aggregate)

    tensors = [torch.randn(batch, slots, dim), *weights] + [_mask(batch, slots)] * masked
    return Sample(call, tensors, kinked="relu" in "".join(layers))


def mlp(
    rows: int = 11, dim: int = 9, layers: Sequence[str] = ("24 bias elu", "20 bias norm affine tanh", "3")
) -> Sample:
    weights, assemble = _layers(dim, layers)
    return Sample(
        lambda module, x, *rest: module.mlp(x, assemble(rest)),
        [torch.randn(rows, dim), *weights],
        kinked="relu" in "".join(layers),
    )


def conv2d(
    batch: int = 3, channels: int = 3, side: int = 6, outputs: int = 19, kernel: int = 3, **options: Any
) -> Sample:
    x, weight = torch.randn(batch, channels, side, side + 1), _weight(outputs, channels * kernel**2)
    return Sample(
        lambda module, *tensors: module.conv2d(*tensors, **options),
        [x, weight.view(outputs, channels, kernel, kernel), torch.randn(outputs) / 4],
        kinked=options.get("relu", False),
    )


def frame_maps(
    batch: int = 3, channels: int = 2, side: int = 7, hidden: int = 5, kernel: int = 3, patch: int = 2, moving: int = 30
) -> Sample:
    """`moving` is the percentage of values that differ from the background."""

    def call(module: Any, *tensors: Tensor) -> Tensor:
        return module.frame_maps(tensors[4], *tensors[:4], background=tensors[5], slope=0.1)

    noise = torch.randint(256, (1 + batch, side, side + 1, channels), dtype=torch.uint8)
    frames = noise[1:].where(100 * torch.rand(noise[1:].shape) < moving, noise[0])
    w1 = _weight(hidden, channels * kernel**2).view(hidden, channels, kernel, kernel)
    w2, (scale, shift) = _weight(3, hidden * patch**2).view(3, hidden, patch, patch), torch.randn(2, hidden) / 4
    return Sample(call, [w1, 1 + scale, shift, w2, frames, noise[0]], kinked=True)


def rescale(rows: int = 7, dim: int = 37, *, tied: bool = False, **options: Any) -> Sample:
    x = torch.randn(rows, dim)
    return Sample(lambda module, x: module.rescale(x, **options), [x.clamp(0, 1) if tied else x])


def _states(count: int, batch: int, slots: int, dim: int) -> list[Tensor]:
    """Spread so that some pairs fall inside the default margin, and some outside."""
    return list(torch.randn(count, batch, slots, dim) * torch.rand(batch, 1, 1) / max(dim, 1) ** 0.5)


def hinge_loss(batch: int = 9, slots: int = 5, dim: int = 2, *, anchored: bool = False, **options: Any) -> Sample:
    def call(module: Any, *tensors: Tensor) -> Tensor:
        return module.hinge_loss(*tensors[:3], anchor=tensors[3] if anchored else None, **options)

    return Sample(call, _states(3 + anchored, batch, slots, dim))


def batch_hinge_loss(batch: int = 9, slots: int = 5, dim: int = 2, *, count: int = 2, **options: Any) -> Sample:
    """`count` says how many of pred, target, negative and anchor are given."""

    def call(module: Any, *tensors: Tensor) -> Tensor:
        return module.batch_hinge_loss(*tensors[:3], anchor=tensors[3] if count == 4 else None, **options)

    return Sample(call, _states(count, batch, slots, dim))


def cosine_loss(steps: int = 3, batch: int = 4, dim: int = 21, *, weighted: bool = False, **options: Any) -> Sample:
    def call(module: Any, *tensors: Tensor) -> Tensor:
        return module.cosine_loss(*tensors[:2], weight=tensors[2] if weighted else None, **options)

    pred, noise = torch.randn(2, steps, batch, dim)
    return Sample(call, [pred, pred + noise] + [torch.rand(steps, batch)] * weighted)


def count_closer(queries: int = 9, keys: int = 70, dim: int = 3) -> Sample:
    """Small integers, so that there are ties, and every dtype finds the same ones."""
    tensors = [torch.randint(-2, 3, (rows, dim)).float() for rows in (queries, queries, keys)]
    return Sample(lambda module, *tensors: module.count_closer(*tensors), tensors, differentiable=False)


def stack_frames(
    stacks: int = 5, depth: int = 4, height: int = 6, width: int = 21, channels: int = 1, *, frames: int = 7
) -> Sample:
    stored = torch.randint(256, (frames, height, width, channels), dtype=torch.uint8)
    indices, shifts = torch.randint(-1, frames + 1, (stacks, depth)), torch.randint(-4, 5, (stacks, 2))
    return Sample(
        lambda module, gains, *rest: module.stack_frames(*rest, gains),
        [torch.rand(stacks), stored, indices, shifts],
        differentiable=False,
    )


def ema_update_(count: int = 3, size: int = 37, *, decay: float = 0.9) -> Sample:
    def call(module: Any, *tensors: Tensor) -> Tensor:
        targets = [tensor.clone() for tensor in tensors[:count]]
        module.ema_update_(targets, tensors[count:], decay=decay)
        return torch.cat(targets)

    return Sample(call, list(torch.randn(2 * count, size)), differentiable=False)


SAMPLES: dict[str, Callable[..., Sample]] = {
    make.__name__: make
    for make in (
        edge_messages,
        edge_network,
        mlp,
        conv2d,
        frame_maps,
        rescale,
        hinge_loss,
        batch_hinge_loss,
        cosine_loss,
        count_closer,
        stack_frames,
        ema_update_,
    )
}
