"""An update's losses on a real game, against the method's formulas in plain PyTorch."""

import copy
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyrep.agents import mpr
from pyrep.agents.mpr.training import MprTraining

ATOMS = torch.linspace(-10, 10, 51, dtype=torch.float64)


class Turn(NamedTuple):
    stack: np.ndarray
    action: int
    reward: float
    terminal: bool


def play(training, steps):
    """What the actor saw and did, kept apart from the replay buffer."""
    turns, move = [], training.game.step

    def noted(action):
        outcome = move(action)
        turns.append(Turn(training.stack, action, np.sign(outcome.reward), outcome.terminal))
        return outcome

    training.game.step = noted
    for _ in range(steps):
        training.step(SimpleNamespace(step=0, record=lambda _: None))
    return turns


class Formulas:
    """`draws` are the update's random numbers, in the order that it drew them."""

    def __init__(self, agent, draws):
        self.agent, self.draws = copy.deepcopy(agent), iter(draws)

    def augmented(self, turns):
        images = torch.from_numpy(np.stack([turn.stack for turn in turns])).permute(0, 3, 1, 2) / 255
        padded, corners = F.pad(images, [4] * 4, "replicate"), next(self.draws) + 4
        shifted = torch.stack([image[:, y : y + 84, x : x + 84] for image, (y, x) in zip(padded, corners, strict=True)])
        return shifted * (1 + 0.05 * next(self.draws).clamp(-2, 2))[:, None, None, None]

    def noisy_heads(self):
        head, layers = self.agent.head, []
        for i, mean in enumerate(zip(head.projection.weight.chunk(2), head.projection.bias.chunk(2), strict=True)):
            layers.append([noisy(*mean, head.hidden_noise[i], draw) for draw in next(self.draws)])
            mean = head.outputs[i].weight, head.outputs[i].bias
            layers.append([noisy(*mean, head.output_noise[i], draw) for draw in next(self.draws)])
        return list(zip(*layers, strict=True))

    def targets(self, turns, starts):
        states = encoded(self.agent.encoder, self.augmented([turns[t + 10] for t in starts] * 2)).chunk(2)
        choosing, valuing = map(distributions, states, self.noisy_heads())
        targets = torch.zeros(len(starts), 51)
        for row, t in enumerate(starts):
            total, discount = 0, 1
            for turn in turns[t : t + 10]:
                total, discount = total + discount * turn.reward, discount * 0.99 * (not turn.terminal)
            places = ((total + discount * ATOMS).clamp(-10, 10) + 10) / 0.4
            below, masses = places.long().clamp(max=49), valuing[row, (choosing[row] @ ATOMS).argmax()]
            targets[row].index_add_(0, below, masses * (below + 1 - places))
            targets[row].index_add_(0, below + 1, masses * (places - below))
        return targets.detach()

    def losses(self, turns, starts):
        """Each window's loss, and its KL divergence."""
        agent, prediction, targets = self.agent, self.agent.prediction, self.targets(turns, starts)
        actions = torch.tensor([[turns[t + k].action for t in starts] for k in range(5)])
        states = encoded(agent.encoder, self.augmented([turns[t] for t in starts]))
        for_head = states.clone()
        for_head.register_hook(lambda gradient: gradient / 2**0.5)
        taken = distributions(for_head, *self.noisy_heads())[range(len(starts)), actions[0]].log()
        losses = -(targets * taken).sum(1)
        slow_encoder, slow_projection = prediction.momentum.module
        futures = encoded(slow_encoder, self.augmented([turns[t + k] for k in range(1, 6) for t in starts]))
        for k, future in enumerate(futures.chunk(5)):
            states = advanced(prediction.transition, states, actions[k])
            guess = affine(prediction.predictor, affine(agent.head.projection, flat(states)))
            alive = torch.tensor([not any(turn.terminal for turn in turns[t : t + k + 1]) for t in starts])
            losses = losses - 2 * alive * F.cosine_similarity(guess, affine(slow_projection, flat(future)))
        return losses, F.kl_div(taken.detach(), targets, reduction="none").sum(1)


def affine(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def flat(maps):
    return maps.permute(0, 2, 3, 1).flatten(1)


def stretched(maps):
    low, high = maps.amin((1, 2, 3), keepdim=True), maps.amax((1, 2, 3), keepdim=True)
    return (maps - low) / (high - low + 1e-5)


def encoded(encoder, maps):
    for conv, stride in zip(encoder.convs, (4, 2, 1), strict=True):
        maps = F.conv2d(maps, conv.weight, conv.bias, stride).relu()
    return stretched(maps)


def advanced(transition, maps, actions):
    planes = F.one_hot(actions, transition.actions)[..., None, None].expand(-1, -1, 7, 7)
    maps = F.conv2d(torch.cat([maps, planes], 1), transition.first.weight, transition.first.bias, padding=1).relu()
    maps = F.batch_norm(maps, None, None, transition.norm.weight, transition.norm.bias, training=True)
    return stretched(F.conv2d(maps, transition.second.weight, transition.second.bias, padding=1).relu())


def noisy(weight, bias, sigma, normal):
    outer, inner = (normal.sign() * normal.abs().sqrt())[0].split(list(weight.shape))
    return weight + sigma.weight * outer.outer(inner), bias + sigma.bias * outer


def distributions(maps, layers):
    value, advantage = (
        F.linear(F.linear(flat(maps), *first).relu(), *second).view(len(maps), -1, 51)
        for first, second in (layers[:2], layers[2:])
    )
    return (value + advantage - advantage.mean(1, keepdim=True)).softmax(2)


def noting(draw, draws):
    def noted(*args, **options):
        draws.append(draw(*args, **options))
        return draws[-1].clone()

    return noted


def test_losses_divergences_and_gradients_are_the_methods(monkeypatch, float64):
    training = MprTraining(mpr.configure(env="ms_pacman", steps=400, graph="off"), torch.device("cpu"))
    agent, learner, turns, draws = training.model, training.learner, play(training, 400), []
    with torch.no_grad():  # so that the momentum copies differ from the online networks
        for parameter in agent.prediction.momentum.parameters():
            parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    rewarded = next(t for t, turn in enumerate(turns) if turn.reward)
    lost = next(t for t, turn in enumerate(turns) if turn.terminal)
    starts = [*range(4), *range(rewarded - 10, rewarded + 2), *range(lost - 11, lost + 5)]
    priorities = torch.arange(1.0, 33) / 16
    learner.replay.prioritise(torch.tensor(starts), priorities)
    learner.progress.fill_(0.5)
    for name in ("randn", "randint"):
        monkeypatch.setattr(torch, name, noting(getattr(torch, name), draws))

    loss, divergences, _ = learner.losses(learner.replay.windows(torch.tensor(starts)))
    formulas = Formulas(agent, draws)
    losses, expected_divergences = formulas.losses(turns, starts)
    expected = (losses * priorities**-0.7 / (priorities**-0.7).max()).mean()
    torch.autograd.backward([loss, expected])

    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(divergences.double(), expected_divergences, rtol=0, atol=1e-5)
    for (name, actual), wanted in zip(agent.named_parameters(), formulas.agent.parameters(), strict=True):
        if actual.requires_grad:
            assert (actual.grad - wanted.grad).norm() < 1e-5 * wanted.grad.norm(), name
