"""Against torch-fidelity, on a local file of random weights. Nothing is downloaded."""

import json
import os
import urllib.error

import numpy as np
import pytest
import torch
import torch_fidelity
import torchvision
from torch_fidelity import (
    feature_extractor_inceptionv3 as inception,
    metric_fid,
    metric_isc,
    metric_kid,
    metric_prc,
)

from common import distances
from common.distances import Moments
from tests.support.commands import anyrank
from tests.support.pictures import load, write_classes
from tests.support.runs import lines_of
from trainers.biggan.trainer import BigGAN


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def fail(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail)


def randomized(network):
    """With weights that keep the signal's size through all layers."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
    return network.state_dict()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = inception.FeatureExtractorInceptionV3("random", ["2048"])
    path = tmp_path_factory.mktemp("weights") / "random.pth"
    torch.save(randomized(network), path)
    return path


@pytest.fixture(scope="module")
def features():
    source = torch.Generator().manual_seed(0)
    mixing = torch.randn(2, 12, 12, generator=source) * 0.2 + torch.eye(12)
    return [
        torch.randn(n, 12, generator=source) @ m + 1
        for n, m in zip((1300, 1100), mixing, strict=True)
    ]


def test_frechet_distance_agrees(features):
    theirs = metric_fid.fid_statistics_to_metric(
        *map(metric_fid.fid_features_to_statistics, features), False
    )
    ours = distances.frechet_distance(*(Moments.of(rows.split(500)) for rows in features))
    assert ours == pytest.approx(theirs["frechet_inception_distance"], rel=1e-6)


def test_kernel_distance_agrees(features):
    theirs = metric_kid.kid_features_to_metric(*features, verbose=False)
    assert distances.kernel_distance(*features) == pytest.approx(list(theirs.values()), rel=1e-4)


def test_inception_score_agrees(features):
    theirs = metric_isc.isc_features_to_metric(features[0][:1234])
    assert distances.inception_score(features[0][:1234]) == pytest.approx(
        list(theirs.values()), rel=1e-9
    )


def test_precision_and_recall_agree(features):
    theirs = metric_prc.prc_features_to_metric(*features, verbose=False)
    assert abs(theirs["precision"] - theirs["recall"]) > 0.01
    assert distances.precision_and_recall(*features) == pytest.approx(
        (theirs["precision"], theirs["recall"])
    )


def test_the_whole_path_agrees_from_files_to_scores(weights, tmp_path):
    bundled = load(None, channels=3).pixels
    sets = {"fake": bundled[:20], "real": 255 - bundled[20:40] // 2}
    for name, pixels in sets.items():
        np.save(tmp_path / f"{name}.npy", pixels)
    command = ["evaluate", "--images", tmp_path / "fake.npy", "--data", tmp_path / "real.npy"]
    result = json.loads(anyrank(*command, "--weights", weights, "--json").stdout)
    theirs = torch_fidelity.calculate_metrics(
        input1=Rows(sets["fake"]),
        input2=Rows(sets["real"]),
        feature_extractor="inception-v3-compat",
        feature_extractor_weights_path=str(weights),
        **dict.fromkeys(["fid", "kid", "isc"], True),
        **dict.fromkeys(["cuda", "verbose", "cache"], False),
        kid_subset_size=20,
        save_cpu_ram=True,
    )
    names = {
        "fid": "frechet_inception_distance",
        "kid": "kernel_inception_distance_mean",
        "is": "inception_score_mean",
    }
    assert theirs[names["fid"]] > 1
    for ours, name in names.items():
        assert result["scores"][ours] == pytest.approx(theirs[name], rel=1e-3), ours
    assert "the weights are not the official ones" in result["method"]["caveats"]


class Rows(torch.utils.data.Dataset):
    def __init__(self, pixels):
        self.pixels = torch.tensor(pixels)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index]


def test_fid_during_training(train, run_dir, weights):
    scores = f"{{every: 1, count: 3, reference_count: 3, best_by: is, weights: {weights}}}"
    train("--preset=smoke", "--steps=1", f"--set=scores={scores}", trainer=BigGAN)
    (line,) = lines_of(run_dir)
    assert np.isfinite([line[name] for name in ("fid", "kid", "is", "precision", "recall")]).all()
    assert lines_of(run_dir, "scores.jsonl")[0]["ranking"] == {
        "score": "is",
        "higher_is_better": True,
    }


def test_offline_without_weights_is_refused_at_the_start(train, run_dir):
    output = train("--preset=smoke", "--set=scores.every=1000", trainer=BigGAN, status=2)
    assert "on a machine that is online, and set scores.weights" in output
    assert not run_dir.exists()


def test_a_file_of_weights_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    data = write_classes(tmp_path / "data", "a")
    command = ["evaluate", "--images", data, "--data", data, "--weights", tmp_path / "w.pth"]
    torch.save({"fc.weight": Trap()}, tmp_path / "w.pth")
    assert "more than plain tensors" in anyrank(*command, status=2).output
    assert not (tmp_path / "sprung").exists()
    torch.save({"fc.weight": torch.zeros(1)}, tmp_path / "w.pth")
    assert "does not hold the weights of inception" in anyrank(*command, status=2).output


def test_the_originals_moments_go_with_torchvisions_inception(tmp_path):
    network = torchvision.models.inception_v3(init_weights=False).eval()
    torch.save(randomized(network), tmp_path / "w.pth")
    data, network.fc = write_classes(tmp_path / "data", "a"), torch.nn.Identity()
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = normalize(torch.tensor(load(data).pixels) / 255)
    with torch.no_grad():
        rows = network(
            torch.nn.functional.interpolate(images, 299, mode="bilinear", align_corners=True)
        )
    moments = tmp_path / "I32__inception_moments.npz"
    np.savez(moments, mu=rows.mean(0).numpy() + 0.5, sigma=np.cov(rows.numpy().T))
    flags = ["--extractor", "torchvision-inception", "--weights", tmp_path / "w.pth", "--json"]
    result = json.loads(anyrank("evaluate", "--images", data, "--data", moments, *flags).stdout)
    assert result["scores"]["fd_torchvision_inception"] == pytest.approx(2048 / 4, rel=1e-3)
    assert len(result["warnings"]) == 1
