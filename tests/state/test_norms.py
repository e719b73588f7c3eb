import math

import pytest
import torch

from common.state.norms import largest_in


@pytest.mark.parametrize("size", [3, 10_000])
@pytest.mark.parametrize("value", [7.0, -7.0, math.inf, -math.inf, math.nan])
def test_the_largest_element_goes_by_magnitude(size, value):
    tensors = [torch.ones(size), torch.ones(size), torch.empty(0)]
    tensors[1][size // 2] = value
    found = largest_in(tensors, torch.device("cpu"))
    torch.testing.assert_close(found, torch.tensor(abs(value)), equal_nan=True, rtol=0, atol=0)
