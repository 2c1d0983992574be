"""The Atari emulator, which is an extra."""

import re
from typing import Any

from pyrep.errors import InputError
from pyrep.extras import from_extra


def games() -> list[str]:
    return sorted(from_extra("atari", "ale_py").roms.get_all_rom_ids())


def find_game(name: str) -> str | None:
    """The ROM id for a name such as MsPacman, ms_pacman, Ms. Pac-Man or ALE/MsPacman-v5."""
    letters = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[^a-z0-9]", "", name.strip().lower())
    return next((game for game in games() if game.replace("_", "") == letters), None)


def emulator_for(game: str, frame_skip: int = 1) -> Any:
    """Without sticky actions, so that it is deterministic."""
    ale = from_extra("atari", "ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    rom = str(ale.roms.get_rom_path(game))
    if ale.ALEInterface.isSupportedROM(rom) is None:  # loading it would end the process
        raise InputError(f"ale-py ships {game}, but cannot run it for one player")
    emulator = ale.ALEInterface()
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.setInt("frame_skip", frame_skip)
    emulator.setInt("random_seed", 0)
    emulator.loadROM(rom)
    return emulator
