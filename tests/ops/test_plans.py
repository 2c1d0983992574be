"""Remembered checks never let through what a first call would refuse."""

import pytest
import torch

from pyrep import ops
from pyrep.ops import _plans

X, WEIGHT = torch.ones(2, 3), torch.ones(4, 3)


@pytest.mark.parametrize(
    "layer",
    [
        ops.Layer(WEIGHT.T),
        ops.Layer(WEIGHT.view(4, 3, 1)),
        ops.Layer(WEIGHT.double()),
        ops.Layer(WEIGHT.int()),
        ops.Layer(WEIGHT.to("meta")),
        ops.Layer(WEIGHT.to_sparse()),
        ops.Layer(WEIGHT, activation="nope"),
        ops.Layer(WEIGHT, activation="\ud800"),
        ops.Layer(WEIGHT, eps=-1.0),
        tuple(ops.Layer(WEIGHT)),
    ],
)
def test_a_bad_call_after_a_good_one(layer):
    for _ in range(2):
        assert ops.mlp(X, [ops.Layer(WEIGHT)]).eq(3).all()
        with pytest.raises((TypeError, ValueError), match=r"layers\[0\]"):
            ops.mlp(X, [layer])


def test_only_values_and_layouts_share_a_plan():
    def plan(*_):
        return object()

    loop = []
    loop.append(loop)
    distinct = [X, X.T, X.half(), X.bfloat16(), X.bool(), X.byte(), 1, 1.0, True, None, "1", [[1], 2], [[1, 2]], (1,)]
    first = [_plans.planned(plan, argument) for argument in distinct]
    assert len(set(first)) == len(distinct)
    assert [_plans.planned(plan, argument) for argument in distinct] == first
    assert _plans.planned(plan, torch.zeros(3, 2).T) is first[0]
    for unknown in (loop, 2**70, object()):
        assert _plans.planned(plan, unknown) is not _plans.planned(plan, unknown)


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(_plans, "_MOST_PLANS", 5)
    for rows in range(1, 20):
        ops.mlp(torch.ones(rows, 3), [ops.Layer(WEIGHT)])
    assert len(_plans._plans) <= 5
