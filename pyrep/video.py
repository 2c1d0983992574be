"""MP4 files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pyrep.errors import InputError
from pyrep.extras import from_extra
from pyrep.pixels import Array
from pyrep.storage import new_file


@contextmanager
def video_file(path: Path, frames_per_second: int) -> Iterator[Callable[[Array], None]]:
    """Gives a function that adds an RGB frame to a new file."""
    if path.suffix.lower() != ".mp4":
        raise InputError(f"the video's name must end in .mp4, not {path.name}")
    cv2 = from_extra("video", "cv2")
    writer = cv2.VideoWriter()
    with new_file(path) as partial:

        def add(frame: Array) -> None:
            if not writer.isOpened():
                writer.open(str(partial), cv2.VideoWriter.fourcc(*"mp4v"), frames_per_second, frame.shape[1::-1])
            writer.write(frame[..., ::-1].copy())

        try:
            yield add
        finally:
            writer.release()
