import random
from collections import Counter

import pytest
import torch
from torch import nn

from benchmarks.meter import Launches
from benchmarks.pretend_gpu import pretend_gpu
from common.state.fingerprint import Fingerprinter, changed_parts


def is_noticed(module, change):
    fingerprinter = Fingerprinter()
    before = fingerprinter.of({"model": module})
    assert not changed_parts(before, fingerprinter.of({"model": module}))
    change()
    return changed_parts(before, fingerprinter.of({"model": module})) == {"model"}


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("size", [1, 20_000, 65_536, 1984 * 40, 300_001])
def test_a_write_to_any_number_is_noticed(size, offset):
    tensors = [torch.zeros(offset + size)[offset:] for _ in range(3)]
    module = nn.ParameterList(tensors)
    for tensor in tensors:
        for place in {0, size - 1, *random.Random(size).choices(range(size), k=4)}:
            assert is_noticed(module, tensor[place].neg_)


@pytest.mark.parametrize("width", [256, 320, 768, 1024])
def test_rows_that_change_places_are_noticed(width):
    layer = nn.Linear(width, 512, bias=False)
    weight = layer.weight.data
    for distance in (1, 2, 10, 64):
        swapped = [distance, 0]
        assert is_noticed(
            layer,
            lambda rows=swapped: weight.index_copy_(0, torch.tensor(rows[::-1]), weight[rows]),
        )


def test_a_card_gets_few_launches_for_many_tensors():
    with Launches() as meter, pretend_gpu():
        module = nn.Module()
        for number in range(100):
            module.register_buffer(f"b{number}", torch.zeros(1 << 17, device="cuda"))
        meter.counts = Counter()
        Fingerprinter().of({"model": module})
    assert 0 < meter.counts["launches"] <= 3
