"""The public API, and the import paths of earlier releases."""

import importlib
import pkgutil
import subprocess

import pytest

import anyrank
from common import moved
from tests.support.processes import PYTHON, REPOSITORY

RELEASED = (
    "FIXED Dataset Evaluation Goal MicroBatch Refusal RunSettings SampleRequest Section Span Step "
    "StoredModel TorchData TrackedRun Tracker Trainer World bootstrap frozen_copy load_generator "
    "long_work main once_per_phase report save_images update_average"
)


@pytest.mark.parametrize("module", [anyrank, anyrank.pictures])
def test_every_public_name_is_there_and_documented(module):
    page = (REPOSITORY / "docs" / "api.md").read_text()
    assert module.__all__ == dir(module) != []
    for name in module.__all__:
        assert getattr(module, name)
        assert f"`{name}`" in page or f"`{name}(" in page or f"`{name}[" in page
    with pytest.raises(AttributeError):
        module.bootstrapp  # noqa: B018


def test_no_released_name_is_withdrawn():
    assert set(RELEASED.split()) <= set(anyrank.__all__)


@pytest.mark.parametrize("old", moved.MODULES)
def test_an_old_path_gives_the_very_module_that_holds_its_code(old):
    new = importlib.import_module(moved.MODULES[old])
    assert hasattr(new, "__path__") or importlib.import_module(old) is new
    assert new.__name__ == new.__spec__.name == moved.MODULES[old]
    for inner in pkgutil.iter_modules(getattr(new, "__path__", [])):
        expected = importlib.import_module(f"{new.__name__}.{inner.name}")
        assert importlib.import_module(f"{old}.{inner.name}") is expected


def test_old_paths_work_in_every_form_of_import():
    code = """
import common.data.takes.clips, anyrank
from common.training import effects
from common.metrics import statistics
from common.sampling.output import save_array
from common.training.judge import Judge
from common.training.picture_trainer import PictureTrainer
from common.training.tenancy import Tenancy

assert common.data.takes.clips.Clips.__module__ == "trainers.audio2motion.data.clips"
assert (effects.report, PictureTrainer) == (anyrank.report, anyrank.pictures.PictureTrainer)
assert (Tenancy.__name__, statistics.__name__) == ("RunWriter", "common.distances")
"""
    subprocess.run([PYTHON, "-c", code], cwd=REPOSITORY, check=True)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("common.metrics.nothing")
