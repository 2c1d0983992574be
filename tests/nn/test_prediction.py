import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyrep.nn import MomentumPrediction


class Transition(nn.Module):
    def __init__(self, discrete):
        super().__init__()
        self.embed, self.mix = nn.Embedding(3, 6) if discrete else nn.Linear(2, 6), nn.Linear(6, 6)

    def forward(self, states, actions):
        return self.mix(states + self.embed(actions)).tanh()


@pytest.mark.parametrize("discrete", [True, False])
def test_the_papers_formula_with_masks_and_weights(discrete):
    encoder, transition, projection, predictor = nn.Linear(4, 6), Transition(discrete), nn.Linear(6, 5), nn.Linear(5, 5)
    module = MomentumPrediction(encoder, transition, projection, predictor, decay=0.5)
    observations, weight = torch.randn(4, 2, 4), torch.tensor([1, 0.25])
    actions = torch.randint(3, (3, 2)) if discrete else torch.randn(3, 2, 2)
    ended = torch.tensor([[0, 0], [0, 1], [0, 0]]).bool()
    z, expected = encoder(observations[0]), 0
    for k, present in enumerate([[1, 1], [1, 0], [1, 0]]):
        z = transition(z, actions[k])
        cosine = F.cosine_similarity(predictor(projection(z)), projection(encoder(observations[k + 1])).detach())
        expected -= (cosine * weight * torch.tensor(present)).mean()
    loss = module(encoder(observations[0]), actions, observations[1:], ended=ended, weight=weight).loss
    torch.testing.assert_close(
        *[(x, torch.autograd.grad(x, [encoder.weight, projection.weight])) for x in (loss, expected)]
    )

    before = encoder.bias.detach().clone()
    encoder.bias.data += 2
    module.update_targets()
    torch.testing.assert_close(module.momentum.module[0].bias, before + 1)


def test_spread_reveals_collapse():
    module = MomentumPrediction(nn.Identity(), nn.Identity(), nn.Identity(), nn.Identity(), decay=None)
    states, no_actions = torch.randn(500, 8), torch.zeros(0, 500)
    healthy, collapsed = (module(x, no_actions, x[None]) for x in (states, 1 + states / 1000))
    assert (healthy.loss, collapsed.loss) == pytest.approx((-1, -1))
    assert healthy.spread > 0.99 > 0.01 > collapsed.spread
