"""MPR's settings and presets."""

from dataclasses import dataclass
from typing import Annotated, Any

from pyrep.run.config import Count, Fraction, Natural, Positive, RunConfig, Unsigned, Within, build_config


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Trains Rainbow with momentum predictive representations.

    Presets: paper, spr, no-aug and quick; the ablations no-prediction, no-momentum, k0, k1 and rainbow.
    """

    env: str = "pong"
    """An Atari game, or the id of a Gymnasium environment with images and discrete actions."""
    steps: Count = 100_000
    """Agent steps. In Atari each is four frames."""
    warmup: Natural = 2000
    """Steps of random play before the first update."""
    updates_per_step: Count = 2
    """Updates after each later step."""
    eval_episodes: Natural = 100
    """Whole games to evaluate on. 0 skips evaluation."""
    eval_epsilon: Fraction = 0.001
    """The chance of a random action in evaluation."""
    max_episode_steps: Count = 27_000
    """Games are stopped here."""
    frame_size: Annotated[int, Within(36)] = 84
    """Frames are resized to this square."""
    stack: Count = 4
    """Frames in an observation."""
    clip_rewards: bool = True
    """Train on the sign of each reward."""

    prediction_weight: Unsigned = 2.0
    """Lambda, the weight of the negative cosine summed over steps. 0 leaves only Rainbow."""
    prediction_steps: Natural = 5
    """K. With 0, a state predicts another view of itself."""
    momentum: bool = True
    """Take targets from momentum copies. Otherwise from the online networks, with gradients."""
    decay: Fraction = 0.99
    """The momentum copies' weight on their old value: the paper's tau."""
    shift: Natural = 4
    """The largest random shift, in pixels."""
    intensity: Unsigned = 0.05
    """The scale of random changes in brightness."""
    dropout: Annotated[float, Within(0, 0.99)] = 0.0
    """After each of the encoder's layers, in updates only."""

    hidden: Count = 256
    """Width of each of the value and advantage streams."""
    noise: Unsigned = 0.5
    """The noisy layers' first standard deviation, sigma_0."""
    atoms: Annotated[int, Within(2)] = 51
    """Points in the distribution of returns."""
    max_return: Positive = 10.0
    """The atoms run from minus this to this."""
    discount: Fraction = 0.99
    """Gamma."""
    n_step: Count = 10
    """Rewards in a return before it bootstraps."""

    replay_size: Count = 1_000_000
    """The most frames kept. Memory is taken for no more than the run can fill."""
    priority_exponent: Unsigned = 0.5
    """Priorities are the KL divergence to this power."""
    importance_start: Fraction = 0.4
    """The importance weights' exponent, which rises to 1 over the run."""
    batch_size: Annotated[int, Within(2)] = 32
    """Windows in each update."""
    learning_rate: Positive = 1e-4
    """Adam's rate."""
    adam_eps: Positive = 1.5e-4
    """Adam's epsilon."""
    max_grad_norm: Positive = 10.0
    """Gradients are clipped to this norm."""


_PLAIN_FRAMES = {"shift": 0, "intensity": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "spr": {"decay": 0.0},
    "no-aug": _PLAIN_FRAMES | {"dropout": 0.5},
    "no-prediction": {"prediction_weight": 0.0},
    "no-momentum": {"momentum": False},
    "k0": {"prediction_steps": 0},
    "k1": {"prediction_steps": 1},
    "rainbow": _PLAIN_FRAMES | {"prediction_weight": 0.0},
    "quick": {"steps": 20_000, "warmup": 1000, "updates_per_step": 1, "eval_episodes": 20},
}


def configure(**settings: Any) -> Config:
    """The settings of `preset`, overridden by any others that are given."""
    return build_config(Config, {}, PRESETS, settings)
