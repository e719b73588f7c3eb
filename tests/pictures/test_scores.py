"""Scores of pictures, during training and through `anyrank evaluate`."""

import json
import shutil

import numpy as np
import pytest
import torch

from common.distributed.world import World
from common.pictures.data.dataset import open_pictures
from common.pictures.scores import extractors
from common.pictures.scores.scorer import PictureScorer
from common.pictures.trainer import PictureRunSettings
from tests.support.commands import anyrank
from tests.support.pictures import load, write_classes
from tests.support.runs import assert_identical, lines_of
from tests.support.threads import on_ranks
from trainers.biggan.trainer import BigGAN

SCORING = "--set=scores={extractor: pixels, size: 2, count: 30, reference_count: 50, batch: 8}"


@pytest.fixture
def smoke(train):
    return lambda *flags, **options: train(
        "--preset=smoke", "--steps=2", "--batch=2", SCORING, *flags, trainer=BigGAN, **options
    )


@pytest.fixture
def sets(tmp_path):
    return [write_classes(tmp_path / name, "ab", seed) for seed, name in enumerate("AB")]


def evaluate(*words):
    return json.loads(anyrank("evaluate", *words, "--json").stdout)


def test_a_checkpoint_scores_as_it_did_in_training_which_is_unchanged(smoke, run_dir, tmp_path):
    assert "With only 30 pictures" in smoke("--set=scores.every=1")
    smoke(run_dir=tmp_path / "unscored")
    # A step that is scored is saved before its metrics are written.
    assert_identical(run_dir, tmp_path / "unscored", but=["scores", "progress.logged"])
    recorded, afterwards = (
        lines_of(run_dir, "scores.jsonl")[0],
        evaluate(run_dir, "--checkpoint", 1),
    )
    assert (afterwards["scores"], afterwards["method"]) == (recorded["scores"], recorded["method"])
    assert lines_of(run_dir)[0].items() >= recorded["scores"].items()
    assert evaluate(run_dir)["scores"] != recorded["scores"]
    assert evaluate(run_dir, "--checkpoint", 1, "--seed", 1)["scores"] != recorded["scores"]
    method = afterwards["method"]
    assert (method["extractor"], method["resizing"]) == ("pixels", "area to 2")
    assert (method["samples"]["count"], method["samples"]["averaged"]) == (30, True)
    assert (method["reference"]["count"], method["comparable_with_published"]) == (50, False)


def test_another_method_scores_the_same_step_again(smoke, run_dir):
    smoke("--set=scores.every=2")
    smoke("--set=scores={every: 2, patience: 3}")
    assert len(lines_of(run_dir, "scores.jsonl")) == 1
    smoke("--set=scores.count=20")
    counts = [line["method"]["samples"]["count"] for line in lines_of(run_dir, "scores.jsonl")]
    assert (counts, len(lines_of(run_dir))) == ([30, 20], 2)


def test_scores_are_equal_for_any_number_of_ranks(tmp_path, monkeypatch):
    scores = {"extractor": "pixels", "size": 3, "count": 100, "reference_count": 70, "batch": 16}
    settings = PictureRunSettings(scores=scores)

    def score(world):
        data = open_pictures(settings.data, world)
        scorer = PictureScorer(settings.scores, settings.data, data.facts, lambda: data, world)
        return scorer.score_pictures(data)

    results = []
    for ranks in (1, 2, 3, 9):
        monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / str(ranks)))
        results += on_ranks(ranks, score)
    assert results == [results[0]] * 15


def test_a_reference_is_extracted_once_wherever_it_lies(sets, tmp_path, monkeypatch):
    fake, real = sets
    first = evaluate("--images", fake, "--data", real, "--extractor", "pixels")
    seen, thumbnails = [], extractors._thumbnails
    monkeypatch.setattr(
        extractors, "_thumbnails", lambda x, n: seen.append(len(x)) or thumbnails(x, n)
    )
    moved = shutil.make_archive(tmp_path / "moved", "zip", real)
    assert evaluate("--images", fake, "--data", moved, "--extractor", "pixels") == first
    assert seen == [6]
    assert first["scores"]["fd_pixels"] > 0.1
    same = evaluate("--images", real, "--data", real, "--extractor", "pixels")["scores"]
    assert (same["fd_pixels"], same["recall_pixels"]) == (pytest.approx(0, abs=1e-4), 1)


def write_moments(path, pixels):
    features = (pixels / 127.5 - 1).reshape(len(pixels), 3, 2, 16, 2, 16).mean((3, 5))
    features = features.reshape(len(pixels), -1)
    np.savez(path, mu=features.mean(0).astype(np.float32), sigma=np.cov(features.T))


def test_a_file_of_moments_stands_in_for_its_pictures(sets, tmp_path):
    write_moments(moments := tmp_path / "I32__inception_moments.npz", load(sets[1]).pixels)
    flags = ["--images", sets[0], "--extractor", "pixels", "--set", "scores.size=2", "--data"]
    from_file, direct = evaluate(*flags, moments), evaluate(*flags, sets[1])
    assert from_file["scores"] == {
        "fd_pixels": pytest.approx(direct["scores"]["fd_pixels"], rel=1e-3)
    }
    assert "torchvision-inception" in from_file["warnings"][0]
    for setting, message in {
        "size=3": "moments of 12 features",
        "measures=kd": "needs real",
    }.items():
        assert (
            message
            in anyrank("evaluate", *flags, moments, f"--set=scores.{setting}", status=2).output
        )


def test_many_medium_and_few_shot_classes_are_scored_apart(smoke, run_dir, tmp_path):
    labels = np.repeat([0, 1, 2, 3], [100, 99, 21, 20])
    pixels = np.random.default_rng(0).integers(64, size=(240, 3, 32, 32), dtype=np.uint8)
    pixels[labels == 3] += 96  # Mid-grey, as an untrained generator's pictures are.
    np.savez(tmp_path / "tail.npz", images=pixels, labels=labels)
    smoke("--data", tmp_path / "tail.npz")
    flags = [run_dir, "--set=scores={by_shots: true, count: 240, reference_count: null}"]
    scores = evaluate(*flags)["scores"]
    groups = {
        "": labels >= 0,
        "_many": labels == 0,
        "_low": np.isin(labels, [1, 2]),
        "_few": labels == 3,
    }
    for name, members in groups.items():
        write_moments(tmp_path / f"I32__val{name}_inception_moments.npz", pixels[members])
    from_files = evaluate(*flags, "--data", tmp_path / "I32__val_inception_moments.npz")["scores"]
    for group in ("many", "medium", "few"):
        name = f"fd_pixels_{group}_shot"
        assert scores[name] == pytest.approx(from_files[name], rel=0.2)
    assert scores["fd_pixels_few_shot"] < scores["fd_pixels_many_shot"] / 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("{extractor: dinov2, size: 56, weights: /no/such/folder}", "no whole model"),
        ("{measures: [fd, is]}", "needs an Inception"),
        ("{reference: absent}", "No such file"),
        ("{size: 500}", "pixels takes 1 to 32"),
        ("{every: 0, patience: 2}", "need scores.every"),
    ],
)
def test_what_scoring_lacks_is_refused_at_the_start(smoke, run_dir, setting, message):
    assert message in smoke("--set=scores.every=1000", f"--set=scores={setting}", status=2)
    assert not run_dir.exists()


def test_evaluate_refuses_data_that_has_changed(smoke, run_dir, sets):
    smoke("--data", sets[0])
    next(sets[0].rglob("*.png")).unlink()
    assert "not what the model was trained on" in anyrank("evaluate", run_dir, status=2).output
    assert evaluate(run_dir, "--data", sets[1])["method"]["reference"]["count"] == 6
    assert "cannot change" in anyrank("evaluate", run_dir, "--resolution", 64, status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2", "resnet50"])
def test_transformers_extractors_match_the_librarys_own_model(name, sets, tmp_path):
    import transformers

    config = {
        "dinov2": transformers.Dinov2Config(
            hidden_size=12, num_hidden_layers=1, num_attention_heads=2
        ),
        "resnet50": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[12], depths=[1]),
    }[name]
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    choice = extractors.ExtractorChoice(name, str(tmp_path / "model"), 32, "scores")
    pixels = torch.tensor(load(sets[0]).pixels)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = model((pixels / 255 - mean) / deviation).pooler_output.flatten(1).detach()
    assert np.allclose(extractors.load_extractor(choice, World())(pixels), expected, atol=1e-5)
    flags = ["--images", sets[0], "--data", sets[1], "--weights", tmp_path / "model", "--extractor"]
    assert f"fd_{name}" in evaluate(*flags, name, "--set=scores.size=32")["scores"]
    other = {"dinov2": "resnet50", "resnet50": "dinov2"}[name]
    assert "does not hold the weights" in anyrank("evaluate", *flags, other, status=2).output


def test_scores_are_computed_without_tf32(smoke, monkeypatch):
    convolutions, thumbnails, seen = torch.backends.cudnn.conv, extractors._thumbnails, set()

    def watched(*arguments):
        seen.add(convolutions.fp32_precision)
        return thumbnails(*arguments)

    monkeypatch.setattr(extractors, "_thumbnails", watched)
    smoke("--set=scores.every=2")
    assert seen == {"ieee"}
    assert torch.backends.cudnn.allow_tf32
