"""One SAC update: the critics, then the actor and the temperatures, then the targets."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from pyrep.agents.care import pcgrad
from pyrep.agents.care.config import Config
from pyrep.agents.care.model import Agent
from pyrep.data.task_replay import TaskReplay, Transitions
from pyrep.nn import EMA
from pyrep.run.device import autocast
from pyrep.run.graphs import replayed

Rows = Callable[[slice], tuple[Tensor, ...]]
"""For a slice of the tasks: each one's loss, and then whatever else is wanted from each."""


def _adam(parameters: Sequence[Tensor], encoder: Sequence[Tensor], config: Config) -> torch.optim.Adam:
    """Neighbours with one rate share a group, since each group is a launch of its own."""
    own_rates = dict.fromkeys(encoder, config.encoder_learning_rate)
    groups = groupby(parameters, lambda parameter: own_rates.get(parameter) or config.learning_rate)
    return torch.optim.Adam([{"params": list(group), "lr": rate} for rate, group in groups], fused=True)


class Learner:
    checkpointed = ("updates", "replay", "targets", "critic_optimiser", "actor_optimiser")

    def __init__(self, agent: Agent, replay: TaskReplay) -> None:
        self.agent, self.replay, self.config, self.updates = agent, replay, agent.config, 0
        config, self.tasks = agent.config, agent.slice_of(0, agent.spaces.trained)
        self.targets = torch.nn.ModuleDict({"critics": EMA(agent.critics, decay=config.critic_decay)})
        context, encoder = list(agent.context.parameters()), []
        if agent.encoder is not None:
            self.targets["encoder"] = EMA(agent.encoder, decay=config.encoder_decay)
            encoder = list(agent.encoder.parameters())
        self._q_parameters = list(agent.critics.parameters())
        self.critic_parameters = self._q_parameters + context + encoder
        self.actor_parameters = list(agent.actor.parameters()) + (context + encoder) * config.actor_trains_encoders
        self.critic_optimiser, self.actor_optimiser = (
            _adam(parameters, encoder, config)
            for parameters in (self.critic_parameters, [*self.actor_parameters, agent.log_temperatures])
        )
        self._task_gradients: Tensor | None = None
        optimisers = self.critic_optimiser, self.actor_optimiser
        self.update = replayed(self._update, replay.rows.device, config.graph, optimisers, self.targets)

    def _update(self) -> dict[str, Tensor]:
        batch = self.replay.sample(self.config.batch_per_task)
        logged = self.update_critics(batch) | self.update_actor(batch)
        for target in self.targets.values():
            target.update()  # type: ignore[operator]
        return logged

    @torch.no_grad()
    def wanted_values(self, batch: Transitions) -> Tensor:
        agent, tasks = self.agent, self.tasks
        context = agent.context()[tasks]
        actions, log_probabilities = agent.sample(agent.features(batch.next_states, context), tasks)
        features = agent.features(batch.next_states, context, getattr(self.targets, "encoder", None))
        soft = agent.values(features, actions, tasks, self.targets["critics"]).amin(0)
        soft -= agent.log_temperatures[tasks, None].exp() * log_probabilities
        return (self.config.reward_weight * batch.rewards).addcmul(
            1 - batch.terminated, soft, value=self.config.discount
        )

    def update_critics(self, batch: Transitions) -> dict[str, Tensor]:
        agent = self.agent
        with autocast(batch.states.device, self.config.precision):
            wanted = self.wanted_values(batch)

        def losses(tasks: slice) -> tuple[Tensor]:
            features = agent.features(batch.states[tasks], agent.context()[tasks])
            return ((agent.values(features, batch.actions[tasks], tasks) - wanted[tasks]).square().mean(2).sum(0),)

        (loss,) = self._find_gradients(losses, self.critic_parameters)
        self.critic_optimiser.step()
        return {"critic_loss": loss.mean(), "value": wanted.mean()}

    def update_actor(self, batch: Transitions) -> dict[str, Tensor]:
        agent, temperatures = self.agent, self.agent.log_temperatures.detach().exp()

        def losses(tasks: slice) -> tuple[Tensor, Tensor]:
            with torch.set_grad_enabled(self.config.actor_trains_encoders):
                features = agent.features(batch.states[tasks], agent.context()[tasks])
            actions, log_probabilities = agent.sample(features, tasks)
            entropy = -log_probabilities.mean(1)
            # The backward pass of `min` has fewer kernels than that of `amin`.
            value = agent.values(features.detach(), actions, tasks).min(0).values.mean(1)
            return -temperatures[tasks] * entropy - value, entropy

        for parameter in self._q_parameters:  # so that no time goes to their gradients
            parameter.requires_grad_(False)
        loss, entropy = self._find_gradients(losses, self.actor_parameters)
        for parameter in self._q_parameters:
            parameter.requires_grad_(True)
        # The gradient of mean(alpha * (entropy - target)), where the target is minus the size of an action.
        agent.log_temperatures.grad = gradient = torch.zeros_like(temperatures)
        gradient[self.tasks] = temperatures[self.tasks] * (entropy + agent.spaces.actions) / len(entropy)
        self.actor_optimiser.step()
        return {"actor_loss": loss.mean(), "entropy": entropy.mean(), "temperature": temperatures[self.tasks].mean()}

    def _find_gradients(self, losses: Rows, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Sets each parameter's gradient, and returns what `losses` gave for every task."""
        count, device = self.agent.spaces.trained, parameters[0].device
        weights = torch.ones(count, device=device)
        if self.config.balance_losses:
            weights = count * (-self.agent.log_temperatures.detach()[self.tasks]).softmax(0)

        def differentiate(tasks: slice, scales: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            with autocast(device, self.config.precision):
                outputs = losses(tasks)
            return outputs, torch.autograd.grad(outputs[0], parameters, scales)

        if self.config.pcgrad:
            rows, parts = self._room_for_tasks(sum(parameter.numel() for parameter in parameters)), []
            for task in range(count):
                part, gradients = differentiate(slice(task, task + 1), weights[task : task + 1])
                torch.cat([gradient.flatten() for gradient in gradients], out=rows[task])
                parts.append(part)
            outputs: Sequence[Tensor] = [torch.cat(column) for column in zip(*parts, strict=True)]
            flat = pcgrad.combined(rows, torch.rand(count, count, device=device).argsort(1))
            gradients = flat.split([parameter.numel() for parameter in parameters])
        else:
            outputs, gradients = differentiate(self.tasks, weights / count)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.reshape(parameter.shape).contiguous()
        return [output.detach() for output in outputs]

    def _room_for_tasks(self, size: int) -> Tensor:
        """Kept between updates, since faulting in a fresh one would take longer than filling it."""
        count = self.agent.spaces.trained
        if self._task_gradients is None or len(self._task_gradients) < count * size:
            self._task_gradients = self.replay.rows.new_empty(count * size)
        return self._task_gradients[: count * size].view(count, size)
