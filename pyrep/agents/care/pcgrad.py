"""Gradient surgery (Yu et al., 2020), worked out on the tasks' inner products and not on whole gradients."""

import torch
from torch import Tensor


def combined(gradients: Tensor, order: Tensor) -> Tensor:
    """The mean of the projected gradients [T, P]. Task i meets the others in `order[i]`, a permutation of all T."""
    products, count = gradients @ gradients.T, len(gradients)
    squares = (products.diagonal().sqrt() + 1e-8).square()
    # Row i is task i's projected gradient, as a combination of the original ones.
    shares = torch.eye(count, dtype=gradients.dtype, device=gradients.device)
    others = order != torch.arange(count, device=order.device)[:, None]
    for met, is_other in zip(order.T, others.T, strict=True):
        conflict = (shares * products[met]).sum(1).clamp_(max=0) * is_other
        shares.scatter_add_(1, met[:, None], (-conflict / squares[met])[:, None])
    return shares.mean(0) @ gradients
