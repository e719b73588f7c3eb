import pytest
import torch

from tests import simulated_cuda


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Try these tests out on the CPU.")


@pytest.fixture(scope="session")
def device(request):
    if request.config.getoption("--rehearse"):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no GPU. Check nvidia-smi and the build.", 2)
    return "cuda"


@pytest.fixture(scope="session", autouse=True)
def hidden_gpus(device):
    """Overrides the fixture that hides them. cuBLAS reads this once, on its first use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        yield


@pytest.fixture
def cards(device):
    if device == "cpu":
        pytest.skip("this cannot be rehearsed")
    return torch.cuda.device_count()


@pytest.fixture
def processes(processes):
    processes.afresh = not simulated_cuda.is_on()  # A real driver may not survive a fork.
    return processes
