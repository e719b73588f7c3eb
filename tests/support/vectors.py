"""Numbers that an original computed, and their comparison with ours."""

from pathlib import Path

from safetensors.torch import load_file


class Vector:
    """A tensor matches if no element is off by more than `tolerance` of the largest."""

    def __init__(self, name, tolerance=1e-4):
        self.tensors = load_file(Path(__file__).parents[1] / "vectors" / f"{name}.safetensors")
        self.tolerance = tolerance

    def __getitem__(self, key):
        return self.tensors[key]

    def get(self, key):
        return self.tensors.get(key)

    def under(self, prefix):
        found = {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}
        assert found
        return found

    def load(self, prefix, network, constants=("resample_filter",)):
        weights = self.under(prefix)
        network.load_state_dict({k: v for k, v in weights.items() if not k.endswith(constants)})
        return network

    def expect(self, key, actual, tolerance=None):
        expected = self[key]
        assert actual.shape == expected.shape, key
        allowed = (tolerance or self.tolerance) * expected.abs().max() + 1e-6
        error = (actual - expected).abs().max()
        assert error <= (allowed if expected.is_floating_point() else 0), (key, error, allowed)

    def expect_all(self, prefix, actual, tolerance=None):
        for key in self.under(prefix):
            self.expect(prefix + key, actual[key], tolerance)

    def expect_gradients(self, prefix, loss, network, tolerance=1e-3):
        network.zero_grad()
        loss.backward(retain_graph=True)
        self.expect_all(prefix, {k: p.grad for k, p in network.named_parameters()}, tolerance)
