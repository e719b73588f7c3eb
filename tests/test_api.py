"""The public API."""

import pytest

import anyrank
from tests.support.processes import REPOSITORY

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
