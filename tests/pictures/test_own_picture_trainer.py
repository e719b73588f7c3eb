"""A PictureTrainer from outside. Its live network is called `generator`."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import anyrank as api
from tests.support.commands import anyrank
from tests.support.own_gan import GAN, make_generator
from tests.support.pictures import pictures_in
from tests.support.processes import REPOSITORY
from tests.support.runs import lines_of, saved_steps, tensors_of

SMALL = ["--steps=2", "--batch=16", "--set=width=8"]
SCORED = "--set=scores={every: 2, extractor: pixels, size: 2, count: 20, reference_count: 20}"
OWN = ["--trainer", "mine"]


@pytest.fixture
def trained(own_folder, train, run_dir):
    shutil.copy(REPOSITORY / "tests/support/own_gan.py", "mine.py")
    train(*SMALL, SCORED, trainer=GAN)
    return run_dir


def variant(folder, *lines):
    head = ["from pathlib import Path", "from typing import Annotated", "import anyrank, mine"]
    (folder / "variant.py").write_text("\n".join([*head, *lines]))
    return ["--trainer", "variant"]


def samples(folder, *words):
    anyrank("sample", *words, "--count", 3, "--out", folder)
    return np.stack(list(pictures_in(folder).values())).astype(float)


def test_the_average_is_what_is_scored_exported_and_sampled(trained, tmp_path):
    stored = tensors_of(trained)
    assert not torch.equal(stored["average.0.weight"], stored["generator.0.weight"])
    anyrank("export", trained, "--out", "model", *OWN)
    (in_training,) = lines_of(trained, "scores.jsonl")
    for model in (trained, "model"):
        generator = api.load_generator(model, trainer=GAN)
        assert torch.equal(generator[0].weight, stored["average.0.weight"])
        scores = json.loads(anyrank("evaluate", model, "--json", *OWN).stdout)["scores"]
        assert scores == in_training["scores"]
    assert (samples(tmp_path / "a", trained, *OWN) == samples(tmp_path / "b", "model", *OWN)).all()


def test_its_flag_is_listed_parsed_and_checked(trained, tmp_path):
    assert "Multiplies every pixel." in anyrank("sample", *OWN, "--help").output
    plain = samples(tmp_path / "a", trained, *OWN)
    inverted = samples(tmp_path / "b", "--contrast=-1", trained, "--trainer=mine")
    assert plain.std() > 5
    assert np.abs(plain + inverted - 255).max() <= 1
    for words, message in (
        (["--contrast", "much"], "--contrast is much: input should be a valid number"),
        (["--contrst", "2"], "--contrast"),
        (["--depth"], "--depth means nothing to this model"),
    ):
        assert message in anyrank("sample", trained, *OWN, *words, status=2).output
    assert not (tmp_path / "samples").exists()


def test_flags_may_be_switches_lists_and_files_and_may_reuse_a_bundled_name(trained, own_folder):
    own = variant(
        own_folder,
        "class Flags(anyrank.Section):",
        "    depth: int",
        "    smooth: bool = True",
        "    skip_rows: tuple[int, ...] = ()",
        "    notes: Annotated[Path | None, anyrank.OutputFile('.json')] = None",
        "class Variant(mine.GAN):",
        "    sample_flags = Flags",
        "    @classmethod",
        "    def sample(cls, settings, model, request):",
        "        request.allow_only()",
        "        print(repr(request.own(Flags)))",
    )
    given = ["--depth", 7, "--no-smooth", "--skip-rows", "1,2"]
    output = anyrank("sample", trained, *own, *given).output
    assert "Flags(depth=7, smooth=False, skip_rows=(1, 2), notes=None)" in output
    unknown = anyrank("sample", trained, *own, *given, "--audio", "a.wav", status=2).output
    assert "--audio means nothing to this model" in unknown
    assert "--depth is needed" in anyrank("sample", trained, *own, status=2).output
    wrong = [*given, "--notes", "a.txt"]
    assert "End it in .json" in anyrank("sample", trained, *own, *wrong, status=2).output


def test_a_flag_cannot_take_a_general_ones_name(trained, own_folder):
    own = variant(
        own_folder,
        "class Flags(anyrank.Section):\n    count: int = 1",
        "class Variant(mine.GAN):\n    sample_flags = Flags",
    )
    assert "declares --count" in anyrank("sample", trained, *own, status=2).output


def test_a_mistyped_average_is_refused_before_training(train, run_dir):
    class Mistyped(GAN):
        averaged_generator = "avrage"

    assert "no part 'avrage'" in train(*SMALL, trainer=Mistyped, status=2)
    assert not saved_steps(run_dir)


def test_a_mistyped_part_is_an_error_wherever_it_is_read(trained, own_folder):
    own = variant(own_folder, "class Variant(mine.GAN):\n    averaged_generator = 'avrage'")
    for words in (["export", "--out", "model"], ["sample"], ["evaluate"]):
        assert "no part 'avrage'" in anyrank(*words, trained, *own, status=2).output
    anyrank("export", trained, "--out", "model", *OWN)
    run, export = api.find_model(trained), api.find_model(own_folder / "model")
    with pytest.raises(api.MissingPart, match=r"(?s)no part 'avrage'.*It has: average, critic"):
        run.load("avrage", make_generator(run.settings(GAN.schema), run.facts))
    for model in (run, export):
        with pytest.raises(api.MissingPart):
            model.reader("average")("critc")
    with pytest.raises(api.Refusal, match="does not fit"):
        export.load("critc", nn.Linear(2, 2))
