"""CARE's settings, and its baselines as presets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pyrep.errors import InputError
from pyrep.run.config import Count, Fraction, Natural, Positive, RunConfig, Within, build_config

DEFAULT_TEXT_MODEL = "FacebookAI/roberta-base"


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Trains multi-task SAC with context-based representations.

    Presets: paper and quick; the baselines sac, sac-one-hot, task-encoder, multi-head, pcgrad, soft-modularization,
    film and single-task; the ablations mixture-only and metadata-only; and authors-attention, zero-shot and fixed-goal.
    """

    env: str | None = None
    """MT10, MT50, or Meta-World tasks or Gymnasium ids joined with commas. Default: those in --tasks, or MT10."""
    tasks: Path | None = None
    """A TOML file with a line for each task: name = "its description"."""
    hold_out: str = ""
    """Tasks that are only evaluated, joined with commas."""
    steps: Count = 2_000_000
    """Steps in each task."""
    update_every: Count = 1
    """Steps between updates."""
    action_repeat: Count = 1
    """In training, hold each action for this many steps, which count as one transition with their mean reward."""
    warmup: Natural = 1500
    """Steps of random actions. Their updates are made up for when they end."""
    goals: Count = 50
    """Variations of each Meta-World task, for training and evaluation alike."""
    episode_steps: Count = 500
    """Episodes are cut short here. Meta-World allows at most 500."""
    eval_episodes: Natural = 50
    """For each task, and in Meta-World at most one for each goal. 0 skips evaluation."""
    eval_every: Count = 10_000
    """Steps between evaluations. There is always one at the end."""
    workers: Natural | None = None
    """Processes that step the environments. Default: one for each thread, if there are four or more."""

    context: Literal["text", "table", "one-hot", "none"] = "text"
    """What tells the networks their task: its description, a learned vector, its index, or nothing."""
    text_model: str = DEFAULT_TEXT_MODEL
    """The Hugging Face model or folder that reads the descriptions."""
    standardise: bool = True
    """Centre and scale the descriptions' vectors across the training tasks."""
    context_size: Count = 50
    """Width of the context, and of the state encoders."""
    encoder: Literal["mixture", "film", "none"] = "mixture"
    """What the state passes through first."""
    encoders: Count | None = None
    """k, the encoders in the mixture. Default: 6, or 10 for more than ten tasks."""
    attention: Literal["dot", "mlp"] = "dot"
    """dot: the paper's, between each encoder's output and the context. mlp: the authors' code's, on the context."""
    top: Count | None = None
    """Attend to only this many encoders."""
    actor_trains_encoders: bool = False
    """Let the policy loss train the context and the state encoders too, and not only the critic loss."""
    network: Literal["mlp", "multi-head", "modular", "separate"] = "mlp"
    """The actor and each critic: one MLP, a trunk with a head for each task, soft modules, or an MLP for each task."""
    width: Count = 400
    """Of their hidden layers."""
    critic_width: Count | None = None
    """Default: --width."""
    depth: Annotated[int, Within(1, 64)] = 3
    """Their hidden layers. In a modular network, its layers of modules."""
    modules: Count = 4
    """In each layer of a modular network."""
    module_width: Count = 128
    """Of each module. Its router is twice as wide."""
    pcgrad: bool = False
    """Project each task's gradient off those that it conflicts with."""
    balance_losses: bool = False
    """Weigh tasks by the softmax of minus their log-temperatures, as Soft Modularization does."""

    batch_per_task: Count = 128
    """Transitions from each task in an update."""
    replay_per_task: Count = 100_000
    """The most transitions kept from each task."""
    scale_states: bool = False
    """Standardise states by their mean and deviation in the warm-up."""
    scale_rewards: bool = False
    """Divide each task's rewards by their running deviation."""
    reward_weight: Positive = 1.0
    """Rewards are multiplied by this."""
    discount: Fraction = 0.99
    """Gamma."""
    learning_rate: Positive = 3e-4
    """Adam's rate."""
    encoder_learning_rate: Positive | None = None
    """The state encoder's. Default: --learning-rate."""
    temperature: Positive = 1.0
    """Each task's first alpha."""
    critic_decay: Fraction = 0.995
    """The target critics' weight on their old value."""
    encoder_decay: Fraction = 0.95
    """The same for the target state encoder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder != "none" and self.context not in ("text", "table"):
            raise InputError(f"the {self.encoder} encoder needs a text or table context, not {self.context!r}")


_PLAIN = {"context": "none", "encoder": "none"}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "sac": _PLAIN,
    "sac-one-hot": _PLAIN | {"context": "one-hot"},
    "task-encoder": _PLAIN | {"context": "table"},
    "multi-head": _PLAIN | {"network": "multi-head"},
    "pcgrad": _PLAIN | {"pcgrad": True},
    "soft-modularization": _PLAIN | {"network": "modular", "depth": 4, "balance_losses": True},
    "film": {"encoder": "film"},
    "single-task": _PLAIN | {"network": "separate", "replay_per_task": 1_000_000},
    "mixture-only": {"context": "table"},
    "metadata-only": {"encoders": 1},
    "authors-attention": {"attention": "mlp"},
    "zero-shot": {"hold_out": "drawer-open-v3,window-open-v3"},
    "fixed-goal": {"goals": 1, "episode_steps": 150},
    "quick": {
        "steps": 80_000,
        "warmup": 2000,
        "episode_steps": 160,
        "eval_every": 20_000,
        # One step moves Meta-World's hand a centimetre, which a briefly trained critic cannot tell from noise.
        "action_repeat": 4,
        "update_every": 4,
        "discount": 0.9,
        "reward_weight": 0.2,
        "temperature": 0.02,
        "scale_states": True,
        "width": 192,
        "depth": 2,
        "batch_per_task": 64,
        "learning_rate": 1e-3,
        "critic_decay": 0.98,
    },
}


def configure(**settings: Any) -> Config:
    """The settings of `preset`, overridden by any others that are given."""
    return build_config(Config, {}, PRESETS, settings)
