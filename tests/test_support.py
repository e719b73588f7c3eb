"""The comparison on which most tests rest can fail."""

import pytest
import torch

from tests.support.runs import assert_identical, flip_bit
from tests.support.scripts import X, fit, start, tracked


def train(folder, patience=3, base=0.0, logged=0, score=0.0, data=X, **settings):
    with start(folder, 2, **settings) as run:
        model, optimizer = tracked(run)
        frozen = torch.nn.Linear(200, 200).requires_grad_(False)
        frozen.bias.fill_(base)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)
        run.track(frozen=frozen, plateau=plateau)
        for step in run.steps(data):
            for _ in range(1 + logged):
                fit(step, model)
            optimizer.step()
            run.evaluate(X, lambda x: {"e": x[:, 0] * score}, best="e")
    return folder


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"patience": 4}, r"in \['state.plateau.constructed', 'state.plateau.state'\]"),
        ({"base": 1.0}, "frozen/"),
        ({"logged": 1}, "progress.levels"),
        ({"score": 1.0}, r"in \['scores'\]"),
        ({"overlap": False}, r"in \['config.overlap'\]"),
        ({"data": X[:31]}, "'data'.*model.safetensors"),
    ],
)
def test_runs_that_would_resume_differently_are_not_identical(change, name, tmp_path):
    reference = train(tmp_path / "reference")
    assert_identical(train(tmp_path / "same", save_every=1), reference)
    with pytest.raises(AssertionError, match=name):
        assert_identical(train(tmp_path / "other", **change), reference)


def test_a_frozen_file_is_compared_by_its_contents(tmp_path):
    run, reference = train(tmp_path / "run"), train(tmp_path / "reference")
    flip_bit(next(run.glob("frozen/*")))
    with pytest.raises(AssertionError, match="frozen/"):
        assert_identical(run, reference)
