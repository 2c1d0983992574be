"""An update that is recorded once and replayed must train as the eager one does."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from pyrep.agents.cswm.update import Learner as CswmLearner
from pyrep.agents.mpr.update import Learner as MprLearner
from pyrep.errors import InputError
from pyrep.run.graphs import FIRST_CALLS, replayed, replayed_policy
from tests.conftest import needs_gpu
from tests.learners import CASES, add_frames, add_transitions, care_learner, cswm_learner, mpr_learner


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


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("float_images")
def test_a_recording_trains_as_the_update_does(case, monkeypatch):
    """As a CUDA graph does, it fixes shapes, Python's values and which tensors are used, and refuses any read."""
    make, settings = CASES[case]
    eager = train(make(graph="off", **settings))
    monkeypatch.setattr("pyrep.agents.cswm.update.replayed", lambda update, device, *_: replayed(update, device, "on"))
    torch.testing.assert_close(train(make(**settings)), eager)


def test_a_profiler_sees_the_kernels_of_a_replay():
    learner = mpr_learner()
    for _ in range(FIRST_CALLS):
        learner.update()
    with torch.profiler.profile() as trace:
        learner.update()
    names = {event.name for event in trace.events()}
    assert names >= {"pyrep::conv2d", "pyrep::conv2d_backward", "pyrep::cosine_loss", "pyrep::ema_update_"}
    assert not any(name.startswith("autograd::") for name in names)


# With those in CASES, every other route that an update can take.
OTHER_PRESETS = {
    cswm_learner: ["quick", "no-gnn", "unfactored", "pixel-loss", "ae"],
    mpr_learner: ["spr", "no-momentum", "k0", "rainbow"],
    care_learner: ["sac", "task-encoder", "multi-head", "film", "single-task", "authors-attention"],
}
GPU_CASES = CASES | {name: (make, {"preset": name}) for make, names in OTHER_PRESETS.items() for name in names}


@needs_gpu
@pytest.mark.parametrize("case", GPU_CASES)
def test_a_cuda_graph_trains_as_the_update_does(case):
    make, settings = GPU_CASES[case]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        eager, graph = (train(make("cuda", graph=graph, **settings)) for graph in ("off", "on"))
    torch.testing.assert_close(graph, eager, rtol=1e-3, atol=1e-4)


@needs_gpu
def test_a_cuda_graph_survives_the_compilers_graphs():
    """So long a sum needs a cuBLAS workspace."""
    rows = torch.ones(64, 2**15, device="cuda")
    update = replayed(lambda: {"product": rows @ rows.T}, rows.device, "on")
    compiled = torch.compile(torch.sin, mode="reduce-overhead")
    for call in [update] * (FIRST_CALLS + 1) + [partial(compiled, rows)] * 3:
        call()
    rows.fill_(2)
    assert update()["product"].unique().tolist() == [4 * 2**15]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu, id="cuda_graph")])
@pytest.mark.parametrize("method", ["mpr", "care"])
def test_a_replayed_policy_follows_its_inputs_weights_and_noise(method, device):
    def actions(graph):
        random = np.random.default_rng(0)
        if method == "mpr":
            learner = mpr_learner(device, graph="off", noise=5.0)
            policy, inputs = learner.agent.greedy, random.integers(256, size=(8, 6, 44, 44, 4), dtype=np.uint8)
        else:
            learner = care_learner(device, graph="off")
            policy = partial(learner.agent.actions, tasks=learner.tasks)
            inputs = random.normal(size=(8, 3, 1, 5)).astype(np.float32)
        act = replayed_policy(partial(policy, explore=True), inputs[0], torch.device(device), graph)
        return np.stack([act(each) for each in inputs if learner.update()])

    eager = actions("off")
    assert len(np.unique(eager[4:], axis=0)) > 1
    np.testing.assert_allclose(actions("on"), eager, atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda weight, call: weight * weight.item(),
        lambda weight, call: weight * call,
        lambda weight, call: weight * torch.from_numpy(np.random.default_rng(call).random(1)),
        lambda weight, call: weight.sin() if call % 2 else weight.cos(),
    ],
    ids=["a read", "a schedule", "new data", "a branch"],
)
def test_an_update_that_cannot_be_replayed_is_refused(loss):
    weight, calls = torch.ones(1, requires_grad=True), itertools.count()
    update = replayed(lambda: {"loss": loss(weight, next(calls))}, weight.device, "on")
    with pytest.raises(InputError, match="--graph off"):
        for _ in range(3):
            update()
