import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pyrep import data
from pyrep.agents import cswm
from pyrep.agents.cswm import authors, chunked_convs, datasets
from pyrep.agents.cswm.extractor import Extractor, Tiles
from pyrep.agents.cswm.model import Spaces
from pyrep.agents.cswm.sampling import Batch, Sampler
from pyrep.agents.cswm.update import Learner, contrastive_loss
from pyrep.errors import InputError
from pyrep.ops.samples import relative_error
from tests.conftest import needs_gpu

SIZES = ["small", "medium", "large"]
CPU = torch.device("cpu")


def parity(size):
    file = load_file(Path(__file__).parent / "parity" / f"cswm_{size}.safetensors")
    return file, {name.removeprefix("weights/"): tensor for name, tensor in file.items() if name.startswith("weights/")}


@pytest.mark.parametrize("pixels", ["uint8", "changes", "float"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-4)])
@pytest.mark.parametrize("size", SIZES)
def test_matches_the_authors_model(size, dtype, tolerance, pixels, monkeypatch):
    monkeypatch.setattr(chunked_convs, "CHUNK_ELEMENTS", 30_000)
    monkeypatch.setattr("pyrep.agents.cswm.extractor._MOST_MOVING", 2 * (pixels == "changes"))
    file, weights = parity(size)
    model = authors.model_from(weights).to(dtype)
    frames, next_frames = (file[key] if pixels != "float" else file[key].to(dtype) / 255 for key in ("obs", "next_obs"))
    z = model.encode(frames)
    loss = contrastive_loss(model, Batch(frames, file["action"], next_frames, None, file["permutation"]))["loss"]
    loss.backward()
    for name, value in {"z": z, "delta": model.step(z, file["action"]) - z, "loss": loss}.items():
        assert relative_error(value, file[name]) < tolerance, name
    expected = {authors.our_name(name[6:]): grad for name, grad in file.items() if name.startswith("grads/")}
    assert expected.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        if expected[name].abs().max() < 1e-12:  # a bias before BatchNorm, which has no effect
            assert parameter.grad is None or parameter.grad.abs().max() < tolerance
        else:
            assert relative_error(parameter.grad.to(expected[name].dtype), expected[name]) < tolerance, name


@pytest.mark.parametrize(
    ("env", "count"), [("shapes", 1_347_209), ("cubes", 2_625_577), ("pong", 1_399_947), ("balls", 1_396_875)]
)
def test_the_papers_parameter_counts(env, count):
    config = cswm.configure(env=env)
    model = cswm.WorldModel(config, datasets.spaces_of(config, data.collect(env, 1, 2), None))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("moving", [1, 0.03])
def test_chunked_convolutions_equal_whole_ones(size, autocast, moving, monkeypatch):
    monkeypatch.setattr(chunked_convs, "CHUNK_ELEMENTS", 12_000)
    chunked = Extractor(size, 2, 8, 3)
    whole, frames = copy.deepcopy(chunked), torch.randint(256, (37, 2, 23, 31), dtype=torch.uint8)
    frames = frames.where(torch.rand(frames.shape) < moving, frames[0])
    for extractor in (chunked, whole):
        torch.nn.init.constant_(extractor.convs[0].bias, 0 if autocast else 0.5)
    with torch.autocast("cpu", enabled=autocast):
        maps = chunked(frames)
    for out in (maps, expected := whole(frames / 255)):
        (out * torch.linspace(-1, 2, out.numel()).view(out.shape)).square().sum().backward()
    pairs = [(maps, expected), *zip(chunked.buffers(), whole.buffers(), strict=True)]
    pairs += [
        (a.weight.grad, b.weight.grad)
        for a, b in zip([*chunked.convs, *chunked.norms], [*whole.convs, *whole.norms], strict=True)
    ]
    assert max(relative_error(*pair) for pair in pairs) < (0.15 if autocast else 1e-4)


def test_a_wide_chunked_extractor_equals_a_whole_one():
    """Wide enough for Winograd's algorithm. In float64 the whole one shows no error of its own."""
    chunked, frames = Extractor("large", 3, 24, 3), torch.randint(256, (5, 3, 23, 31), dtype=torch.uint8)
    whole = copy.deepcopy(chunked).double()
    chunked.slope = whole.slope = 1.0  # rounding could flip a rectifier
    for out in (maps := chunked(frames), expected := whole(frames.double() / 255)):
        (out * torch.linspace(-1, 2, out.numel()).view(out.shape)).square().sum().backward()
    pairs = [(a.weight.grad, b.weight.grad) for a, b in zip(chunked.convs, whole.convs, strict=True)]
    assert max(relative_error(*pair) for pair in [(maps, expected), *pairs]) < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("training", [True, False])
def test_the_small_extractors_products_equal_its_convolutions(device, dtype, training):
    tiled, frames = Extractor("small", 3, 8, 4).train(training), torch.randint(256, (5, 3, 23, 41), dtype=torch.uint8)
    for conv in tiled.convs:
        torch.nn.init.normal_(conv.bias)
    whole = copy.deepcopy(tiled).double()
    maps = tiled.to(device)._from_tiles((frames if dtype == torch.uint8 else frames / 255).to(device)).sigmoid().cpu()
    for out in (maps, expected := whole(frames.double() / 255)):
        (out * torch.linspace(-1, 2, out.numel()).view(out.shape)).square().sum().backward()
    pairs = [(a.weight.grad, b.weight.grad) for a, b in zip(tiled.convs, whole.convs, strict=True)]
    pairs += zip(tiled.buffers(), whole.buffers(), strict=True)
    for actual, exact in [(maps, expected), *pairs]:
        torch.testing.assert_close(actual.cpu().double(), exact.double(), rtol=1e-4, atol=1e-4)


def test_tiles_equal_a_transposed_convolution():
    tiles, x = Tiles(4, 3, 5, 5, output_padding=(2, 1)), torch.randn(2, 4, 3, 6)
    torch.testing.assert_close(tiles(x), torch.nn.ConvTranspose2d.forward(tiles, x))


def tiny(**settings):
    return cswm.configure(**{"preset": "quick", "width": 16, "conv_width": 4, "batch_size": 8, "steps": 4} | settings)


def noise(shape, actions):
    frames = torch.randint(256, (24, *shape), dtype=torch.uint8).numpy()
    return data.Episodes(frames, torch.tensor([9, 3, 7, 1]).numpy(), None if actions is None else actions.numpy())


@pytest.mark.parametrize(
    ("settings", "shape", "actions"),
    [
        ({"slots": 1}, (20, 20, 3), torch.arange(20) % 4),
        ({"feature_maps": 3, "extractor": "small", "actions": "per-slot"}, (23, 37, 1), torch.arange(20)),
        ({"extractor": "large", "negatives": "all"}, (7, 9, 2), None),
        ({"negatives": "time-aligned", "precision": "bf16"}, (20, 20, 3), torch.arange(60.0).sin().view(20, 3)),
        ({"negatives": "mixed", "actions": "per-slot", "slots": 2}, (20, 20, 3), torch.arange(120.0).sin().view(20, 6)),
        ({"preset": "no-gnn", "actions": "none"}, (20, 20, 3), torch.arange(20)),
        ({"preset": "unfactored", "actions": "per-slot"}, (20, 20, 3), torch.arange(20)),
        *[({"preset": "pixel-loss", "extractor": size}, (23, 37, 3), torch.arange(20)) for size in SIZES],
        ({"preset": "ae"}, (20, 20, 3), torch.arange(20)),
        ({"preset": "vae", "precision": "bf16"}, (20, 20, 3), torch.arange(20)),
    ],
    ids=lambda value: "actions" if torch.is_tensor(value) else str(value),
)
def test_every_variant_trains_all_of_its_weights(settings, shape, actions):
    config, episodes = tiny(**settings), noise(shape, actions)
    model = cswm.WorldModel(config, datasets.spaces_of(config, episodes, None))
    before, learner = copy.deepcopy(model), Learner(model, Sampler(episodes, config, CPU))
    assert all(loss.isfinite() for _ in range(config.steps) for loss in learner.update().values())
    pairs = zip(model.named_parameters(), before.parameters(), strict=True)
    assert [name for (name, new), old in pairs if name.endswith("weight") and torch.equal(new, old)] == []
    assert cswm.score(model, episodes).keys() >= {"hits1_1step", "mrr_5step"}


def test_the_autoencoder_is_frozen_while_its_transition_trains():
    config, episodes = tiny(preset="ae"), noise((20, 20, 3), torch.arange(20))
    model = cswm.WorldModel(config, datasets.spaces_of(config, episodes, None))
    learner = Learner(model, Sampler(episodes, config, CPU))
    for first_half in (True, False):
        before = copy.deepcopy(model.state_dict())
        learner.update(), learner.update()
        moved = {
            name.split(".")[0] for name, value in model.state_dict().items() if not torch.equal(value, before[name])
        }
        assert moved == ({"extractor", "encoder", "unencoder", "painter"} if first_half else {"transition"})


def test_the_default_negative_is_the_papers():
    file, weights = parity("small")
    model = authors.model_from(weights)
    model.config = cswm.configure(env="shapes")
    z, z_next = model.encode(file["obs"]), model.encode(file["next_obs"])
    near, far = (
        2 * (x - z_next).square().sum(2).mean(1) for x in (model.step(z, file["action"]), z[file["permutation"]])
    )
    loss = contrastive_loss(model, Batch(file["obs"], file["action"], file["next_obs"], None, file["permutation"]))[
        "loss"
    ]
    torch.testing.assert_close(loss, (near + (1 - far).relu()).mean())


def test_shared_statistics_make_training_and_evaluation_agree():
    """Next frames that are all brighter would otherwise be normalised to look the same as the current ones."""
    model, frames = cswm.WorldModel(tiny(), Spaces(3, 20, 20)), torch.randint(100, (64, 20, 20, 3), dtype=torch.uint8)
    batch = Batch(frames, None, frames + 150, None, torch.randperm(64))
    with torch.no_grad():
        training = [contrastive_loss(model, batch)["loss"] for _ in range(100)][-1]
        torch.testing.assert_close(contrastive_loss(model.eval(), batch)["loss"], training, rtol=1e-4, atol=0)


def test_encode_takes_any_image_form_and_rollout_repeats_step():
    model = cswm.WorldModel(tiny(env="shapes"), Spaces(3, 50, 50, 20)).eval()
    frames, actions = data.collect("shapes", 1, 3).frames, torch.randint(20, (4, 2))
    z = model.encode(frames)
    for form in (frames / 255, torch.from_numpy(frames).permute(0, 3, 1, 2), frames[::-1].copy()[::-1]):
        torch.testing.assert_close(model.encode(form), z)
    torch.testing.assert_close(
        model.rollout(z, actions.tolist())[:, 1], model.step(model.step(z, actions[:, 0]), actions[:, 1])
    )
    for call, message in [
        (lambda: model.encode(frames[0]), "a batch of 50 x 50"),
        (lambda: model.encode(frames * 1.0), "floats in 0..1"),
        (lambda: model.step(z, [0, 1, 2, 20]), "from 0 to 19"),
        (lambda: model.step(z), r"shape \[4\]"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
