import importlib

import pytest
import torch


def example(name):
    return vars(importlib.import_module(f"examples.{name}"))


def test_sac_ends_with_the_same_targets(monkeypatch):
    sac = example("sb3_sac")
    expected = sac["train"](130).critic_target.state_dict()
    monkeypatch.setattr("stable_baselines3.sac.sac.polyak_update", None)  # so that it is put back afterwards
    sac["use_pyrep"]()
    actual, untrained = (sac["train"](steps).critic_target.state_dict() for steps in (130, 1))
    torch.testing.assert_close(actual, expected)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(untrained, expected)


def test_geometric_layer_has_equal_outputs_and_gradients():
    module = example("geometric_layer")
    graph, layer = torch.repeat_interleave(torch.tensor([3, 1, 7, 2])), module["Interaction"](4, 16)
    x = torch.randn(len(graph), 4, requires_grad=True)
    outs = module["both_ways"](layer, x, graph)
    torch.testing.assert_close(*[(o, torch.autograd.grad(o.square().sum(), [x, *layer.parameters()])) for o in outs])


def test_byol_learns():
    before, after = example("byol")["train"]()
    assert before < 0.4 < 0.9 < after


def test_dqn_learns_to_predict():
    _, losses = example("dqn_with_prediction")["train"](800)
    assert losses[-1] < min(-2.2, losses[0] - 1)  # three steps, some of them masked
