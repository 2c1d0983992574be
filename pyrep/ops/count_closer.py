"""The counting behind a ranking metric."""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._checks import check_float, check_like
from pyrep.ops._distances import empty_panels
from pyrep.ops._op import Op
from pyrep.ops._precision import autocast_loss_inputs, widened


def count_closer(queries: Tensor, matches: Tensor, keys: Tensor) -> Tensor:
    """For each query, how many keys are closer to it than its match is, and how many are exactly as close.

    `queries` and `matches` are [N, D], and `keys` is [M, D]. The result is int64 [N, 2]. Distances are Euclidean,
    come from explicit differences, and are never stored. A NaN distance is neither closer nor tied.
    """
    queries, matches, keys = autocast_loss_inputs(queries, matches, keys)
    check_float("queries", queries, "ND")
    check_like("matches", matches, "queries", queries, queries.shape)
    check_float("keys", keys, "MD")
    check_like("keys", keys, "queries", queries, (keys.shape[0], queries.shape[1]))
    return _op([widened(tensor.detach()) for tensor in (queries, matches, keys)])


def reference(queries: Tensor, matches: Tensor, keys: Tensor) -> Tensor:
    distances = (widened(queries)[:, None] - widened(keys)).square().sum(-1)
    bar = (widened(queries) - widened(matches)).square().sum(-1, keepdim=True)
    return torch.stack([(distances < bar).sum(1), (distances == bar).sum(1)], 1)


class CountCloser(Op):
    name = "count_closer"
    options_schema = ""
    differentiable = False

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        return reference(*tensors)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        return [tensors[0].new_empty(tensors[0].shape[0], 2, dtype=torch.int64)]

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        kernels.count_closer(context, *tensors, empty_panels(tensors[2]), outputs[0])


_op = CountCloser()
