"""Measured class frequencies against each formula, on a long-tailed part of the bundled set."""

import numpy as np
import pytest
import torch

from common.data.loader import Loader
from common.distributed.world import World
from common.pictures.data.balance import Drawing
from common.settings.layers import validate
from tests.support.pictures import load
from trainers.biggan.trainer import BigGAN
from trainers.icgan.trainer import ICGAN

COUNTS = np.array([400, 220, 120, 66, 36, 20, 11, 6, 3, 2])
DRAWS = 20000
FORMULAS = {
    ("data", 2): COUNTS,
    ("balanced", 2): np.ones(10),
    ("tempered", 2): COUNTS**0.5,
    ("tempered", 5): COUNTS**0.2,
}


@pytest.fixture(scope="module")
def tail(tmp_path_factory):
    whole, path = load(None), tmp_path_factory.mktemp("tail") / "tail.npz"
    rows = np.concatenate([np.flatnonzero(whole.labels == c)[:n] for c, n in enumerate(COUNTS)])
    np.savez(path, images=whole.pixels[np.sort(rows)], labels=whole.labels[np.sort(rows)])
    return str(path)


def assert_frequencies(labels, weights):
    expected = weights / weights.sum()
    error = np.bincount(labels, minlength=len(weights)) / len(labels) - expected
    assert (np.abs(error) <= 4 * np.sqrt(expected * (1 - expected) / len(labels))).all()


@pytest.mark.parametrize(("rule", "temperature"), FORMULAS)
@pytest.mark.parametrize("kind", ["biggan", "instance", "neighbour"])
def test_real_and_generated_classes_follow_the_formula(tail, kind, rule, temperature):
    trainer, layer = (BigGAN, {}) if kind == "biggan" else (ICGAN, {"instances.strategy": kind})
    layer |= {"classes.real": rule, "classes.fake": rule, "classes.temperature": temperature}
    layer |= {"data.path": tail, "batch": DRAWS // 4, "micro_batch": 500}
    settings = validate(trainer.schema, trainer.presets().layer("smoke") | layer)
    data = trainer.open_data(settings, World())
    weights = FORMULAS[rule, temperature]
    if kind == "instance":
        # The formula holds for the instance; the class that is shown is its neighbour's.
        shares = (weights / COUNTS)[data.labels].repeat(settings.instances.neighbours)
        weights = np.bincount(data.labels[data.neighbours].ravel(), shares, minlength=10)
    loader = Loader(data, World(), settings, 4, 0)
    real = [micro.labels for batch in loader.next_step() for micro in batch.values()]
    loader.close()
    assert_frequencies(torch.cat(real).numpy(), weights)
    torch.manual_seed(0)
    assert_frequencies(trainer(settings, data, torch.device("cpu")).draw(DRAWS)[1].numpy(), weights)


def test_every_member_is_drawn_and_an_empty_class_never():
    labels = np.array([3, 0, 3, 3, 0, 1])
    drawn = Drawing(labels, "balanced", 1).draw(DRAWS, np.random.default_rng(0))
    assert_frequencies(drawn, np.array([2, 3, 2, 2, 3, 6]))
