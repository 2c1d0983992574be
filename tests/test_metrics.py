import pytest
import torch

from pyrep.metrics import paper_ranking, ranking


def test_known_ranks():
    targets = torch.tensor([[0.0], [10], [20]])
    predictions = torch.tensor([[1.0], [16], [15]])  # first, second, and tied for first
    result = ranking(predictions, targets)
    assert (result.hits1, result.mrr, result.tied) == pytest.approx((1.5 / 3, (1 + 0.5 + 0.75) / 3, 1))


@pytest.mark.parametrize("model", ["collapsed", "constant"])
def test_useless_models_score_at_chance_though_the_paper_gives_them_full_marks(model):
    targets = torch.ones(100, 5, 2) if model == "collapsed" else torch.randn(100, 5, 2)
    result = ranking(torch.ones(100, 5, 2), targets, state_ids=torch.arange(100))
    assert (result.hits1, result.mrr) == pytest.approx((0.01, 0.051873775))
    assert (result.chance_hits1, result.chance_mrr) == pytest.approx((0.01, 0.051873775))
    assert paper_ranking(torch.ones(100, 5, 2), targets)[:2] == (1, 1)


@pytest.mark.parametrize("rank", [ranking, paper_ranking])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_latents_are_refused(rank, value):
    with pytest.raises(ValueError, match="predictions hold NaN"):
        rank(torch.full((3, 2), value), torch.randn(3, 2))


def test_duplicate_true_states_are_not_punished():
    ids = torch.tensor([7, 3, 7, 7, 9])
    targets = torch.randn(10, 4)[ids]
    predictions = targets + 1e-3 * torch.randn(5, 4)
    assert ranking(predictions, targets, state_ids=ids)[:3] == pytest.approx((1, 1, 3))
    assert paper_ranking(predictions, targets).hits1 == 3 / 5


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_both_rules_match_a_full_sort_at_any_scale(scale):
    targets = torch.randn(300, 6)
    predictions = targets + torch.randn(300, 6) / 2
    distances = torch.cdist(predictions.double(), targets.double())
    for rank, table in ((ranking, distances), (paper_ranking, distances.T)):
        ranks = 1 + table.argsort(1).argsort(1).diagonal().double()
        expected = (ranks == 1).double().mean().item(), ranks.reciprocal().mean().item()
        assert rank(predictions * scale, targets * scale)[:2] == pytest.approx(expected)
