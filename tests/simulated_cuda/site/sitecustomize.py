"""On PYTHONPATH, this reaches every child process."""

from tests import simulated_cuda

if simulated_cuda.is_on():
    simulated_cuda.install_with_torch()
