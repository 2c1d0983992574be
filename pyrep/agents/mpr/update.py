"""One training update: Rainbow's loss, plus the prediction loss."""

import torch
from torch import Tensor

from pyrep.agents.mpr.config import Config
from pyrep.agents.mpr.model import Agent, Views
from pyrep.data.frame_replay import FrameReplay, Windows
from pyrep.run.device import autocast
from pyrep.run.graphs import replayed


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


def augmented(frames: Tensor, stacks: Tensor, config: Config) -> Views:
    """Stacks [N, S] of frames, in 0..1, each with a random shift and brightness of its own."""
    shifts = torch.randint(-config.shift, config.shift + 1, (len(stacks), 2), device=frames.device)
    gains = (1 + config.intensity * torch.randn(len(stacks), device=frames.device).clamp_(-2, 2)) / 255
    return Views(frames, stacks, shifts, gains.bfloat16() if config.precision == "bf16" else gains)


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
    checkpointed = ("optimiser", "replay")

    def __init__(self, agent: Agent, replay: FrameReplay) -> None:
        self.agent, self.replay, self.config = agent, replay, agent.config
        self.parameters = [parameter for parameter in agent.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.Adam(
            self.parameters, self.config.learning_rate, eps=self.config.adam_eps, fused=True
        )
        self.progress = torch.zeros((), device=replay.frames.device)
        """From 0 at the first update to 1 at the last."""
        self.update = replayed(self._update, replay.frames.device, self.config.graph, [self.optimiser], agent)

    def losses(self, batch: Windows) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The total loss, each sample's KL divergence from its target, and what to log."""
        agent, config, frames = self.agent, self.config, self.replay.frames
        exponent = config.importance_start + (1 - config.importance_start) * self.progress
        weights = (batch.priorities.min() / batch.priorities) ** exponent
        target = target_distribution(agent, frames, batch)
        states = agent.encoder(augmented(frames, batch.stacks[0], config))
        # As in the dueling paper, the two streams' gradient into the encoder is scaled by 1 / sqrt(2).
        damped = states.detach().lerp(states, 0.5**0.5)
        steps, size = config.prediction_steps, config.batch_size
        rollout = [] if agent.prediction is None else agent.prediction.rollout(states, batch.actions[:steps])
        # One product serves the head and the rollout, since its time goes to reading and writing the weight.
        hidden, guesses = agent.head.projection(torch.cat([damped, *rollout])).split([size, size * len(rollout)])
        log_probabilities = agent.head(damped, 1, hidden)
        taken = log_probabilities.take_along_dim(batch.actions[0, :, None, None], 1)[:, 0]
        cross_entropy = -(target * taken).sum(1)
        loss = (weights * cross_entropy).mean()
        logged = {"value_loss": loss}
        if agent.prediction is not None:
            futures = augmented(frames, batch.stacks[min(steps, 1) : steps + 1].flatten(0, 1), config)
            targets = agent.prediction.targets(futures).unflatten(0, (-1, size))
            prediction = agent.prediction.compare(guesses, targets, ended=batch.ended[:steps], weight=weights)
            loss = loss + config.prediction_weight * prediction.loss
            logged |= {"prediction_loss": prediction.loss, "latent_spread": prediction.spread}
        return loss, cross_entropy.detach() + torch.xlogy(target, target).sum(1), logged

    def _update(self) -> dict[str, Tensor]:
        config, batch = self.config, self.replay.sample(self.config.batch_size)
        with autocast(batch.entries.device, config.precision):
            loss, divergence, logged = self.losses(batch)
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
