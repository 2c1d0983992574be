import pytest
import torch
import torch.nn.functional as F

from pyrep import ops


@pytest.mark.parametrize("module", [ops, ops.reference], ids=["native", "reference"])
def test_equals_padding_and_cropping(module):
    frames = torch.randint(256, (5, 9, 8, 2), dtype=torch.uint8)
    indices, shifts = torch.tensor([[-1, 4, 0], [2, 2, 5]]), torch.tensor([[-3, 2], [4, 0]])
    gains = torch.tensor([0.5, 2.0], requires_grad=True)
    planes = torch.cat([frames, 0 * frames[:1]]).permute(0, 3, 1, 2).float()
    padded = F.pad(planes[indices].flatten(1, 2), (4, 4, 4, 4), "replicate")
    crops = torch.stack(
        [image[:, 4 + y : 13 + y, 4 + x : 12 + x] for image, (y, x) in zip(padded, shifts, strict=True)]
    )
    out = module.stack_frames(frames, indices, shifts, gains)
    assert torch.equal(out, crops * gains.view(2, 1, 1, 1))
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(torch.autograd.grad(out.sum(), gains)[0], crops.sum((1, 2, 3)))


def test_wild_indices_and_shifts_stay_in_bounds(backend):
    frames = torch.arange(6, dtype=torch.uint8).view(1, 2, 3, 1)
    indices, shifts = torch.tensor([[0, 2**62, -(2**63), 0]]), torch.tensor([[2**63 - 1, -(2**63)]])
    out = ops.stack_frames(*(t.to(backend.device) for t in (frames, indices, shifts, torch.ones(1))))
    assert out.flatten(2).tolist() == [[[3] * 6, [0] * 6, [0] * 6, [3] * 6]]
