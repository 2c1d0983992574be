"""The same values, laid out otherwise in memory."""

import torch


def strided(x):
    return torch.stack([x, x], -1)[..., 1]


def offset(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def transposed(x):
    order = tuple(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def negated_lazily(x):
    return torch._neg_view(-x) if x.is_floating_point() else x
