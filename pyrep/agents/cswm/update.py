"""The losses, and one training update."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep import ops
from pyrep.agents.cswm.model import WorldModel
from pyrep.agents.cswm.sampling import Batch, Sampler
from pyrep.run.device import autocast
from pyrep.run.graphs import replayed

Losses = dict[str, Tensor]


def contrastive_loss(model: WorldModel, batch: Batch) -> Losses:
    config = model.config
    images = [frames for frames in (batch.frames, batch.next_frames, batch.negative_frames) if frames is not None]
    if config.shared_statistics:
        z, z_next, *others = model.encode(torch.cat(images)).chunk(len(images))
    else:
        z, z_next, *others = map(model.encode, images)
    predicted = model.advance(z, batch.actions)
    anchor = z if config.anchor == "current" else None
    if config.negatives == "all":
        loss, negatives = ops.batch_hinge_loss, z
    else:
        loss = ops.hinge_loss  # type: ignore[assignment]
        negatives = others[0] if others else z[batch.shuffle]
    return {"loss": loss(predicted, z_next, negatives, anchor=anchor, margin=config.margin, sigma=config.sigma)}


def pixel_error(model: WorldModel, z: Tensor, frames: Tensor) -> Tensor:
    """Cross-entropy, summed over each image."""
    return F.binary_cross_entropy_with_logits(model.decode(z), frames.permute(0, 3, 1, 2) / 255, reduction="sum") / len(
        z
    )


def pixel_loss(model: WorldModel, batch: Batch) -> Losses:
    z = model.encode(batch.frames)
    return {
        "reconstruction": pixel_error(model, z, batch.frames),
        "prediction": pixel_error(model, model.advance(z, batch.actions), batch.next_frames),
    }


def autoencoder_loss(model: WorldModel, batch: Batch) -> Losses:
    if model.config.objective == "ae":
        return {"reconstruction": pixel_error(model, model.encode(batch.frames), batch.frames)}
    mean, log_variance = model.encoder_output(batch.frames).chunk(2, -1)
    z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / (2 * len(z))
    return {"reconstruction": pixel_error(model, z, batch.frames), "divergence": divergence}


def frozen_encoder_loss(model: WorldModel, batch: Batch) -> Losses:
    model.extractor.eval()
    with torch.no_grad():
        z, z_next = model.encode(batch.frames), model.encode(batch.next_frames)
    return {"transition": (model.advance(z, batch.actions) - z_next).square().sum() / len(z)}


PHASES = {
    "contrastive": [contrastive_loss],
    "pixels": [pixel_loss],
    "ae": [autoencoder_loss, frozen_encoder_loss],
    "vae": [autoencoder_loss, frozen_encoder_loss],
}


class Learner:
    checkpointed = ("optimiser", "sampler", "updates")

    def __init__(self, model: WorldModel, sampler: Sampler) -> None:
        self.model, self.sampler, self.config = model, sampler, model.config
        self.updates, self._rate = 0, torch.tensor(self.config.learning_rate, device=sampler.device)
        self.optimiser = torch.optim.Adam(model.parameters(), self._rate, fused=True)
        # On the CPU the time goes to arithmetic, and a recording could not share the extractor's recycled memory.
        graph = "off" if sampler.device.type == "cpu" else self.config.graph
        self._phases = [
            replayed(partial(self._descend, loss), sampler.device, graph, [self.optimiser])
            for loss in PHASES[self.config.objective]
        ]

    def _phase_and_progress(self) -> tuple[int, int]:
        return divmod(self.updates * len(self._phases), self.config.steps)

    @property
    def in_last_phase(self) -> bool:
        return self._phase_and_progress()[0] == len(self._phases) - 1

    def update(self) -> Losses:
        config = self.config
        phase, progress = self._phase_and_progress()
        remaining = 1 - progress / config.steps
        self._rate.fill_(config.learning_rate * min(1, remaining / (config.decay_share or 1e-9)))
        self.updates += 1
        self.sampler.advance()
        return self._phases[phase]()

    def _descend(self, loss: Callable[[WorldModel, Batch], Losses]) -> Losses:
        with autocast(self.sampler.device, self.config.precision):
            losses = loss(self.model, self.sampler.batch())
        self.optimiser.zero_grad()
        torch.autograd.backward(list(losses.values()))
        self.optimiser.step()
        return losses
