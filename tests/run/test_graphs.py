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
def test_a_cuda_graph_outlives_the_shared_workspaces():
    """cuBLAS splits long sums through a workspace, and `torch.compile` frees those when it records a graph."""
    inputs = [torch.ones(terms, width, device="cuda") for terms in (1280, 5120, 2**15) for width in (50, 400, 512)]
    update = replayed(lambda: {str(i): x.T @ x for i, x in enumerate(inputs)}, inputs[0].device, "on")
    for _ in range(FIRST_CALLS + 1):
        update()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._foreach_mul_(inputs, 2)
    assert [product.unique().item() for product in update().values()] == [4 * len(x) for x in inputs]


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
