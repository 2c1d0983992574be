import numpy as np
import pytest
from rliable import library, metrics

from pyrep.report import aggregates


@pytest.mark.parametrize("seeds", [3, 10])
def test_aggregates_and_intervals_are_rliables(seeds):
    scores = np.random.default_rng(seeds).lognormal(np.linspace(-2, 0.5, 26), 0.5, (seeds, 26))
    functions = metrics.aggregate_mean, metrics.aggregate_median, metrics.aggregate_iqm
    np.random.seed(0)  # which rliable resamples from
    values, bounds = library.get_interval_estimates(
        {"": scores}, lambda sample: np.array([function(sample) for function in functions]), reps=4000
    )
    ours = np.array(list(aggregates(scores.T).values()))
    np.testing.assert_allclose(ours[:, 0], values[""], rtol=1e-12)
    # Both are random, so they agree to a small part of an interval's width.
    assert (abs(ours[:, 1:].T - bounds[""]) < 0.06 * (bounds[""][1] - bounds[""][0])).all()


def test_a_game_with_more_seeds_weighs_no_more():
    few, many = aggregates([[0, 0], [1, 1]]), aggregates([[0, 0], [1] * 10])
    assert [interval.value for interval in many.values()] == pytest.approx([0.5] * 3)
    assert few["IQM"] == pytest.approx((0.5, 0.5, 0.5))


def test_one_seed_has_no_interval():
    assert aggregates([[1], [2, 4]])["mean"] == (2, None, None)
