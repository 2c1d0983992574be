import pytest
import torch

from pyrep.nn import AttentionMixture, ContextEncoder, MLPEnsemble


def randomised(module):
    for parameter in module.double().parameters():
        parameter.data.normal_(std=0.5)
    return module


def plain_mixture(mixture, states, context):
    hidden = (torch.einsum("khd,tbd->tbkh", mixture.first, states) + mixture.first_bias).relu()
    outputs = torch.einsum("koh,tbkh->tbko", mixture.second, hidden) + mixture.second_bias
    if mixture.scorer is None:
        weights = torch.einsum("tbko,to->tbk", outputs, context.detach()).softmax(2)
    else:
        weights = mixture.scorer(context.detach()).softmax(1)[:, None].expand(outputs.shape[:3])
    if mixture.top:
        weights = weights * (weights >= weights.topk(mixture.top).values[..., -1:])
        weights = weights / weights.sum(2, keepdim=True)
    return mixture.after((weights[..., None] * outputs).sum(2)), weights


@pytest.mark.parametrize("top", [None, 2])
@pytest.mark.parametrize("attention", ["dot", "mlp"])
def test_the_mixture_is_its_formula(attention, top):
    mixture = randomised(AttentionMixture(5, 7, 4, attention=attention, top=top))
    states, context = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 9, 5), (3, 7)))
    results = []
    for features, weights in (mixture(states, context), plain_mixture(mixture, states, context)):
        leaves = [context, states, *mixture.parameters()]
        results.append((features, weights, torch.autograd.grad(features.square().sum(), leaves, allow_unused=True)))
    torch.testing.assert_close(*results)
    assert results[0][2][0] is None  # the context is detached
    torch.testing.assert_close(mixture(states[:, 4], context).features, results[0][0][:, 4])


def test_standardising_spreads_vectors_that_all_but_coincide():
    vectors = 10 + 0.01 * torch.randn(6, 30)

    def least_cosine(**options):
        contexts = ContextEncoder(vectors, 20, **options)()
        return torch.cosine_similarity(contexts[:, None], contexts, 2).min()

    assert least_cosine(standardise=False) > 0.999 > 0.5 > least_cosine()
    torch.testing.assert_close(ContextEncoder(vectors, fitted=4).centre, vectors[:4].mean(0))
    assert ContextEncoder(vectors[:1])().isfinite().all()


@pytest.mark.parametrize("shape", [(1, 3, 4), (3, 3, 4), (1, 40, 4), (3, 40, 4)])
@pytest.mark.parametrize("depth", [1, 9])
def test_an_ensemble_is_its_members(shape, depth):
    ensemble, x = randomised(MLPEnsemble(3, [4, *[6] * depth, 2])), torch.randn(shape).double()
    expected = x
    for weight, bias in zip(ensemble.weights, ensemble.biases, strict=True):
        expected = (expected if expected is x else expected.relu()) @ weight.mT + bias[:, None]
    outs = ensemble(x), expected
    torch.testing.assert_close(*[(o, torch.autograd.grad(o.square().sum(), list(ensemble.parameters()))) for o in outs])
