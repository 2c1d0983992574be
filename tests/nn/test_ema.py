import copy
import pickle
from contextlib import nullcontext

import ema_pytorch
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pyrep.nn import EMA, cosine_decay, ema_multi_avg_fn, linear_warmup, power_warmup
from tests.ops.test_contract import Recording


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


@torch.no_grad()
def fill(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


@torch.no_grad()
def train_a_little(model):
    model(torch.randn(8, 3, dtype=model[0].weight.dtype))
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter))


def values(module):
    return {value for tensor in module.parameters() for value in tensor.flatten().tolist()}


@pytest.mark.parametrize(("rule", "expected"), [("average", 1), ("copy", 4)])
def test_parameters_and_buffers(rule, expected):
    model = fill(network(), 0)
    ema = EMA(model, decay=0.75, buffers=rule)
    fill(model, 4)
    ema.update()
    norm = ema.module[1]
    assert (values(ema.module), norm.running_mean[0], norm.num_batches_tracked) == ({1}, expected, 4)
    assert values(model) == {4}


def test_the_copy_is_frozen_and_the_model_is_not_owned():
    model = network()
    ema = EMA(model).train()
    assert not ema.module.training
    assert model.training
    assert not any(parameter.requires_grad for parameter in ema.parameters())
    assert all(key == "calls" or key.startswith("module.") for key in ema.state_dict())
    x = torch.randn(2, 3)
    assert torch.equal(ema(x), model.eval()(x))


def test_update_every_and_after():
    model = fill(nn.Linear(1, 1), 0)
    ema, seen = EMA(model, decay=0.5, update_every=2, update_after=2), []
    for step in range(1, 7):
        fill(model, step)
        ema.update()
        seen.append(ema.module.bias.item())
    assert seen == [0, 2, 2, 3, 3, 4.5]
    ema.reset()
    assert (ema.module.bias.item(), ema.calls) == (6, 0)


def test_schedules():
    assert [linear_warmup(0.9)(n) for n in (0, 8, 1000)] == [0.1, 0.5, 0.9]
    assert [cosine_decay(0.5, 10)(n) for n in (0, 5, 10, 99)] == pytest.approx([0.5, 0.75, 1, 1])
    assert [power_warmup(0.9, power=1, min_decay=0.1)(n) for n in (0, 3, 1000)] == [0.1, 0.75, 0.9]


def test_power_warmup_matches_ema_pytorch():
    model = network()
    ours = EMA(model, decay=power_warmup(0.8))
    theirs = ema_pytorch.EMA(model, beta=0.8, update_after_step=0, update_every=1)
    for _ in range(20):
        train_a_little(model)
        ours.update()
        theirs.update()
    torch.testing.assert_close(list(ours.module.parameters()), list(theirs.ema_model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", ["before", "model", "both"])
def test_a_half_precision_average_does_not_stall(dtype, cast):
    model = fill(network(), 1).to(dtype if cast == "before" else torch.float32)
    ema = EMA(model, decay=0.9997)
    ema.update()
    fill(model.to(dtype), 2)
    if cast == "both":
        ema.module.to(dtype)
    for _ in range(1000):
        ema.update()
    assert ema.module[0].weight.dtype == dtype
    assert values(ema.module) == {torch.tensor(2 - 0.9997**1000).to(dtype).item()}


def test_a_shared_parameter_moves_once():
    model = fill(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 0)
    model[1].weight = model[0].weight
    ema = EMA(model, decay=0.5)
    fill(model, 1)
    ema.update()
    assert values(ema.module) == {0.5}
    assert ema.module[1].weight is ema.module[0].weight


@pytest.mark.parametrize(("decay", "expected"), [(0, 0.3), (1, 1e30)])
def test_the_ends_are_exact(decay, expected):
    model = fill(nn.Linear(2, 2), 1e30)
    ema = EMA(model, decay=decay)
    fill(model, 0.3)
    ema.update()
    assert values(ema.module) == {torch.tensor(expected).item()}


CHANGES = {
    "double": lambda model, ema: model.double(),
    "channels last": lambda model, ema: model.to(memory_format=torch.channels_last),
    "assigned": lambda model, ema: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "new data": lambda model, ema: setattr(model[0].weight, "data", model[0].weight.detach().clone()),
    "new layer": lambda model, ema: model.__setitem__(0, copy.deepcopy(model[0])),
    "new buffer": lambda model, ema: setattr(model[1], "running_mean", torch.zeros(4)),
    "average assigned": lambda model, ema: ema.load_state_dict(copy.deepcopy(ema.state_dict()), assign=True),
    "average cast": lambda model, ema: ema.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_stays_right_when_the_model_is_moved_or_reloaded(change):
    model = fill(nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)), 0)
    ema = EMA(model, decay=0.5)
    ema.update()
    change(model, ema)
    fill(model, 4)
    ema.update()
    ema.update()
    assert values(ema.module) == {3}
    assert ema.module[1].running_mean.tolist() == [3] * 4


def test_a_changed_structure_is_named():
    model = network()
    ema = EMA(model)
    ema.update()
    model[0] = nn.Linear(3, 5)
    with pytest.raises(ValueError, match=r"0\.bias is \[5\] in the model, but \[4\]"):
        ema.update()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dicts_and_copies_carry_on_with_the_same_bits(dtype):
    model = network().to(dtype)
    ema = EMA(model, decay=linear_warmup(0.99))
    for _ in range(3):
        train_a_little(model)
        ema.update()
    loaded = EMA(model, decay=linear_warmup(0.99))
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(ema.state_dict())))
    forms = [ema, loaded, copy.deepcopy(ema), pickle.loads(pickle.dumps(ema))]
    train_a_little(model)
    for form in forms:
        form.update(model if form is forms[-1] else None)
    for form in forms[1:]:
        torch.testing.assert_close(form.state_dict(), ema.state_dict(), rtol=0, atol=0)


def test_a_copied_agent_follows_its_own_model():
    model = fill(nn.Linear(1, 1), 0)
    agent = copy.deepcopy(nn.ModuleDict({"ema": EMA(model, decay=0.5), "model": model}))
    fill(agent["model"], 2)
    agent["ema"].update()
    assert values(agent["ema"].module) == {1}


def test_complex_parameters_and_a_fixed_device():
    model = fill(nn.Linear(1, 1, dtype=torch.complex64), 0)
    ema = EMA(model, decay=0.5, device="cpu")
    fill(model, 4j)
    ema.update()
    ema.update()
    assert values(ema.module) == {3j}


def test_multi_avg_fn_matches_torchs_and_copies_integers():
    model = network()
    ours, theirs = (
        AveragedModel(model, multi_avg_fn=f(0.9), use_buffers=True) for f in (ema_multi_avg_fn, get_ema_multi_avg_fn)
    )
    for _ in range(5):
        train_a_little(model)
        ours.update_parameters(model)
        theirs.update_parameters(model)
    assert ours.module[1].num_batches_tracked == 5
    theirs.module[1].num_batches_tracked.fill_(5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_multi_avg_fn_does_not_stall():
    model = fill(nn.Linear(2, 2), 1).bfloat16()
    average = AveragedModel(model, multi_avg_fn=ema_multi_avg_fn(0.999))
    average.update_parameters(model)
    fill(model, 2)
    for _ in range(693):
        average.update_parameters(model)
    assert values(average.module) == {1.5}


@pytest.mark.parametrize("options", [{"decay": 1.1}, {"update_every": 0}, {"update_after": -1}, {"buffers": "keep"}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EMA(network(), **options)


@pytest.mark.parametrize("profiler", [nullcontext, torch.profiler.profile])
def test_a_tensor_mode_sees_the_op_after_plain_updates(profiler):
    ema = EMA(network(), decay=0.5)
    for _ in range(3):
        ema.update()
    with profiler(), Recording() as recording:
        ema.update()
    assert [call[0] for call in recording.calls] == [torch.ops.pyrep.ema_update_.default]
