"""BYOL (Grill et al., 2020) on points whose class shows in only a few of their dimensions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrep.nn import EMA, CosineLoss, cosine_decay

CLASSES, SIGNAL, NUISANCE = 10, 8, 24


def view(centres: Tensor, labels: Tensor) -> Tensor:
    """Two views of one point share its class, and nothing else."""
    signal = centres[labels] + 0.2 * torch.randn(len(labels), SIGNAL)
    return torch.cat([signal, 3 * torch.randn(len(labels), NUISANCE)], 1)


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, outputs))


@torch.no_grad()
def neighbour_accuracy(encoder: nn.Module, centres: Tensor) -> float:
    labels = torch.randint(CLASSES, (1000,))
    codes = F.normalize(encoder(view(centres, labels)))
    return (labels[(codes @ codes.T).fill_diagonal_(-1).argmax(1)] == labels).float().mean().item()


def train(steps: int = 600) -> tuple[float, float]:
    """Nearest-neighbour accuracy before and after."""
    torch.manual_seed(0)
    centres = torch.randn(CLASSES, SIGNAL)
    online, predictor = mlp(SIGNAL + NUISANCE, 16), mlp(16, 16)
    target, loss = EMA(online, decay=cosine_decay(0.9, steps)), CosineLoss()
    optimiser = torch.optim.Adam([*online.parameters(), *predictor.parameters()], 3e-3)
    before = neighbour_accuracy(target, centres)
    for _ in range(steps):
        labels = torch.randint(CLASSES, (256,))
        optimiser.zero_grad()
        loss(predictor(online(view(centres, labels))), target(view(centres, labels))).backward()
        optimiser.step()
        target.update()
    return before, neighbour_accuracy(target, centres)


if __name__ == "__main__":
    print("nearest-neighbour accuracy: {:.0%} before, {:.0%} after".format(*train()))
