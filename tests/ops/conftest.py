from dataclasses import dataclass

import pytest
import torch

from pyrep.ops import _backend, _edge_messages_cuda, _products_cuda, _shortcuts, _workspace
from tests import cuda_shim
from tests.conftest import needs_gpu

GPU = pytest.param("cuda", marks=needs_gpu)
BACKENDS = [*_backend.INSTRUCTION_SETS, *cuda_shim.EMULATED_SETS * cuda_shim.SANITIZED, "shim", "shim-cramped", GPU]


@dataclass
class Backend:
    device: str
    dtypes: tuple


def use_shim(monkeypatch, *, cramped=False):
    """Sends CPU tensors through the CUDA kernels, and through the Python code that drives them."""
    monkeypatch.setattr(_backend, "native", cuda_shim.load())
    monkeypatch.setattr(_backend, "cpu", cuda_shim.load().cuda)
    monkeypatch.setattr(_backend, "has_layer_kernels", lambda _: False)
    # A small grid and small chunks make small inputs take the paths of huge ones.
    cuda_shim.setting("shim_grid_limit").value = 3 * cramped
    if cramped:
        monkeypatch.setattr(_edge_messages_cuda, "CHUNK_ELEMENTS", 1500)
        monkeypatch.setattr(_edge_messages_cuda, "_PARTIAL_ELEMENTS", 100)
        monkeypatch.setattr(_products_cuda, "MOST_PRODUCTS", 2**19)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    name, dtypes = request.param, (torch.float32, torch.bfloat16, torch.float16)
    if name.startswith("shim"):
        use_shim(monkeypatch, cramped=name == "shim-cramped")
    elif name != "cuda":
        native = cuda_shim.load() if cuda_shim.SANITIZED else _backend.native
        monkeypatch.setattr(_backend, "native", native)
        monkeypatch.setattr(_backend, "cpu", next(kernels for kernels in native.cpu if kernels.name == name))
        dtypes += (torch.float64,)
    return Backend("cuda" if name == "cuda" else "cpu", dtypes)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """In this mode torch.empty gives NaNs, so a kernel that reads what it never wrote is caught."""
    _workspace.release()
    monkeypatch.setattr(_workspace, "KEPT_BYTES", 0)  # a new block of the exact size, for AddressSanitizer too
    monkeypatch.setattr(_shortcuts, "_shortcuts", {})  # they would outlive the settings that tests change
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _full_precision():
    """By default cuDNN rounds float32 to TF32."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
