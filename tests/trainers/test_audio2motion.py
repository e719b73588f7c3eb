"""Training, sampling and scoring the three audio-to-motion models."""

import itertools
import json
import math
import os
import shutil

import av
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from anyrank import find_model
from common.data.loader import Loader
from common.distributed.environment import Placement
from common.distributed.world import World
from common.settings import layers
from tests.support.commands import anyrank
from tests.support.runs import lines_of, tensors_of
from tests.support.takes import SKELETON, as_bvh, write_takes
from trainers.audio2motion.data.audio import SoundFile
from trainers.audio2motion.data.skeletons import bones_of, format_bvh, parse_bvh
from trainers.audio2motion.data.tables import parse_motion
from trainers.audio2motion.denoiser import Denoiser, Shapes
from trainers.audio2motion.guide.sampling import from_nucleus
from trainers.audio2motion.guide.trainer import PoseGuide
from trainers.audio2motion.keyframes import Guide
from trainers.audio2motion.metrics import motion_scores
from trainers.audio2motion.normalizer import Normalizer
from trainers.audio2motion.optimizing import OptimizerSettings
from trainers.audio2motion.sampling import MotionSampler, window_starts
from trainers.audio2motion.settings import DiffusionSettings
from trainers.audio2motion.trainer import MotionDiffusion
from trainers.audio2motion.vq.quantizer import Codebook
from trainers.audio2motion.vq.settings import QuantizerSettings
from trainers.audio2motion.vq.trainer import PoseCodebook


@pytest.fixture
def takes(tmp_path):
    return write_takes(tmp_path / "takes", count=6)


@pytest.fixture
def smoke(train):
    def smoke(steps, *flags, trainer=MotionDiffusion, **options):
        return train("--preset=smoke", "--steps", steps, *flags, trainer=trainer, **options)

    return smoke


def motions_in(folder):
    return [np.load(file) for file in sorted(folder.glob("*.npy"))]


def test_two_ranks_see_different_samples():
    settings = layers.validate(DiffusionSettings, MotionDiffusion.presets().layer("smoke"))
    data = MotionDiffusion.open_data(settings, World())

    def seen(rank, ranks):
        world = World(Placement(rank=rank, world_size=ranks, local_rank=rank))
        (batch,) = Loader(data, world, settings, 1, 0).next_step()
        return [clip.numpy().tobytes() for micro in batch.values() for clip in micro.features]

    first, second = seen(0, 2), seen(1, 2)
    assert len({*first, *second}) == 8
    assert first + second == seen(0, 1)


def test_one_forward_pass_per_micro_batch(smoke, monkeypatch):
    sizes, forward = [], Denoiser.forward

    def counted(self, x, *rest):
        sizes.extend([len(x)] * self.training)
        return forward(self, x, *rest)

    monkeypatch.setattr(Denoiser, "forward", counted)
    smoke(1)
    assert sizes == [2] * 4


@pytest.mark.parametrize("trainer", [MotionDiffusion, PoseCodebook, PoseGuide])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_missing_frames_and_still_channels_are_harmless(smoke, takes, run_dir, trainer, precision):
    for file in takes.glob("*.npy"):
        motion = np.load(file)
        motion[:, 1], motion[5:30] = 0.7, np.nan
        np.save(file, motion)
    smoke(4, "--data", takes, f"--set=precision={precision}", trainer=trainer)
    lines = lines_of(run_dir)
    assert all(math.isfinite(value) for line in lines for value in line.values())
    assert (lines[-1]["skipped_updates"], "validation_loss" in lines[-1]) == (0, True)
    assert all(
        map(
            math.isfinite,
            json.loads(anyrank("evaluate", run_dir, "--json").stdout)["scores"].values(),
        )
    )
    if trainer is not PoseCodebook:
        out = run_dir.parent / "out"
        anyrank("sample", run_dir, "--audio", takes / "take0.wav", "--out", out)
        assert (motions_in(out)[0][:, 1] == np.float32(0.7)).all()


def test_the_schedule_warms_up_drops_and_anneals():
    settings = OptimizerSettings(lr=1, warmup=3, milestones=[5], gamma=0.5)
    assert [settings.rate_at(n) for n in range(7)] == [0.25, 0.5, 0.75, 1, 1, 0.5, 0.5]
    assert OptimizerSettings(lr=1, anneal=4).rate_at(3) == 0.25


def test_dead_codes_really_revive():
    def used(revive_below):
        torch.manual_seed(0)
        book = Codebook(QuantizerSettings(width=2, codes=16, decay=0.8, revive_below=revive_below))
        book.initialize(torch.randn(64, 2))
        for _ in range(40):
            book.update(20 + torch.randn(64, 2))
        return len(book.nearest(20 + torch.randn(1000, 2)).unique())

    assert used(0) <= 3
    assert used(0.1) == 16


def test_k_means_finds_the_clusters_and_the_first_update_keeps_them():
    torch.manual_seed(0)
    book, centres = Codebook(QuantizerSettings(width=1, codes=2)), torch.tensor([-5.0, 5.0])
    vectors = centres.repeat(50)[:, None] + 0.01 * torch.randn(100, 1)
    book.initialize(vectors)
    book.update(vectors)
    assert torch.allclose(book.embed.flatten().sort().values, centres, atol=0.01)


def test_nucleus_sampling_keeps_the_shortest_prefix():
    logits, source = torch.tensor([0.05, 0.5, 0.15, 0.3]).log(), torch.Generator().manual_seed(0)
    assert {from_nucleus(logits, 0.94, source) for _ in range(200)} == {1, 2, 3}
    assert {from_nucleus(logits, 0.4, source) for _ in range(20)} == {1}


def test_windows_that_disagree_are_joined_without_a_jump():
    class Disagreeing:
        """Predicts a level that follows from the window's first token."""

        shapes = Shapes(1, 1, 40, 40, 10)

        def conditions(self, features, *_):
            return features[:, :1] / 20 % 2

        def __call__(self, x, t, level):
            return level.expand_as(x)

    settings = DiffusionSettings(sampling={"respacing": "3", "guidance": 1})
    parts = {"generator": Disagreeing(), "statistics": None}
    sampler, starts = (
        MotionSampler(parts, settings, {"fps": 100}),
        window_starts(200, Disagreeing.shapes, 1),
    )
    motion = sampler.denoise(torch.randn(200, 1), starts, torch.arange(200.0)[:, None], None)
    assert motion.max() - motion.min() > 0.95
    assert motion.diff(dim=0).abs().max() < 0.1


@pytest.mark.parametrize("seconds", [0.1, 0.96, 7.31])
def test_samples_for_audio_of_any_length(smoke, takes, run_dir, tmp_path, seconds):
    smoke(1, "--data", takes)
    shutil.rmtree(takes)
    soundfile.write(tmp_path / "my speech.flac", np.zeros((round(seconds * 22050), 2)), 22050)
    for out in ("out", "again"):
        anyrank(
            "sample",
            run_dir,
            "--audio",
            tmp_path / "my speech.flac",
            "--out",
            tmp_path / out,
            "--count=2",
        )
    first, second = motions_in(tmp_path / "out")
    assert first.shape == (int(seconds * 25), 3)
    assert not np.array_equal(first, second)
    assert np.array_equal(motions_in(tmp_path / "again"), [first, second])
    table = parse_motion((tmp_path / "out/my speech-seed0-000.csv").read_bytes())
    assert np.array_equal(table.values.astype(np.float32), first)
    assert len(Image.open(tmp_path / "out/my speech-seed0-000.png").getcolors(1000)) > 2


def test_a_model_of_bvh_takes_writes_bvh(smoke, run_dir, tmp_path):
    takes = as_bvh(write_takes(tmp_path / "takes", count=6, channels=9))
    smoke(1, "--data", takes)
    anyrank("sample", run_dir, "--audio", takes / "take0.wav", "--out", tmp_path / "o", "--count=1")
    motion = parse_bvh((tmp_path / "o/take0-seed0-000.bvh").read_bytes())
    assert (motion.skeleton, motion.fps) == (SKELETON, 25)
    assert np.array_equal([motion.values.astype(np.float32)], motions_in(tmp_path / "o"))


def facing_backwards(folder, heading=180):
    """BVH takes whose hips sway by 5 degrees around that heading."""
    for file in write_takes(folder, count=6, channels=9).glob("*.npy"):
        motion = np.load(file)
        motion[:, 5] = (heading + 10 * motion[:, 5] - 5 + 180) % 360 - 180
        np.save(file, motion)
    return as_bvh(folder)


def test_wrapped_angles_go_into_a_model_and_come_back(smoke, run_dir, tmp_path):
    takes = facing_backwards(tmp_path / "takes")
    smoke(1, "--data", takes)
    given = parse_bvh((takes / "take0.bvh").read_bytes()).values
    (tmp_path / "fast.bvh").write_text(format_bvh(given.repeat(2, 0), SKELETON, 50))
    for out, keyframes in (("a", takes / "take0.bvh"), ("b", tmp_path / "fast.bvh")):
        flags = "--audio", takes / "take0.wav", "--keyframes", keyframes
        anyrank("sample", run_dir, *flags, "--out", tmp_path / out)
    (motion,) = motions_in(tmp_path / "a")
    assert motions_in(tmp_path / "b")[0] == pytest.approx(motion, abs=1e-3)
    assert np.abs(motion[:, 5] % 360 - 180).max() < 30
    written = parse_bvh((tmp_path / "a/take0-seed0-000.bvh").read_bytes()).values
    assert np.abs(written).max() <= 180
    assert bones_of(SKELETON, written) == pytest.approx(bones_of(SKELETON, motion), abs=1e-4)
    # Neither of these folders wraps, and one lies a turn away from the model's range.
    for heading in (174, -174):
        other = facing_backwards(tmp_path / str(heading), heading)
        report = anyrank("evaluate", run_dir, "--data", other, "--json").stdout
        assert json.loads(report)["scores"]["validation_loss"] < 20


def test_a_guide_and_a_body_agree_on_angles_however_each_has_read_them(smoke, tmp_path):
    takes = facing_backwards(tmp_path / "takes")
    for version in (1, 2):
        flags = "--data", takes, f"--set=data.reader_version={version}", "--run-dir"
        smoke(1, *flags, tmp_path / f"body{version}")
        smoke(1, *flags, tmp_path / f"vq{version}", trainer=PoseCodebook)
        flags = "--data", takes, f"--set=codebook.run={tmp_path}/vq{version}", "--run-dir"
        smoke(1, *flags, tmp_path / f"guide{version}", trainer=PoseGuide)
    first, second = (find_model(tmp_path / f"guide{version}") for version in (1, 2))
    assert ("angles" in first.facts, "angles" in second.facts) == (False, True)

    def headings(guide, version):
        body = find_model(tmp_path / f"body{version}")
        paired = Guide(guide, body.settings(DiffusionSettings), body, torch.device("cpu"))
        propose = paired.keyframes(SoundFile(takes / "take0.wav"), range(50))
        return propose(torch.Generator())[:, 5].numpy()

    assert np.abs(headings(second, 1)).max() <= 180
    for guide in (first, second):
        assert headings(guide, 1) % 360 == pytest.approx(headings(guide, 2) % 360, abs=1e-3)


def test_settings_stored_without_a_reader_version_keep_the_first():
    stored = DiffusionSettings().model_dump(mode="json")
    assert layers.parse(DiffusionSettings, stored, "a run").data.reader_version == 2
    del stored["data"]["reader_version"]
    assert layers.parse(DiffusionSettings, stored, "a run").data.reader_version == 1


def test_keyframes_may_lead_a_joint_round_many_times():
    class Following:
        """Joins the keyframes, but only within the range that a clip has in training."""

        shapes = Shapes(1, 1, 10, 10, 1)

        def conditions(self, _, keyframes, *rest):
            return keyframes.clamp(-2.5, 2.5)

        def __call__(self, x, t, keyframes):
            return keyframes

    statistics = {"mean": [10], "scale": [100], "low": [-250], "high": [250]}
    normalizer = Normalizer(statistics | {"feature_mean": [0], "feature_scale": [1]})
    settings = DiffusionSettings(sampling={"respacing": "3", "guidance": 1, "clamp": True})
    facts = {"fps": 100, "angles": [[[0], 0, [0], [0], [-180]]]}
    sampler = MotionSampler({"generator": Following(), "statistics": normalizer}, settings, facts)
    spin = 9 * torch.arange(200.0)[:, None]
    motion = sampler.sample(torch.zeros(200, 1), 200, spin, torch.Generator())
    assert motion.numpy() == pytest.approx(spin.numpy(), abs=0.01)


@pytest.mark.parametrize("has_skeleton", [True, False])
def test_a_sample_can_be_watched_with_its_sound(has_skeleton, smoke, run_dir, tmp_path):
    takes = write_takes(tmp_path / "takes", count=6, channels=9)
    smoke(1, "--data", as_bvh(takes) if has_skeleton else takes)
    anyrank("sample", run_dir, "--audio", takes / "take0.wav", "--out", tmp_path / "o", "--video")
    with av.open(tmp_path / "o/take0-seed0-000.mp4") as film:
        (sound,), (pictures,) = film.streams.audio, film.streams.video
        assert float(sound.duration * sound.time_base) == pytest.approx(2, abs=0.1)
        assert (pictures.frames, pictures.average_rate) == (50, 25)
        first, second = (f.to_ndarray() for f in itertools.islice(film.decode(video=0), 2))
    assert np.abs(first.astype(int) - second).max() > 50


def test_a_skeletons_joints_turn_in_the_order_of_their_channels():
    # The hips turn about z and then about their own x. The arm then turns about its own x again.
    bones = bones_of(SKELETON, np.array([[0, 5, 0, 90, 90, 0, 0, 90, 0]]))
    assert np.allclose(bones[0, 1:], [[[0, 5, 0], [0, 6, 0]], [[0, 6, 0], [1, 6, 0]]])


def test_an_original_codebook_serves_a_guide_unchanged(smoke, takes, run_dir, tmp_path):
    smoke(2, "--data", takes, "--set=vq.codes=12", trainer=PoseCodebook, run_dir=tmp_path / "vq")
    weights = find_model(tmp_path / "vq").read("vq")
    torch.save({"net": weights}, path := tmp_path / "net_last.pth")
    smoke(2, "--data", takes, f"--set=codebook.run={path}", trainer=PoseGuide)
    assert all(t.equal(weights[key]) for key, t in find_model(run_dir).read("vq").items())
    anyrank("sample", run_dir, "--audio", takes / "take0.wav", "--out", tmp_path / "o", "--video")
    with av.open(tmp_path / "o/take0-seed0-000.mp4") as film:
        assert film.streams.video[0].frames == len(motions_in(tmp_path / "o")[0])


def test_guide_codebook_and_body_model_chain(smoke, takes, run_dir, tmp_path):
    vq, guide = tmp_path / "vq", tmp_path / "guide"
    smoke(2, "--data", takes, "--set=vq.codes=12", trainer=PoseCodebook, run_dir=vq)
    flags = ["--data", takes, f"--set=codebook.run={vq}"]
    smoke(1, *flags, trainer=PoseGuide, run_dir=guide)
    codebook = {key: t for key, t in tensors_of(vq).items() if key.startswith("vq.")}
    other = {"trainer": PoseGuide, "run_dir": tmp_path / "other"}
    assert "vq.codes is 8, but 12" in smoke(1, *flags, "--set=vq.codes=8", status=2, **other)
    smoke(2, "--data", takes, **other)
    assert (
        "only trained its codebook"
        in anyrank("sample", other["run_dir"], "--audio", takes / "take0.wav", status=2).output
    )
    assert "no motion by itself" in anyrank("sample", vq, status=2).output
    shutil.rmtree(vq)
    smoke(2, *flags, trainer=PoseGuide, run_dir=guide)
    assert all(torch.equal(tensors_of(guide)[key], t) for key, t in codebook.items())
    assert "guide/loss" in lines_of(guide)[0]
    smoke(2, "--data", takes)
    anyrank("export", guide, "--out", tmp_path / "exported")

    def sample(name, run, *flags, status=0):
        out = tmp_path / "samples" / name
        result = anyrank(
            "sample", run, "--audio", takes / "take0.wav", "--out", out, *flags, status=status
        )
        return result.output if status else motions_in(out)[0]

    assert sample("poses", guide).shape == (9, 3)
    guided = sample("guided", run_dir, "--guide", guide)
    assert np.array_equal(guided, sample("exported", run_dir, "--guide", tmp_path / "exported"))
    np.save(tmp_path / "keyframes.npy", np.load(takes / "take0.npy")[::6])
    true = sample("true", run_dir, "--keyframes", takes / "take0.npy")
    assert np.array_equal(true, sample("few", run_dir, "--keyframes", tmp_path / "keyframes.npy"))
    assert len({motion.tobytes() for motion in (guided, true, sample("none", run_dir))}) == 3
    assert "is a run of audio2motion." in sample("bad", run_dir, "--guide", run_dir, status=2)
    assert "--grid means nothing" in sample("bad", run_dir, "--grid", tmp_path / "g.png", status=2)
    report = json.loads(
        anyrank("evaluate", run_dir, "--json", f"--set=scores.guide={guide}").stdout
    )
    assert report["method"]["keyframes"] == "from a guide"


def test_each_take_can_have_a_style(smoke, takes, run_dir, tmp_path):
    for take, level in enumerate([0, 1] * 3):
        np.save(takes / f"take{take}.npy", np.full((50, 1), float(level)))
    model = "{take_styles: true, aligned_audio: true, keyframes: false, smoothing: false}"
    sets = [
        f"model={model}",
        "optimizer={lr: 0.02, milestones: []}",
        "audio_jitter=1",
        "scores.every=0",
    ]
    smoke(40, "--data", takes, "--micro-batch=8", *(f"--set={each}" for each in sets))
    flags = ["--audio", takes / "take5.wav", "--guidance=1", "--out", tmp_path / "out"]
    for name, level in (("take0", 0), ("take1", 1)):
        anyrank("sample", run_dir, *flags, "--style", name)
        assert motions_in(tmp_path / "out")[0].mean() == pytest.approx(level, abs=0.3)
    assert "not trained on" in anyrank("sample", run_dir, *flags, "--style=take5", status=2).output


def test_evaluate_scores_the_samples_that_sample_writes(smoke, takes, run_dir, tmp_path):
    smoke(4, "--data", takes, "--set=model.keyframes=false")
    scores = json.loads(anyrank("evaluate", run_dir, "--json").stdout)["scores"]
    assert scores["validation_loss"] == lines_of(run_dir)[-1]["validation_loss"]
    anyrank(
        "sample", run_dir, "--audio", takes / "take5.wav", "--count=5", "--out", tmp_path / "out"
    )
    made, (*training, true) = np.stack(motions_in(tmp_path / "out")), motions_in(takes)
    explained = (
        1 - ((made.mean(0) - true) ** 2).sum() / ((np.mean(training, (0, 1)) - true) ** 2).sum()
    )
    assert scores["explained_variance"] == pytest.approx(explained, abs=1e-5)
    other = write_takes(tmp_path / "other", count=2)
    report = json.loads(anyrank("evaluate", run_dir, "--data", other, "--json").stdout)
    assert report["method"]["takes"] == ["take0", "take1"]
    wider = write_takes(tmp_path / "wider", channels=4)
    assert "needs its own 3" in anyrank("evaluate", run_dir, "--data", wider, status=2).output


def test_the_five_metrics_on_known_distributions():
    torch.manual_seed(0)
    true, made = torch.randn(20_000, 2), 3 + 2 * torch.randn(5, 20_000, 2)
    true[7] = torch.nan
    assert motion_scores([made], [true], torch.zeros(2), window=10) == pytest.approx(
        {
            "explained_variance": 1 - (1 + 9 + 4 / 5),
            "fid_g": 2 * (9 + 1),
            "fid_k": 2 * 2,
            "var_g": 2 * math.sqrt(math.pi),
            "var_k": 4 * 9 / 10,
            "cross_var": 4 * 4 / 5,
        },
        rel=0.03,
    )


@pytest.mark.parametrize(
    ("trainer", "part", "name"),
    [
        (MotionDiffusion, "denoiser", "model000155000.pt"),
        (PoseCodebook, "vq", "net_last.pth"),
        (PoseGuide, "guide", "iter-0100000.pt"),
    ],
)
def test_the_originals_checkpoints_are_weights_to_start_from(
    smoke, tmp_path, run_dir, trainer, part, name
):
    smoke(3, "--seed=1", trainer=trainer, run_dir=tmp_path / "source")
    stored = tensors_of(tmp_path / "source").items()
    weights = {key.removeprefix(f"{part}."): t for key, t in stored if key.startswith(f"{part}.")}
    theirs = weights | {"audio_model.conv.weight": torch.ones(3), "rotary.freqs": torch.ones(4)}
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    contents = {
        "denoiser": {f"module.{key}": t for key, t in theirs.items()},
        "vq": {"net": theirs, "optimizer": optimizer.state_dict(), "scheduler": scheduler},
        "guide": {"iteration": 1, "model_state_dict": theirs},
    }
    torch.save(contents[part], tmp_path / name)
    output = smoke(1, "--init-from", tmp_path / name, "--set=optimizer.lr=1e-12", trainer=trainer)
    assert "Not used" not in output
    key = next(key for key in weights if key.endswith("weight"))
    assert torch.allclose(tensors_of(run_dir)[f"{part}.{key}"], weights[key])
    assert (
        "--init-from"
        in anyrank("import", tmp_path / name, "--out", tmp_path / "new", status=2).output
    )


def test_a_checkpoint_that_would_run_code_is_refused(smoke, tmp_path, run_dir):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"net": MakesAFolder()}, tmp_path / "net_last.pth")
    assert "posix.mkdir" in smoke(
        1, "--init-from", tmp_path / "net_last.pth", trainer=PoseCodebook, status=2
    )
    assert not (tmp_path / "made").exists()
