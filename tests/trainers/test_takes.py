"""Reading people's recordings and motion, in both layouts."""

import json
import shutil
import warnings

import numpy as np
import pytest
import soundfile
import torch
from scipy.spatial.transform import Rotation

from common.distributed.world import World
from common.errors import Refusal
from tests.support.commands import anyrank
from tests.support.takes import SKELETON, as_bvh, beep_at, tiny_wav2vec2, write_scenes, write_takes
from tests.support.threads import on_ranks
from trainers.audio2motion.data.angles import Angles, unwrap_takes
from trainers.audio2motion.data.audio import SoundFile
from trainers.audio2motion.data.clips import open_clips
from trainers.audio2motion.data.features import FeatureExtractor
from trainers.audio2motion.data.settings import FeatureSettings, TakeSettings
from trainers.audio2motion.data.skeletons import bones_of, format_bvh
from trainers.audio2motion.data.tables import format_motion, parse_motion

CPU = torch.device("cpu")


def opened(folder, features=None, world=None, **settings):
    features = features and FeatureSettings(**features)
    return open_clips(TakeSettings(path=str(folder), **settings), features, world or World())


def checked(folder, *flags, status=0):
    return json.loads(anyrank("data", "check", folder, "--json", *flags, status=status).stdout)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 16000, 1), ("a.WAV", 44100, 2), ("a.flac", 48000, 1), ("a.wav", 8000, 1)],
)
def test_any_rate_and_format_puts_a_sound_at_its_token(tmp_path, name, rate, channels):
    # The beep lies in the second of the pieces in which features are computed.
    soundfile.write(tmp_path / name, np.tile(beep_at(20.505, 21.3, rate)[:, None], channels), rate)
    tokens = FeatureExtractor(FeatureSettings(bands=40), CPU).of(SoundFile(tmp_path / name))
    assert tokens.shape == (2130, 40)
    # 1 kHz is 1000 of the 2840 mels up to 8 kHz.
    assert np.unravel_index(tokens.argmax(), tokens.shape) == (2050, 13)


def test_two_channels_are_speaker_and_partner(tmp_path):
    soundfile.write(
        tmp_path / "both.wav", np.stack([beep_at(t, 2) for t in (0.505, 1.505)], 1), 16000
    )
    soundfile.write(tmp_path / "alone.wav", beep_at(0.505, 2), 16000)
    extractor = FeatureExtractor(FeatureSettings(bands=8, channels=2), CPU)
    both, alone = (extractor.of(SoundFile(tmp_path / f"{name}.wav")) for name in ("both", "alone"))
    assert [half.max(1).argmax() for half in np.hsplit(both, 2)] == [50, 150]
    assert np.array_equal(alone[:, :8], both[:, :8])
    assert np.ptp(alone[:, 8:]) == 0


@pytest.mark.parametrize("fps", [24, 30, 30000 / 1001, 120])
def test_a_clips_features_lie_under_its_frames(tmp_path, fps):
    motion = np.zeros((int(100 * fps), 1))
    motion[int(90 * fps)] = 1
    np.save(tmp_path / "a.npy", motion)
    soundfile.write(tmp_path / "a.wav", beep_at((int(90 * fps) + 0.5) / fps, 100), 16000)
    clips = opened(tmp_path, {"bands": 4}, window=int(20 * fps), validation=[])
    assert clips.survey.fps == pytest.approx(fps)
    batch = clips.read(np.zeros(100, int), np.random.default_rng(0))
    found = [
        (m.argmax(), f.sum(1).argmax()) for m, f, _ in zip(*batch, strict=True) if m.max() == 1
    ]
    assert len(found) > 3
    assert all(abs((frame + 0.5) / fps - (token + 0.5) / 100) <= 0.0101 for frame, token in found)


def test_bvh_is_read_with_its_skeleton_and_rate(tmp_path):
    write_takes(tmp_path, channels=9)
    arrays = opened(tmp_path)
    as_bvh(tmp_path)
    clips = opened(tmp_path)
    assert clips.facts["fingerprint"] == arrays.facts["fingerprint"]
    assert clips.facts["channel_names"][5:7] == ["Hips.Yrotation", "Left arm.Zrotation"]
    assert (clips.facts["fps"], clips.facts["skeleton"]) == (arrays.facts["fps"], SKELETON)
    file = tmp_path / "take1.bvh"
    text = file.read_text()
    for wrong, message in (
        (text.replace("3 Zrotation Xrotation", "3 Xrotation Zrotation"), "order of their channels"),
        (text.rstrip().rsplit("\n", 3)[0], "it declares 50 frames .* but has 47"),
        (text.replace("CHANNELS 3", "CHANELS 3"), "hierarchy cannot be understood"),
    ):
        file.write_text(wrong)
        with pytest.raises(Refusal, match=message):
            opened(tmp_path)


def write_hips(folder, *takes, rates=None):
    """Each take is the hips' Z, X and Y angles, [frames, 3]. The other channels stand still."""
    motions = [np.pad(angles, [(0, 0), (3, 3)]).astype(np.float32) for angles in takes]
    for n, (motion, fps) in enumerate(zip(motions, rates or [25] * len(takes), strict=True)):
        soundfile.write(folder / f"{n}.wav", np.full(round(8000 * len(motion) / fps), 0.1), 8000)
        (folder / f"{n}.bvh").write_text(format_bvh(motion, SKELETON, fps))
    return motions


def swaying(*around, frames=100, fps=25, start=-180):
    angles = np.add(around, 5 * np.sin(np.arange(frames)[:, None] / fps * [2, 3, 5]))
    return (angles - start) % 360 + start


def as_exported(angles, order="ZXY"):
    """With the middle angle within 90 degrees, and in gimbal lock the last one 0."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")
        return Rotation.from_euler(order, angles, degrees=True).as_euler(order, degrees=True)


def assert_same_poses(motion, other):
    assert bones_of(SKELETON, motion) == pytest.approx(bones_of(SKELETON, other), abs=1e-4)


@pytest.mark.parametrize(
    ("takes", "start"),
    [
        ([swaying(0, 0, 180)], -180),
        ([swaying(0, 20, 0, start=0)], 0),
        ([swaying(0, 0, 174), swaying(0, 0, -174)], -180),
        ([swaying(6, 20, 20, start=0), swaying(354, 20, 20, start=0)], 0),
        ([as_exported(swaying(10, 90, 20))], -180),
        ([as_exported(swaying(10, 84, 20)), as_exported(swaying(10, 96, 20))], -180),
        ([swaying(180, 0, 90), swaying(175, 0, 95), swaying(185, 0, 85)], -180),
    ],
)
def test_a_sway_is_a_sway_wherever_its_angles_wrap_or_flip(tmp_path, takes, start):
    given = write_hips(tmp_path, *takes)
    clips = opened(tmp_path, window=20)
    assert np.ptp(np.concatenate(clips.motions), axis=0).max() < 23
    assert clips.statistics["scale"].max() < 8
    assert not clips.survey.warnings
    angles = Angles.of(json.loads(json.dumps(clips.facts)))
    for motion, original in zip(clips.motions, given, strict=True):
        assert_same_poses(motion, original)
        assert_same_poses(written := angles.wrapped(motion), original)
        assert start <= written.min() <= written.max() <= start + 360
        assert angles.adopted(original) == pytest.approx(motion, abs=1e-3)


@pytest.mark.parametrize("order", ["XYZ", "YZX", "ZXY", "ZYX", "XZY", "YXZ"])
@pytest.mark.parametrize("lock", [90, -90])
def test_a_joint_passes_smoothly_through_gimbal_lock(order, lock):
    angles = np.linspace([30, lock - 20, 100], [50, lock + 20, 110], 21)
    motion = as_exported(angles, order)
    unwrap_takes([motion], [f"Arm.{axis}rotation" for axis in order])
    assert np.abs(np.diff(motion, axis=0)).max() < 2.01
    found, true = (Rotation.from_euler(order, each, degrees=True) for each in (motion, angles))
    assert (found * true.inv()).magnitude().max() < 1e-6


def test_people_who_face_each_other_keep_one_heading_each(tmp_path):
    write_hips(tmp_path, *(swaying(0, 0, heading) for heading in (0, 0, 0, 174, -174, 180)))
    clips = opened(tmp_path, window=10, validation=[])
    headings = clips.read(np.arange(600), np.random.default_rng(0)).motion[..., 5].numpy()
    assert np.ptp(headings[:300]) < 11
    assert np.ptp(headings[300:]) < 23


@pytest.mark.parametrize("axis", [1, 2])
def test_a_root_that_turns_many_times_is_learned_within_one_turn(tmp_path, axis):
    spin = swaying(0, 0, 0, frames=1000) * (axis == 2)
    spin[:, axis] = 7.3 * np.arange(1000) + 1
    (given,) = write_hips(tmp_path, as_exported(spin))
    clips = opened(tmp_path, window=10)
    assert np.diff(clips.motions[0][:, 3 + axis]) == pytest.approx(7.3, abs=0.01)
    assert_same_poses(clips.motions[0], given)
    batch = clips.read(np.arange(500), np.random.default_rng(0)).motion.numpy()
    assert np.abs(np.diff(batch, axis=1)).max() < 7.4
    assert np.ptp(batch[..., 3 + axis]) < 360 + 73
    assert clips.statistics["scale"].max() < 115


def test_angles_that_do_not_wrap_keep_their_bits(tmp_path):
    counted = np.arange(100)[:, None] * [0, 0, 30.1]
    for takes in (
        [swaying(-100, 80, 0), swaying(100, -80, 170), -np.zeros((100, 3))],
        [swaying(0, 0, 0) + 730],
        [counted, counted + counted[-1]],
    ):
        (folder := tmp_path / str(len(takes))).mkdir()
        given, clips = write_hips(folder, *takes), opened(folder)
        assert np.concatenate(clips.motions).tobytes() == np.concatenate(given).tobytes()
        assert not clips.angles.unwrapped


def test_angles_are_unwrapped_across_missing_frames(tmp_path):
    angles = swaying(0, 0, 180)
    angles[[0, 14, 15, 16, 17]] = np.nan
    write_hips(tmp_path, angles)
    headings = opened(tmp_path).motions[0][:, 5]
    assert np.flatnonzero(np.isnan(headings)).tolist() == [0, 14, 15, 16, 17]
    assert np.nanmax(headings) - np.nanmin(headings) < 10.1


def test_jumps_that_remain_are_named(tmp_path):
    (given,) = write_hips(tmp_path, swaying(0, 0, 180))
    as_before = opened(tmp_path, reader_version=1)
    assert np.array_equal(as_before.motions[0], given)
    assert "jumps in Hips.Yrotation of about 360" in as_before.survey.warnings[0]
    write_hips(tmp_path, np.r_[swaying(0, 0, 0), swaying(120, 0, 0)])
    assert "jumps in Hips.Zrotation that unwrapping" in opened(tmp_path).survey.warnings[0]
    nodding = Rotation.from_rotvec(swaying(0, 0, 0), degrees=True)
    near_lock = Rotation.from_euler("X", 88, degrees=True) * nodding
    write_hips(tmp_path, near_lock.as_euler("ZXY", degrees=True))
    assert "near gimbal lock" in opened(tmp_path).survey.warnings[0]


@pytest.mark.parametrize("fps", [None, 25, 60])
def test_takes_at_other_rates_are_resampled_after_unwrapping(tmp_path, fps):
    rates = [24, 30, 120]
    write_hips(tmp_path, *(swaying(0, 9, 180, frames=4 * r, fps=r) for r in rates), rates=rates)
    clips, rate = opened(tmp_path, fps=fps), fps or 30
    assert (clips.survey.fps, clips.survey.converted["resampled from 120 fps"]) == (rate, 1)
    assert [take.frames for take in clips.survey.takes] == [4 * rate] * 3
    for motion in clips.motions:
        # The last frames may lie beyond the file's last.
        found = clips.angles.wrapped(motion)[:-2, 3:6]
        error = found - swaying(0, 9, 180, frames=4 * rate - 2, fps=rate)
        assert np.abs((error + 180) % 360 - 180).max() < 0.05


def test_a_wrong_frame_time_is_not_hidden_by_resampling(tmp_path):
    (given,) = write_hips(tmp_path, swaying(0, 0, 0))
    (tmp_path / "0.bvh").write_text(format_bvh(given, SKELETON, 50))
    with pytest.raises(Refusal, match=r"2\.00 s at 50 fps, but the sound lasts 4\.00 s"):
        opened(tmp_path, fps=25)


@pytest.mark.parametrize("declared", [98, 99, 101])
def test_a_frame_count_that_is_slightly_off_gives_way_to_the_rows(tmp_path, declared):
    (given,), file = write_hips(tmp_path, swaying(0, 0, 0)), tmp_path / "0.bvh"
    file.write_text(file.read_text().replace("Frames: 100", f"Frames: {declared}"))
    clips = opened(tmp_path)
    assert np.array_equal(clips.motions[0], given)
    assert "In 0.bvh, the count after Frames" in clips.survey.warnings[0]


def test_a_rate_is_never_made_up_to_fit_the_lengths(tmp_path):
    write_takes(tmp_path, count=1, seconds=60)
    np.save(tmp_path / "take0.npy", np.zeros((1700, 3)))
    with pytest.raises(Refusal, match=r"28\.33 a second, which is no usual rate"):
        opened(tmp_path)
    assert opened(tmp_path, fps=28.33).survey.fps == 28.33
    (tmp_path / "take0.npy").unlink()
    (tmp_path / "take0.csv").write_text(format_motion(np.zeros((1438, 1)), ["a"], 24000 / 1001))
    assert opened(tmp_path).survey.fps == 24000 / 1001


def test_a_channel_in_other_units_does_not_flatten_the_rest(tmp_path):
    for file in write_takes(tmp_path, channels=20).glob("*.npy"):
        np.save(file, np.load(file) * ([100] + [1] * 19))
    assert opened(tmp_path, std_floor=3).statistics["scale"][1:].max() < 1


def test_a_written_table_reads_back_and_holds_no_formula():
    values, names = np.random.default_rng(0).random((50, 3), np.float32), ["=1+1", "a,b", "-x"]
    text = format_motion(values, names, 25)
    assert text.startswith("time,'=1+1,\"a,b\",'-x\n")
    motion = parse_motion(text.encode())
    assert (motion.names, motion.fps) == (names, pytest.approx(25))
    assert np.array_equal(motion.values.astype(np.float32), values)


def test_tables_and_arrays_with_columns_in_any_order_are_the_same_data(tmp_path):
    arrays, tables = write_takes(tmp_path / "arrays"), write_takes(tmp_path / "tables")
    for number, file in enumerate(sorted(tables.glob("*.npy"))):
        order = [2, 0, 1] if number else [0, 1, 2]
        text = format_motion(np.load(file)[:, order], ["abc"[n] for n in order], 25)
        file.with_suffix(".csv").write_text(text)
        file.unlink()
    (tables / "._take0.wav").write_text("litter")
    of_arrays, of_tables = checked(arrays), checked(tables)
    assert of_arrays["fingerprint"] == of_tables["fingerprint"]
    assert (of_tables["count"], of_tables["fps"], of_tables["channel_names"]) == (
        3,
        25,
        list("abc"),
    )


def test_every_file_that_does_not_conform_is_named(tmp_path):
    write_takes(tmp_path, count=12)
    np.save(tmp_path / "take0.npy", np.zeros((20, 3)))
    np.save(tmp_path / "take1.npy", np.zeros((50, 4)))
    np.save(tmp_path / "take2.npy", np.zeros((3, 50)))
    np.save(tmp_path / "take3.npy", np.array([{"a": 1}]), allow_pickle=True)
    (tmp_path / "take4.wav").write_text("no sound")
    (tmp_path / "take5.wav").unlink()
    (tmp_path / "take6.npy").unlink()
    reasons = {each["file"]: each["reason"] for each in checked(tmp_path, status=2)["unreadable"]}
    expected = {
        "take0.npy": "0.80 s at 25 fps, but the sound lasts 2.00 s",
        "take1.npy": "4 channels, where others have 3",
        "take2.npy": "transposed",
        "take3.npy": "no whole array of numbers",
        "take4.wav": "as sound",
        "take5.npy": "no recording",
        "take6.wav": "no motion",
    }
    assert reasons.keys() == expected.keys()
    assert all(expected[file] in reason for file, reason in reasons.items())
    with pytest.raises(Refusal, match=r"take6\.wav: no motion"):
        opened(tmp_path)


def test_the_example_is_the_bundled_set(tmp_path):
    assert "synthetic" in anyrank("data", "example", tmp_path / "example").output
    ours, bundled = opened(tmp_path / "example"), open_clips(TakeSettings(), None, World())
    assert (ours.survey.names, ours.survey.fps) == (bundled.survey.names, 30)
    assert np.array_equal(np.concatenate(ours.motions), np.concatenate(bundled.motions))


def test_splits_are_computed_or_named(tmp_path):
    takes = write_takes(tmp_path / "many", count=6)
    for file in list(takes.glob("take2.*")):
        file.rename(file.with_stem("1114_2_05"))
    assert checked(takes)["split"]["validation"] == ["take5"]
    named = checked(takes, "--set=data.test=1114_2_05", "--set=data.validation=take0,take1")
    assert list(named["split"].values()) == [
        ["take3", "take4", "take5"],
        ["take0", "take1"],
        ["1114_2_05"],
    ]
    assert checked(write_takes(tmp_path / "one", count=1))["split"] == {
        "training": ["take0 (frames 0 to 44)"],
        "validation": ["take0 (frames 45 to 49)"],
        "test": [],
    }
    with pytest.raises(Refusal, match="Did you mean take"):
        opened(takes, test=["take_1"])


def test_clips_hold_only_training_frames_and_never_only_missing_ones(tmp_path):
    write_takes(tmp_path, count=2)
    numbers = np.arange(100.0).reshape(2, 50, 1)
    numbers[0, :47] = np.nan
    for take, motion in enumerate(numbers):
        np.save(tmp_path / f"take{take}.npy", motion)
    clips = opened(tmp_path, window=16, shortest=4)
    motion = clips.read(np.arange(len(clips)).repeat(5), np.random.default_rng(0)).motion[..., 0]
    assert len(clips) == 90
    assert set(motion[motion.isfinite()].tolist()) == set(range(47, 90))
    assert motion.isfinite().any(1).all()
    assert set(motion[250:].isfinite().sum(1).tolist()) == set(range(4, 17))
    assert clips.statistics["mean"] == np.arange(47, 90).mean()


def test_the_originals_layout_as_it_is(tmp_path):
    folder = write_scenes(tmp_path / "PXB184")
    face, body = opened(folder, {"bands": 4, "channels": 2}), opened(folder, part="body")
    # Every face frame of scene 3 is missing, and the body leaves it out as well.
    for clips in (face, body):
        assert list(clips.split.names(clips.survey).values()) == [
            ["scene01", "scene02"],
            ["scene04", "scene05"],
            ["scene06", "scene07", "scene08", "scene09"],
        ]
    assert (len(face.survey.names), len(body.survey.names), face.features[0].shape[1]) == (
        256,
        104,
        8,
    )
    assert np.isnan(face.motions[0][:, 0]).nonzero()[0].tolist() == [2, 5]
    assert not np.isnan(body.motions[0]).any()
    assert body.motions[0][:, 3].min() >= 0 > body.motions[0][:, 4].min()
    assert (face.statistics["mean"][0], body.statistics["scale"][1]) == (0.25, 2)
    assert body.statistics["scale"][0] > 0


@pytest.mark.parametrize(("kind", "width"), [("wav2vec2", 12), ("wav2vec2-context", 20)])
def test_wav2vec2_features_are_the_same_on_any_number_of_ranks(tmp_path, monkeypatch, kind, width):
    takes = write_takes(tmp_path / "takes")
    features = {"kind": kind, "channels": 2, "weights": str(tiny_wav2vec2(tmp_path / "model"))}
    alone = opened(takes, features).features
    assert [tokens.shape for tokens in alone] == [(100, width)] * 3
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "another cache"))
    # Loading a model is not safe in several threads at once.
    monkeypatch.setattr(
        FeatureExtractor, "_model", FeatureExtractor(FeatureSettings(**features), CPU)._model
    )
    for shared in on_ranks(2, lambda world: opened(takes, features, world).features):
        assert np.array_equal(shared, alone)
    monkeypatch.setattr(FeatureExtractor, "of_piece", None)
    assert np.array_equal(
        opened(shutil.copytree(takes, tmp_path / "moved"), features).features, alone
    )


def test_precomputed_features(tmp_path):
    write_takes(tmp_path, count=2)
    files = {"kind": "files", "rate": 10}
    with pytest.raises(Refusal, match=r"no .*take0\.features\.npy"):
        opened(tmp_path, files)
    for take, tokens in enumerate([np.ones((19, 5)), np.full((20, 5), 2)]):
        np.save(tmp_path / f"take{take}.features.npy", tokens)
    assert [tokens.sum() for tokens in opened(tmp_path, files).features] == [100, 200]
    with pytest.raises(Refusal, match=r"9\.5 tokens a second"):
        opened(tmp_path, {"kind": "files"})
