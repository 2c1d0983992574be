"""The losses against values worked out from their formulas, which checks the references too."""

import pytest
import torch
import torch.nn.functional as F

from pyrep import ops

both = pytest.mark.parametrize("module", [ops, ops.reference], ids=["native", "reference"])


@both
def test_hinge(module):
    def states(*rows):
        return torch.tensor(rows)[..., None]

    pred, target, negative = states([1.0, 0], [0, 0]), states([0.0, 0], [0, 0]), states([0.5, 0], [3, 0])
    assert module.hinge_loss(pred, target, negative, reduction="none").tolist() == [1 + 0.75, 0]
    assert module.hinge_loss(pred, target, negative, anchor=negative, margin=2, reduction="sum").item() == 1 + 2 + 2
    assert module.hinge_loss(pred, target, negative, sigma=1).item() == (0.25 + 0.9375) / 2


@both
def test_batch_hinge_is_the_mean_over_every_other_negative(module):
    pred, target, negative, anchor = torch.randn(4, 6, 3, 2) / 3
    shifts = [ops.hinge_loss(pred, target, negative.roll(n, 0), anchor=anchor, reduction="none") for n in range(1, 6)]
    actual = module.batch_hinge_loss(pred, target, negative, anchor=anchor, reduction="none")
    torch.testing.assert_close(actual, torch.stack(shifts).mean(0))


@both
@pytest.mark.parametrize("eps", [1e-8, 2.5])
@pytest.mark.parametrize("weight", [torch.tensor([True, False, True]), torch.arange(2)[:, None], torch.tensor(0.5)])
def test_cosine(module, eps, weight):
    pred, target = torch.randn(2, 2, 3, 7).requires_grad_()
    expected = -(weight * (F.normalize(pred, dim=-1, eps=eps) * F.normalize(target, dim=-1, eps=eps)).sum(-1)).mean()
    actual = module.cosine_loss(pred, target, weight=weight, eps=eps)
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, (pred, target))) for loss in (actual, expected)])


@both
def test_cosine_of_one_vector(module):
    assert module.cosine_loss(torch.tensor([3.0, 4]), torch.tensor([0.0, 2]), reduction="none").item() == pytest.approx(
        -0.8
    )


@both
def test_half_precision_losses_do_not_overflow(module):
    pred = torch.full((2, 1, 4), 300.0, dtype=torch.float16)
    loss = module.hinge_loss(pred, -pred, pred)
    assert (loss.dtype, loss.item()) == (torch.float32, 2 * 4 * 600**2)
