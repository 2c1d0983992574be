"""The convolutions from an image to each slot's map, and back."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pyrep import ops
from pyrep.agents.cswm.chunked_convs import chunked_convs, track_moments
from pyrep.errors import InputError
from pyrep.ops._precision import autocast_dtype


class Conv(NamedTuple):
    kernel: int
    stride: int = 1
    padding: int = 0


CONVS = {
    "small": [Conv(10, 10), Conv(1)],
    "medium": [Conv(9, padding=4), Conv(5, 5)],
    "large": [Conv(3, padding=1)] * 4,
}
REDUCTION = {"small": 10, "medium": 5, "large": 1}
# Past this share of changing values, oneDNN's dense convolution is the quicker.
_MOST_MOVING = 0.15


def map_shape(size: str, height: int, width: int) -> tuple[int, int]:
    step = REDUCTION[size]
    if min(height, width) < step:
        raise InputError(f"the {size} extractor needs images of at least {step} x {step}, not {height} x {width}")
    return height // step, width // step


class Extractor(nn.Module):
    """Convolutions with BatchNorm and a rectifier between them, and a sigmoid at the end."""

    def __init__(self, size: str, channels: int, width: int, maps: int) -> None:
        super().__init__()
        widths = [channels, *[width] * (len(CONVS[size]) - 1), maps]
        self.convs = nn.ModuleList(nn.Conv2d(widths[i], widths[i + 1], *conv) for i, conv in enumerate(CONVS[size]))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in self.convs[1:])
        self.size, self.slope = size, 0.01 if size == "medium" else 0.0
        for name, parameter in self.convs.named_parameters():
            nn.init.xavier_uniform_(parameter) if name.endswith("weight") else nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, images: Tensor) -> Tensor:
        """[B, C, H, W], as uint8 or as floats in 0..1."""
        if self.training and images.is_cpu and images.dtype == torch.uint8:
            background = _still_background(images) if self.size == "medium" else None
            if background is not None:
                return self._from_changes(images, background).sigmoid()
            return chunked_convs(images, self.convs, self.norms, self.slope).sigmoid_()
        if self.size == "small" and not images.is_cpu:
            return self._from_tiles(images).sigmoid()
        dtype = next(self.parameters()).dtype
        x = self.convs[0](images.to(dtype).div_(255) if images.dtype == torch.uint8 else images.to(dtype))
        for norm, conv in zip(self.norms, self.convs[1:], strict=True):
            if self.training and x.is_cpu:
                x = x.contiguous()  # with channels last, torch sums BatchNorm's statistics in one float
            x = conv(nn.functional.leaky_relu_(norm(x), self.slope))
        return x.sigmoid()

    def _from_tiles(self, images: Tensor) -> Tensor:
        """The small extractor's kernels do not overlap, so they are matrix products. cuDNN is slow on them."""
        first, second, norm = cast(Any, (*self.convs, *self.norms))
        side, (rows, columns) = REDUCTION["small"], map_shape("small", *images.shape[2:])
        pixels = images[:, :, : rows * side, : columns * side].permute(0, 2, 3, 1)
        tiles = pixels.unflatten(2, (columns, side)).unflatten(1, (rows, side)).transpose(2, 3)
        weight = first.weight.permute(0, 2, 3, 1).flatten(1)
        # One pass gathers and converts the pixels, and the weight takes their scale.
        tiles = tiles.to(autocast_dtype(images) or weight.dtype, memory_format=torch.contiguous_format).flatten(3)
        x = nn.functional.linear(tiles, weight / 255 if images.dtype == torch.uint8 else weight, first.bias)
        x = norm(x.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)
        return nn.functional.linear(x, second.weight.flatten(1), second.bias).permute(0, 3, 1, 2)

    def _from_changes(self, images: Tensor, background: Tensor) -> Tensor:
        first, second, norm = cast(Any, (*self.convs, *self.norms))
        weights, moments = (
            (first.weight, norm.weight, norm.bias, second.weight),
            norm.weight.new_empty(2, len(norm.weight)),
        )
        options = {"background": background.permute(1, 2, 0), "slope": self.slope, "eps": norm.eps, "moments": moments}
        maps = ops.frame_maps(images.permute(0, 2, 3, 1), *weights, **options)
        # The first bias moves only the mean, which BatchNorm takes away again.
        track_moments(norm, moments[0] + first.bias.detach(), moments[1], images[:, 0].numel())
        return maps + second.bias.to(maps.dtype)[:, None, None]


def _still_background(images: Tensor) -> Tensor | None:
    """What a few of the images have in common, if that is nearly all."""
    few = images[:: max(1, len(images) // 9)][:9]
    background = few.median(0).values
    return background if (few != background).float().mean() < _MOST_MOVING else None


class Tiles(nn.ConvTranspose2d):
    """A transposed convolution whose stride is its size. That is a matrix product, and much faster as one."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        assert self.bias is not None
        tiles = torch.einsum("bihw,ioyx->bhywxo", x, self.weight).flatten(3, 4).flatten(1, 2)
        if any(self.output_padding):
            tiles = nn.functional.pad(tiles, (0, 0, 0, self.output_padding[1], 0, self.output_padding[0]))
        return (tiles.contiguous().flatten(2) + self.bias.repeat(tiles.shape[2])).view(tiles.shape).permute(0, 3, 1, 2)


def deconvolutions(size: str, maps: int, width: int, image_shape: tuple[int, int, int]) -> nn.Sequential:
    """The extractor in reverse, from maps to the logits of an image [C, H, W]."""
    convs, layers = CONVS[size][::-1], nn.Sequential()
    widths = [maps, *[width] * (len(convs) - 1), image_shape[0]]
    for i, conv in enumerate(convs):
        leftover = image_shape[1] % conv.stride, image_shape[2] % conv.stride
        kind = Tiles if conv.kernel == conv.stride else nn.ConvTranspose2d
        layers.append(kind(widths[i], widths[i + 1], conv.kernel, conv.stride, conv.padding, leftover))
        if i < len(convs) - 1:
            layers.extend([nn.ReLU()] if size == "small" else [nn.BatchNorm2d(width), nn.ReLU()])
    return layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
