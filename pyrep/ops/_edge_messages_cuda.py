"""The edge network on CUDA: matrix products, and csrc/cuda/edge_messages.cu between them.

Receivers are taken in runs, so that no temporary tensor is much larger than CHUNK_ELEMENTS.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrep.ops._backend import native
from pyrep.ops._products_cuda import multiply_into
from pyrep.ops.layers import ACTIVATIONS, Layer

CHUNK_ELEMENTS = 2**24

# Backward sums its vector gradients in this many values per stage: enough threads to fill a GPU.
_PARTIAL_ELEMENTS = 2**19


@dataclass
class ChunkedNetwork:
    kernels: Any
    stream: int
    z: Tensor
    mask: Tensor | None
    layers: Sequence[Layer]
    stages: int
    pairs: bool
    mean: bool
    kept: Sequence[Tensor | None]

    def __post_init__(self) -> None:
        batch, self.slots, dim = self.z.shape
        self.nodes, self.senders, self.last = batch * self.slots, self.slots - self.pairs, self.stages - 1
        self.head = self.layers[-1] if len(self.layers) > self.stages else None
        self.halves = self.layers[0].weight.chunk(1 + self.pairs, 1)  # for the receiver, and for the sender
        # Each receiver's number of senders, and where that is zero.
        self.count: Any = self.senders
        self.silent: Tensor | None = None
        if self.mask is not None:
            self.count = ((self.mask.sum(1, keepdim=True) - 1) * self.mask).view(-1, 1)
            self.silent = self.count == 0
            self.count = self.count.clamp(min=1)
        self._adds_bias_once = self.mean or self.senders == 1
        self.rows = self._silenced(self.z.view(-1, dim))

    def forward(self, out: Tensor) -> None:
        out = out.view(self.nodes, -1)
        products = self._project_nodes()
        sums = out if self.head is None else self._new(self.nodes, self.last)
        for run in self._runs():
            inputs, _ = self._reach_last_stage(run, products, reuse=False)
            self._stage(run, self.last, inputs[-1], sums[run.start : run.stop])
        if self.mean:
            sums.div_(self.count)
        if self.head is not None:
            weight, bias = self.head[:2]
            self._product(sums, weight.T, bias if bias is None or self._adds_bias_once else bias * self.count, out)
            if self.silent is not None:
                out.masked_fill_(self.silent, 0)

    def backward(self, grad: Tensor, grads: Sequence[Tensor | None]) -> None:
        z_grad, wanted = grads[0], [grads[i : i + 4] for i in range(2, len(grads), 4)]
        lowest = next(i for i, layer in enumerate(wanted) if any(g is not None for g in (z_grad, *layer)))
        grad = self._silenced(grad.view(self.nodes, -1))
        head_weight_grad, head_bias_grad = (None, None) if self.head is None else wanted[-1][:2]
        if head_bias_grad is not None:
            self._head_bias_gradient(grad, head_bias_grad)
        if lowest > self.last and head_weight_grad is None:
            return

        products = self._project_nodes() if self.kept[0] is None else self.kept[0]
        sums = None if head_weight_grad is None else self._new(self.nodes, self.last)
        sum_grads = grad if self.head is None or lowest > self.last else self._product(grad, self.head.weight)
        sum_grads = sum_grads / self.count if self.mean else sum_grads
        totals, node_grads = _Totals(), None
        if lowest == 0:
            node_grads = torch.empty_like(products, dtype=torch.float32 if self.pairs else None)
        for run in self._runs():
            inputs, activations = self._reach_last_stage(run, products, reuse=True)
            if sums is not None:
                self._stage(run, self.last, inputs[-1], sums[run.start : run.stop])
            upstream = sum_grads[run.start : run.stop]
            for index in range(self.last, lowest - 1, -1):
                # A row's only edge is itself.
                own = node_grads[0, run.start : run.stop] if index == 0 and not self.pairs else None  # type: ignore[index]
                upstream, vector_grads = self._stage_backward(run, index, inputs.pop(), upstream, own)
                for target, value in zip(wanted[index][1:], vector_grads, strict=True):
                    totals.add(target, value)
                if index == 0:
                    if self.pairs:
                        self.kernels.edge_node_gradients(self.stream, self._describe(run), upstream, node_grads)
                    break
                if (weight_grad := wanted[index][0]) is not None:
                    whole = weight_grad if len(run) == self.nodes else None
                    totals.add(weight_grad, self._product(upstream.T, activations[-1], out=whole))
                if index > lowest:
                    upstream = self._product(upstream, self.layers[index].weight, out=activations.pop())
        totals.write()
        if sums is not None:
            self._product(grad.T, sums.div_(self.count) if self.mean else sums, out=head_weight_grad)
        if node_grads is not None:
            self._first_layer_gradients(node_grads.to(grad.dtype), wanted[0][0], z_grad)

    def _first_layer_gradients(self, node_grads: Tensor, weight_grad: Tensor | None, z_grad: Tensor | None) -> None:
        sides, rows = node_grads.unbind(), None
        if weight_grad is not None:
            for side, half in zip(sides, weight_grad.chunk(len(sides), 1), strict=True):
                self._product(side.T, self.rows, out=half)
        if z_grad is not None:
            for side, half in zip(sides, self.halves, strict=True):
                rows = self._product(side, half, rows, z_grad.view_as(self.rows))

    def _head_bias_gradient(self, grad: Tensor, out: Tensor) -> None:
        if self._adds_bias_once:
            torch.sum(grad, 0, out=out)
        elif self.mask is None and grad.dtype == torch.float32:
            torch.sum(grad, 0, out=out).mul_(self.count)
        else:
            out.copy_((grad.float() * self.count).sum(0))

    def _product(self, left: Tensor, right: Tensor, start: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        out = left.new_empty(left.shape[0], right.shape[1]) if out is None else out
        multiply_into(self.kernels, self.stream, out, left, right, start)
        return out

    def _silenced(self, rows: Tensor) -> Tensor:
        return rows if self.silent is None else rows.masked_fill(self.silent, 0)

    def _new(self, rows: int, layer: int) -> Tensor:
        return self.z.new_empty(rows, self.layers[layer].weight.shape[0])

    def _runs(self) -> Iterator[range]:
        widest = max(layer.weight.shape[0] for layer in self.layers[: self.stages])
        step = max(1, CHUNK_ELEMENTS // (widest * self.senders))
        return (range(first, min(first + step, self.nodes)) for first in range(0, self.nodes, step))

    def _describe(self, run: range) -> tuple[Any, ...]:
        return self.nodes, self.slots, self.pairs, run.start, len(run), self.mask

    def _project_nodes(self) -> Tensor:
        products = self.kept[0]
        if products is None:
            products = self.z.new_empty(len(self.halves), self.nodes, self.halves[0].shape[0])
        for side, weight in enumerate(self.halves):
            self._product(self.rows, weight.T, None if side else self.layers[0].bias, products[side])
        return products

    def _reach_last_stage(self, run: range, products: Tensor, *, reuse: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Every stage's input, and the outputs of all but the last."""
        inputs, activations, edges = [products], [], len(run) * self.senders
        for index in range(1, self.stages):
            activations.append(self._new(edges, index - 1))
            self._stage(run, index - 1, inputs[-1], activations[-1])
            kept = self.kept[index]
            inputs.append(self._new(edges, index) if kept is None else kept.narrow(0, run.start * self.senders, edges))
            if kept is None or not reuse:
                self._product(activations[-1], self.layers[index].weight.T, self.layers[index].bias, inputs[-1])
        return inputs, activations

    def _stage(self, run: range, index: int, source: Tensor, out: Tensor, *backward: Tensor) -> None:
        layer = self.layers[index]
        stats, eps = None, -1.0
        if layer.eps is not None:
            stats, eps = source.new_empty(len(run) * self.senders, native.EDGE_STATS, dtype=torch.float32), layer.eps
        activation, summed = ACTIVATIONS.index(layer.activation), index == self.last
        arguments = source, index == 0, activation, eps, layer[2:4], stats, out, summed, *(backward or (None, None))
        self.kernels.edge_stage(self.stream, self._describe(run), *arguments)

    def _stage_backward(
        self, run: range, index: int, source: Tensor, grad: Tensor, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The gradient of the stage's input per edge, and those of its bias, scale and shift."""
        edge_grads = self._new(len(run) * self.senders, index) if out is None else out
        edges, width = edge_grads.shape
        partials = source.new_empty(min(edges, _PARTIAL_ELEMENTS // width + 1), 3, width, dtype=torch.float32)
        self._stage(run, index, source, grad, edge_grads, partials)
        return edge_grads, partials.sum(0)


class _Totals:
    """Sums each run's share of a gradient in float32."""

    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}

    def add(self, target: Tensor | None, share: Tensor) -> None:
        if target is not None and share is not target:
            self._sums[target] = self._sums[target].float().add_(share) if target in self._sums else share

    def write(self) -> None:
        if self._sums:
            torch._foreach_copy_(list(self._sums), list(self._sums.values()))
