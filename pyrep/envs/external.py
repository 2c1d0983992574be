"""Frames from anyone's Gymnasium environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from pyrep.errors import InputError
from pyrep.pixels import Array, PixelScale, channels_last


@contextmanager
def making(name: str, hint: str = "") -> Iterator[None]:
    """Turns Gymnasium's failure to make an environment into an error for the user."""
    try:
        yield
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make {name!r}: {error} {hint}".rstrip()) from error


def make_with_images(name: str, hint: str) -> gymnasium.Env[Any, Any]:
    """An environment whose observations are images, or else one that renders them."""
    with making(name, hint):
        env = gymnasium.make(f"ale_py:{name}" if name.startswith("ALE/") else name)
        if _image_key(env.observation_space) is None:
            env.close()
            env = gymnasium.make(name, render_mode="rgb_array")
    return env


def _image_key(space: Any) -> Any:
    """The key of a Dict's image, `...` if the space itself is one, or None."""
    if isinstance(space, gymnasium.spaces.Dict):
        return next((key for key, part in space.items() if _image_key(part) is ...), None)
    is_image = isinstance(space, gymnasium.spaces.Box) and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= 10
    return ... if is_image else None


class FrameReader:
    """Turns observations into uint8 [H, W, C], resized to `side` if that is given."""

    def __init__(self, env: gymnasium.Env[Any, Any], side: int | None) -> None:
        space: Any = env.observation_space
        self.env, self.side, self.key = env, side, _image_key(space)
        if self.key is None and env.render_mode != "rgb_array":
            raise InputError(f"{env} has no image observations, and does not render in the mode 'rgb_array'")
        high = 1 if self.key is None else (space if self.key is ... else space[self.key]).high.max()
        self.scale = PixelScale(stretch=not 1 < high < np.inf)

    def __call__(self, observation: Any) -> Array:
        image = self.env.render() if self.key is None else observation if self.key is ... else observation[self.key]
        image = channels_last(self.scale.convert(np.array(image), "an observation")[None], "the environment")[0]
        if self.side is None:
            return image
        planes = map(Image.fromarray, image.transpose(2, 0, 1))
        size = self.side, self.side
        return np.stack([np.asarray(plane.resize(size, Image.Resampling.LANCZOS)) for plane in planes], -1)
