import os

import pytest
import torch
from hypothesis import HealthCheck, settings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """For xdist's workers, and the commands that tests start. They share cores, so idle threads must not spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture
def float_images(monkeypatch):
    """With these, the extractor takes the route that it takes on a GPU."""
    from pyrep.agents.cswm.extractor import Extractor  # the op tests also run without pyrep's other dependencies

    forward = Extractor.forward
    monkeypatch.setattr(Extractor, "forward", lambda self, images: forward(self, images / 255))


@pytest.fixture
def float64():
    """For comparing whole networks: in float32, rounding flips a ReLU here and there."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
