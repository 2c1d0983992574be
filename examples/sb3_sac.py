"""Stable-Baselines3's SAC, with its target networks updated by pyrep."""

from collections.abc import Iterable

import stable_baselines3.sac.sac
from stable_baselines3 import SAC
from torch import Tensor

from pyrep import ops


def polyak_update(params: Iterable[Tensor], target_params: Iterable[Tensor], tau: float) -> None:
    ops.ema_update_(target_params, params, decay=1 - tau)


def train(steps: int) -> SAC:
    return SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu").learn(steps)


def use_pyrep() -> None:
    stable_baselines3.sac.sac.polyak_update = polyak_update  # SAC looks the function up in its own module


if __name__ == "__main__":
    use_pyrep()
    agent = train(5000)
    print(f"return of the last episode: {agent.ep_info_buffer[-1]['r']:.0f}")
