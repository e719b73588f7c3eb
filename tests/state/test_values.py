import collections
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from common.errors import Refusal
from common.state.digests import digest_of
from common.state.values import Encoder, decode

CPU = torch.device("cpu")
KEYS = [0, 1, "1", "a/b", "type", "key", None, True, 2.5, (1, "x"), b"\xff", frozenset([1])]
LEAVES = [
    *KEYS,
    *(2**80, -0.0, 1.0, 0.1 + 0.2, float("inf"), float("nan"), 1j, "\ud800é", range(1, 9, 2)),
    *(Path("a"), torch.Size([2, 3]), torch.bfloat16, CPU, {1, "a"}, np.float32(0.1), np.int8(-3)),
    *(np.float64(0.1), np.bool_(True), np.str_("é"), np.str_(""), np.zeros((0, 2)), np.array(3)),
    *(np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(["a", "bc"]), torch.zeros(0, 3)),
    *(torch.tensor(0.1, dtype=kind) for kind in (torch.float64, torch.bfloat16, torch.complex128)),
    *(torch.arange(6).view(2, 3).T, torch.tensor([True]), torch.nn.Parameter(torch.ones(2))),
]


def nested(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(LEAVES)
    items = [nested(rng, depth - 1) for _ in range(rng.randrange(4))]
    pairs = dict(zip(rng.sample(KEYS, len(items)), items, strict=True))
    mappings = [pairs, collections.OrderedDict(pairs), collections.defaultdict(list, pairs)]
    return rng.choice(
        [items, tuple(items), collections.deque(items, 5), collections.Counter("aab"), *mappings]
    )


def described(value):
    if isinstance(value, torch.Tensor):
        details = value.dtype, value.shape, value.requires_grad, repr(value.tolist())
    elif isinstance(value, np.ndarray):
        details = value.dtype.str, value.shape, value.tolist()
    elif isinstance(value, dict):
        details = getattr(value, "default_factory", None), described(list(value.items()))
    elif isinstance(value, list | tuple | collections.deque):
        details = getattr(value, "maxlen", None), list(map(described, value))
    else:
        details = value if isinstance(value, set) else repr(value)
    return type(value), details


def round_trip(value):
    encoder = Encoder("part", CPU)
    tree = json.loads(json.dumps(encoder.encode(value), allow_nan=False))
    return decode(
        tree, load(save({k: t.contiguous().clone() for k, t in encoder.tensors.items()})), CPU
    )


def test_nested_state_returns_with_its_types_precision_and_shapes():
    for value in (*LEAVES, *(nested(random.Random(seed), 4) for seed in range(300))):
        assert described(round_trip(value)) == described(value)


def test_one_tensor_in_two_places_stays_one():
    first, second = round_trip([torch.ones(2)] * 2)
    assert first is second


def test_what_cannot_be_held_is_refused_by_its_path():
    (circle := []).append(circle)
    odd = collections.namedtuple("Pair", "a")(1), len, np.array([None]), torch.eye(2).to_sparse()
    for value in (*odd, circle, {torch.ones(1): 1}, collections.defaultdict(lambda: 1)):
        with pytest.raises(Refusal, match="part/inner/1"):
            round_trip({"inner": [0, value]})


def test_the_digest_that_checkpoints_keep_stays_as_it_is():
    assert digest_of(torch.arange(1000.0)) == "ec5fbe7eb31a4bcb"
