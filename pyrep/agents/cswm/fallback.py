"""Keeps a run's best weights, because Adam can blow up a model whose loss has all but vanished."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

_STRETCHES, _SHORTEST_STRETCH = 100, 20
_MUCH_WORSE = 2


class Fallback:
    """Compares stretches of the run by their mean loss. The last weights stand unless their stretch is much worse."""

    checkpointed = ("best", "best_loss", "best_step", "total", "count")

    def __init__(self, model: nn.Module, steps: int) -> None:
        self._model, self._steps, self._stretch = model, steps, max(_SHORTEST_STRETCH, steps // _STRETCHES)
        self.best = copy.deepcopy(model).requires_grad_(False)
        self.best_loss, self.best_step = math.inf, 0
        self.total, self.count = torch.zeros((), device=next(model.parameters()).device), 0

    def note(self, step: int, losses: Mapping[str, Tensor]) -> int | None:
        """Call after update `step`. If that is the last, and the model goes back to an earlier one, says which."""
        self.total += sum(losses.values())
        self.count += 1
        if (self._steps - step) % self._stretch:
            return None
        loss, whole = self.total.item() / self.count, self.count == self._stretch
        self.total, self.count = self.total.zero_(), 0
        if whole and loss < self.best_loss:
            self.best.load_state_dict(self._model.state_dict())
            self.best_loss, self.best_step = loss, step
        if step == self._steps and loss > _MUCH_WORSE * self.best_loss:
            self._model.load_state_dict(self.best.state_dict())
            return self.best_step
        return None
