"""One training update: Rainbow's loss, plus the prediction loss."""

import torch
from torch import Tensor

from pyrep import ops
from pyrep.agents.mpr.config import Config
from pyrep.agents.mpr.model import Agent
from pyrep.data.frame_replay import FrameReplay, Windows
from pyrep.run.device import autocast


def new_replay(config: Config, frame_shape: tuple[int, ...], capacity: int, device: torch.device) -> FrameReplay:
    lookahead = max(1, config.prediction_steps if config.prediction_weight else 0)
    return FrameReplay(
        capacity,
        frame_shape,
        stack=config.stack,
        n_step=config.n_step,
        lookahead=lookahead,
        discount=config.discount,
        device=device,
    )


def augmented(frames: Tensor, stacks: Tensor, config: Config) -> Tensor:
    """Stacks [N, S] of frames, in 0..1, each with a random shift and brightness of its own."""
    shifts = torch.randint(-config.shift, config.shift + 1, (len(stacks), 2), device=frames.device)
    gains = (1 + config.intensity * torch.randn(len(stacks), device=frames.device).clamp_(-2, 2)) / 255
    return ops.stack_frames(frames, stacks, shifts, gains.bfloat16() if config.precision == "bf16" else gains)


def projected(probabilities: Tensor, moved: Tensor, support: Tensor) -> Tensor:
    """Shares the mass of each moved atom [B, atoms] between its two neighbours on the support."""
    spacing = support[1] - support[0]
    distances = (moved.clamp(support[0], support[-1])[:, None] - support[:, None]).abs_()
    return ((1 - distances / spacing).relu_() * probabilities[:, None]).sum(2)


@torch.no_grad()
def target_distribution(agent: Agent, frames: Tensor, batch: Windows) -> Tensor:
    """Double Q-learning: one view and draw of noise picks the action, and another values it.

    The method copies its target network after every update, so the online weights serve as both.
    """
    states = agent.encoder(augmented(frames, batch.bootstrap_stacks.repeat(2, 1), agent.config))
    choosing, valuing = agent.head(states, draws=2).chunk(2)
    best = valuing.take_along_dim(agent.values(choosing).argmax(1)[:, None, None], 1)[:, 0]
    return projected(best.exp(), batch.returns[:, None] + batch.discounts[:, None] * agent.support, agent.support)


class Learner:
    def __init__(self, agent: Agent, replay: FrameReplay) -> None:
        self.agent, self.replay, self.config = agent, replay, agent.config
        self.parameters = [parameter for parameter in agent.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.Adam(
            self.parameters, self.config.learning_rate, eps=self.config.adam_eps, fused=True
        )

    def losses(self, batch: Windows, progress: float) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The total loss, each sample's KL divergence from its target, and what to log."""
        agent, config, frames = self.agent, self.config, self.replay.frames
        exponent = config.importance_start + (1 - config.importance_start) * progress
        weights = (batch.priorities.min() / batch.priorities) ** exponent
        target = target_distribution(agent, frames, batch)
        states = agent.encoder(augmented(frames, batch.stacks[0], config))
        # As in the dueling paper, the two streams' gradient into the encoder is scaled by 1 / sqrt(2).
        log_probabilities = agent.head(states.detach().lerp(states, 0.5**0.5), draws=1)
        taken = log_probabilities.take_along_dim(batch.actions[0, :, None, None], 1)[:, 0]
        cross_entropy = -(target * taken).sum(1)
        loss = (weights * cross_entropy).mean()
        logged = {"value_loss": loss}
        if agent.prediction is not None:
            steps = config.prediction_steps
            futures = augmented(frames, batch.stacks[min(steps, 1) : steps + 1].flatten(0, 1), config)
            futures = futures.unflatten(0, (-1, config.batch_size))
            prediction = agent.prediction(
                states, batch.actions[:steps], futures, ended=batch.ended[:steps], weight=weights
            )
            loss = loss + config.prediction_weight * prediction.loss
            logged |= {"prediction_loss": prediction.loss, "latent_spread": prediction.spread}
        return loss, cross_entropy.detach() + torch.xlogy(target, target).sum(1), logged

    def update(self, progress: float = 0.0) -> dict[str, Tensor]:
        """`progress` runs from 0 at the first update to 1 at the last."""
        config, batch = self.config, self.replay.sample(self.config.batch_size)
        with autocast(batch.entries.device, config.precision):
            loss, divergence, logged = self.losses(batch, progress)
        self.optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        # Fused Adam divides by `grad_scale` as it steps, which clips without another pass.
        self.optimiser.grad_scale = (norm.float() / config.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.optimiser.step()
        if self.agent.prediction is not None:
            self.agent.prediction.update_targets()
        self.replay.prioritise(batch.entries, divergence.clamp(min=1e-6) ** config.priority_exponent)
        return logged | {"grad_norm": norm}
