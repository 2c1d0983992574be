"""An update that is recorded once and replayed must train as the eager one does."""

import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from pyrep.agents.cswm.update import Learner as CswmLearner
from pyrep.agents.mpr.update import Learner as MprLearner
from pyrep.run.graphs import EAGER_CALLS
from tests.learners import add_frames, add_transitions, care_learner, cswm_learner, mpr_learner

CASES = {
    "cswm": (cswm_learner, {}),
    "cswm-cubes-mixed": (cswm_learner, {"env": "cubes", "negatives": "mixed"}),
    "cswm-vae": (cswm_learner, {"preset": "vae"}),
    "mpr": (mpr_learner, {}),
    "mpr-no-aug-bf16": (mpr_learner, {"preset": "no-aug", "precision": "bf16"}),
    "care": (care_learner, {"scale_rewards": True}),
    "care-pcgrad": (care_learner, {"preset": "pcgrad"}),
    "care-modular": (care_learner, {"preset": "soft-modularization"}),
}


def train(learner):
    """With all that changes between updates in a run."""
    history = []
    for step in range(16 if isinstance(learner, CswmLearner) else 8):
        if isinstance(learner, MprLearner):
            add_frames(learner.replay, 5)
            learner.progress.fill_(step / 8)
        elif not isinstance(learner, CswmLearner):
            add_transitions(learner.replay, 5)
        history.append({name: value.item() for name, value in learner.update().items()})
    return history, (learner.model if isinstance(learner, CswmLearner) else learner.agent).state_dict()


def without_counters(history, weights):
    return history, {name: tensor for name, tensor in weights.items() if not name.endswith("calls")}


def recorded(update, *_, **__):
    """As a CUDA graph does, this fixes shapes, Python's values and which tensors are used, and refuses any read."""
    calls, graphs = itertools.count(), []

    def call():
        if (number := next(calls)) < EAGER_CALLS:
            return update()
        if number > EAGER_CALLS:
            with torch.no_grad():
                return graphs[0]()
        outputs = {}
        graphs.append(make_fx(lambda: outputs.update(update()) or outputs)())
        return outputs

    return call


@pytest.mark.parametrize("case", CASES)
def test_a_recording_trains_as_the_update_does(case, monkeypatch):
    make, settings = CASES[case]
    expected = train(make(**settings))
    monkeypatch.setattr(f"pyrep.agents.{case.split('-')[0]}.update.replayed", recorded)
    torch.testing.assert_close(without_counters(*train(make(**settings))), without_counters(*expected))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_trains_as_the_update_does(case):
    make, settings = CASES[case]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        eager, graph = (train(make("cuda", cuda_graph=on, **settings)) for on in (False, True))
    torch.testing.assert_close(without_counters(*graph), without_counters(*eager), rtol=1e-3, atol=1e-4)
