import copy

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.nn.utils import parameters_to_vector

from pyrep.agents.care import pcgrad
from pyrep.agents.care.config import PRESETS
from pyrep.data.task_replay import TaskReplay
from pyrep.nn.ensemble import EVERY
from tests.learners import care_learner

SETTINGS = [
    *({"preset": name} for name in PRESETS if name not in ("zero-shot", "fixed-goal")),
    {"top": 2},
    {"precision": "bf16"},
    {"actor_trains_encoders": True},
    {"pcgrad": True, "network": "multi-head"},
]


def moved_by(learner, step):
    before = copy.deepcopy(learner.agent)
    step(learner.replay.sample(32))
    pairs = zip(learner.agent.named_parameters(), before.parameters(), strict=True)
    return {name for (name, new), old in pairs if not torch.equal(new, old)}


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_loss_moves_just_its_own_parameters(settings):
    learner = care_learner(**settings)

    def named(*parts):
        return {name for name, _ in learner.agent.named_parameters() if name.split(".")[0] in parts}

    assert moved_by(learner, learner.update_critics) == named("critics", "context", "encoder")
    shared = named("context", "encoder") if settings.get("actor_trains_encoders") else set()
    assert moved_by(learner, learner.update_actor) == named("actor", "log_temperatures") | shared


@pytest.mark.parametrize("encoder_rate", [None, 1e-4])
@pytest.mark.parametrize("step", ["update_critics", "update_actor"])
def test_the_state_encoder_alone_learns_at_its_own_rate(step, encoder_rate):
    learner = care_learner(learning_rate=1e-2, encoder_learning_rate=encoder_rate, actor_trains_encoders=True)
    before = copy.deepcopy(learner.agent)
    getattr(learner, step)(learner.replay.sample(32))
    rates = {"encoder": encoder_rate or 1e-2, "context": 1e-2, step.removeprefix("update_"): 1e-2}
    for part, rate in rates.items():
        old, new = (parameters_to_vector(getattr(agent, part).parameters()) for agent in (before, learner.agent))
        assert (new - old).abs().max().item() == pytest.approx(rate, rel=0.01)  # Adam's first step is its rate


def test_targets_move_at_their_own_rates():
    learner = care_learner(learning_rate=0.1)
    before = copy.deepcopy(learner.agent)
    learner.update()
    for part, rate in (("critics", 0.005), ("encoder", 0.05)):
        old, new = (getattr(agent, part).parameters() for agent in (before, learner.agent))
        expected = [start.lerp(end, rate) for start, end in zip(old, new, strict=True)]
        torch.testing.assert_close(list(learner.targets[part].parameters()), expected)


def test_log_probabilities_are_those_of_a_squashed_gaussian():
    agent, features = care_learner(preset="sac").agent, torch.randn(3, 50, 5)
    agent.actor.mlps.biases[-1].data[:, 2:] = 1  # deviations near 1, so that tanh matters
    actions, log_probabilities = agent.sample(features, EVERY)
    mean, log_deviation = (tensor.double() for tensor in agent.policy(features, EVERY))
    expected = TransformedDistribution(Normal(mean, log_deviation.exp()), TanhTransform()).log_prob(actions.double())
    invertible = (actions.abs() < 0.99).all(2) & (log_deviation > -5).all(2)
    assert invertible.sum() > 50
    torch.testing.assert_close(log_probabilities[invertible].double(), expected.sum(2)[invertible], atol=2e-3, rtol=0)


def test_gradients_are_those_of_sacs_losses():
    learner = care_learner(learning_rate=1e-12, discount=0.9)
    agent, batch, target = learner.agent, learner.replay.sample(32), learner.targets
    with torch.no_grad():
        agent.log_temperatures.copy_(torch.tensor([-1.0, 0, -2]))
        for parameter in target.parameters():
            parameter.mul_(0.9)
    alpha, context = agent.log_temperatures.exp()[:, None], agent.context()
    torch.manual_seed(1)
    with torch.no_grad():
        actions, log_probabilities = agent.sample(agent.features(batch.next_states, context), EVERY)
        ahead = agent.values(agent.features(batch.next_states, context, target.encoder), actions, EVERY, target.critics)
        wanted = batch.rewards + 0.9 * (1 - batch.terminated) * (torch.minimum(*ahead) - alpha * log_probabilities)
    features = agent.features(batch.states, context)
    critic_loss = sum((q - wanted).square().mean() for q in agent.values(features, batch.actions, EVERY))
    actions, log_probabilities = agent.sample(features.detach(), EVERY)
    actor_loss = (alpha * log_probabilities - torch.minimum(*agent.values(features.detach(), actions, EVERY))).mean()
    temperature_loss = (alpha * (2 - log_probabilities.detach())).mean()
    groups = learner.critic_parameters, learner.actor_parameters, [agent.log_temperatures]
    losses = critic_loss, actor_loss, temperature_loss
    expected = [torch.autograd.grad(*pair, retain_graph=True) for pair in zip(losses, groups, strict=True)]
    torch.manual_seed(1)
    learner.update_critics(batch), learner.update_actor(batch)
    torch.testing.assert_close([tuple(p.grad for p in group) for group in groups], expected, atol=1e-5, rtol=1e-4)


def projected_one_by_one(gradients, order):
    results = []
    for task, gradient in enumerate(gradients):
        for other in order[task]:
            if other != task:
                unit = gradients[other] / (gradients[other].norm() + 1e-8)
                gradient = gradient - (gradient @ unit).clamp(max=0) * unit
        results.append(gradient)
    return torch.stack(results).mean(0)


@pytest.mark.parametrize("tasks", [1, 2, 10])
def test_pcgrad_matches_its_formula(tasks):
    gradients, order = torch.randn(tasks, 7).double(), torch.rand(tasks, tasks).argsort(1)
    gradients[2:3] = 0
    torch.testing.assert_close(pcgrad.combined(gradients, order), projected_one_by_one(gradients, order))


def test_pcgrad_is_given_each_tasks_own_gradient(monkeypatch):
    learner, seen = care_learner(preset="pcgrad", learning_rate=1e-12), []
    agent, batch, combined = learner.agent, learner.replay.sample(32), pcgrad.combined
    batch.rewards[0] += 50  # so that the tasks conflict
    monkeypatch.setattr(pcgrad, "combined", lambda rows, order: seen.append(order) or combined(rows, order))
    torch.manual_seed(1)
    errors = (agent.values(batch.states, batch.actions, EVERY) - learner.wanted_values(batch)).square().mean(2).sum(0)
    each = [torch.autograd.grad(error, learner.critic_parameters, retain_graph=True) for error in errors]
    rows = torch.stack([torch.cat([gradient.flatten() for gradient in gradients]) for gradients in each])
    assert (rows @ rows.T < 0).any()
    torch.manual_seed(1)
    learner.update_critics(batch)
    actual = torch.cat([parameter.grad.flatten() for parameter in learner.critic_parameters])
    torch.testing.assert_close(actual, projected_one_by_one(rows, seen[0]))


@pytest.mark.parametrize("preset", ["paper", "multi-head", "soft-modularization", "single-task", "film"])
def test_one_task_acts_as_it_does_among_all(preset):
    agent, states = care_learner(preset=preset).agent, np.random.default_rng(0).normal(size=(3, 5))
    alone = [agent.act(state, name) for state, name in zip(states, "abc", strict=True)]
    np.testing.assert_allclose(alone, agent.act(states), atol=1e-6)


def test_replay_keeps_tasks_apart_and_scales_old_rewards_by_the_present_deviation():
    replay = TaskReplay(4, 2, 1, 1, scale_rewards=True, device=torch.device("cpu"))
    for step in range(1, 7):
        values = np.array([step, -1000 * step])
        replay.add(values[:, None], values[:, None], values, values[:, None] + 1, np.zeros(2))
        batch = replay.sample(200)
        kept = set(range(max(1, step - 3), step + 1))
        assert [set(row.tolist()) for row in batch.states[..., 0]] == [kept, {-1000 * n for n in kept}]
        torch.testing.assert_close(batch.next_states, batch.states + 1)
        torch.testing.assert_close(batch.rewards * replay.reward_scales, batch.states[..., 0])
    assert replay.reward_scales[1] > 100 * replay.reward_scales[0]
