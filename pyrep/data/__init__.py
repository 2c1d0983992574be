"""Episodes of frames and actions: collecting, saving and loading them."""

from pyrep.data.collection import collect
from pyrep.data.episodes import Episodes
from pyrep.data.files import load, save

__all__ = ["Episodes", "collect", "load", "save"]
