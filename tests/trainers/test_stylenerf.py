"""How StyleNeRF grows, and what can be done with a trained one."""

import random

import av
import numpy as np
import pytest
import torch
from PIL import Image

from common.distributed.world import World
from common.engine.previews import Previews
from common.training import wiring
from tests.support.commands import anyrank
from tests.support.pictures import pictures_in, write_classes
from tests.support.runs import assert_identical, lines_of, tensors_of
from tests.support.snapshots import Persistent, as_hydra, write_snapshot
from tests.support.stylenerf import settings_of
from tests.support.vectors import Vector
from trainers import load_generator
from trainers.stylenerf.cameras import camera_at, draw_cameras
from trainers.stylenerf.generator import Synthesis
from trainers.stylenerf.growth import shrunk, stretched
from trainers.stylenerf.trainer import StyleNeRF


@pytest.fixture
def smoke(train):
    def smoke(steps, *flags, **options):
        return train("--preset=smoke", "--steps", steps, *flags, trainer=StyleNeRF, **options)

    return smoke


def fresh_trainer():
    settings = settings_of("smoke")
    torch.manual_seed(0)
    return StyleNeRF(settings, StyleNeRF.open_data(settings, World()), torch.device("cpu"))


def test_a_summary_or_preview_changes_no_value_stride_or_random_draw(
    smoke, run_dir, tmp_path, monkeypatch
):
    compared = []

    def snapshot(state):
        tensors = [t for part in state.tensors().values() for t in part.values()]
        modes = [
            m.training
            for part in state.parts.values()
            if hasattr(part, "modules")
            for m in part.modules()
        ]
        draws = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return [(t.numpy().tobytes(), t.stride()) for t in tensors], modes, draws

    def watched(show, session_of):
        def show_and_compare(first, *rest, **options):
            before = snapshot(session_of(first).state)
            show(first, *rest, **options)
            compared.append(snapshot(session_of(first).state) == before)

        return show_and_compare

    smoke(4, "--set=preview_every=0", run_dir=tmp_path / "unseen")
    monkeypatch.setattr(Previews, "make_if_due", watched(Previews.make_if_due, lambda p: p.session))
    monkeypatch.setattr(wiring, "introduce", watched(wiring.introduce, lambda session: session))
    smoke(4, "--set=preview_every=1")
    assert compared == [True] * 5
    assert [Image.open(file).size for file in run_dir.glob("samples/*")] == [(256, 256)] * 4
    assert_identical(run_dir, tmp_path / "unseen")


def test_the_generators_weights_never_enter_a_convolution():
    trainer = fresh_trainer()
    trainer.G.synthesis.alpha.fill_(1)
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.G(torch.randn(2, 8))
    kernels = [e.input_shapes[1] for e in profile.events() if e.name == "aten::convolution"]
    assert kernels
    assert all(shape[1:] == [1, 4, 4] for shape in kernels)


def test_blocks_train_only_once_they_have_begun_to_fade_in(smoke, run_dir, monkeypatch):
    path_error, calls = Synthesis.path_error, []
    monkeypatch.setattr(Synthesis, "path_error", lambda *a: calls.append(1) or path_error(*a))
    smoke(8, "--micro-batch=8")
    growth = [line["growth"] for line in lines_of(run_dir)]
    assert growth == pytest.approx([0, 0, 1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1])
    # Only in the generator's main phase, and only where there is a block.
    assert len(calls) == 6
    state = tensors_of(run_dir)
    steps = {
        key: int(state[f"{key[0]}_optimizer.{key}.weight/step"])
        for key in ("G.synthesis.b16.conv1", "G.synthesis.b32.conv1", "D.b8.conv0", "D.b32.conv0")
    }
    # Each lazy phase adds one: path length in steps 1 and 5, R1 in steps 1 and 7.
    assert list(steps.values()) == [6 + 1, 4 + 1, 8 + 2, 4 + 1]
    assert state["G_ema.synthesis.alpha"] == 1
    assert state["G.synthesis.b32.conv0.w_avg"] != 1


def test_a_fade_begins_where_the_last_stage_ended():
    D, small = fresh_trainer().D, torch.randn(2, 3, 16, 16)
    doubled = small.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert torch.allclose(D.features(doubled, fade=0), D.features(small), atol=1e-5)
    assert not torch.allclose(D.features(doubled), D.features(small), atol=0.1)
    stock = torch.nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
    assert torch.allclose(stretched(small), stock, atol=1e-6)


def test_the_released_discriminator_can_be_had(smoke, run_dir, tmp_path):
    smoke(3, "--micro-batch=8")
    smoke(3, "--micro-batch=8", "--set=growth.fade_discriminator=false", run_dir=tmp_path / "b")
    fading, released = (
        [line["D/real"] for line in lines_of(run)] for run in (run_dir, tmp_path / "b")
    )
    assert fading[:2] == released[:2]
    assert fading[2] != released[2]


def test_another_architecture_is_refused_and_fine_tuning_keeps_the_growth(smoke, run_dir, tmp_path):
    smoke(1, "--set=growth={start: 0, end: 0}", "--set=precision=bf16")
    assert "8 in the checkpoint, 16 now" in smoke(2, "--set=generator.field_width=16", status=2)
    smoke(1, "--init-from", run_dir, run_dir=tmp_path / "tuned")
    assert lines_of(tmp_path / "tuned")[0]["growth"] == 1
    smoke(1, "--init-from", run_dir, "--set=data.resolution=64", run_dir=tmp_path / "larger")
    assert lines_of(tmp_path / "larger")[0]["growth"] == pytest.approx(2 / 3)


def test_real_pictures_shrink_by_lanczos():
    ramp = (4 * torch.arange(64)).expand(1, 1, 64, 64).to(torch.uint8)
    assert shrunk(ramp, 16)[0, 0, 3, 1:-1].tolist() == list(range(22, 246, 16))
    spike = torch.full((1, 1, 16, 16), 100, dtype=torch.uint8)
    spike[..., 8] = 200
    # Its eight taps, halfway between two pixels, are -0.013, 0.060, -0.166, 0.619 and back.
    assert shrunk(spike, 8)[0, 0, 0].tolist() == [100, 100, 99, 83, 162, 106, 100, 100]


@pytest.mark.parametrize(
    ("preset", "deviations"), [("ffhq", (0.3, 0.155)), ("cars", (1.814, 0.0895))]
)
def test_poses_have_their_presets_distribution(preset, deviations):
    poses = draw_cameras(settings_of(preset).camera, 20_000, torch.Generator().manual_seed(0))[
        :, :2
    ]
    assert poses.mean(0).tolist() == pytest.approx([0, np.pi / 2], abs=0.03)
    assert poses.std(0).tolist() == pytest.approx(deviations, rel=0.02)


def test_the_toys_are_seen_from_their_poses():
    """The red nose sticks out at the front, so moves against the camera."""
    data, noses, yaws = fresh_trainer().data, [], []
    for index, (red, _, blue) in enumerate(data.take(np.arange(60)).astype(int)):
        noses.append(np.nonzero(red > 5 * blue + 5)[1].mean())
        yaws.append(
            draw_cameras(settings_of("smoke").camera, 1, torch.Generator().manual_seed(index))[0, 0]
        )
    assert np.corrcoef(noses, yaws)[0, 1] < -0.95


def snapshot_of(vector, **changes):
    camera = {
        "range_u": [-0.3, 0.3],
        "gaussian_camera": True,
        "fov": 12,
        "depth_range": [0.88, 1.12],
    }
    synthesis = {
        "resolution_vol": 8,
        "upsample_mode": "nn_cat",
        "n_reg_samples": 4,
        "conv_clamp": 256,
    }
    synthesis |= {"z_dim": 0, "camera_kwargs": camera, "renderer_kwargs": {"n_ray_samples": 14}}
    shapes = {"c_dim": 0, "img_resolution": 32, "img_channels": 3}
    of_g = {"z_dim": 16, "w_dim": 16, "mapping_kwargs": as_hydra({"num_layers": "${spec.map}"})}
    weights = vector.under("G.") | changes.pop("weights", {})
    G = Persistent(weights, shapes | of_g | {"synthesis_kwargs": as_hydra(synthesis | changes)})
    of_d = {
        "channel_base": 256 / 32768,
        "channel_max": 12,
        "conv_clamp": 256,
        "architecture": "skip",
    }
    return {"G": G, "G_ema": G, "D": Persistent(vector.under("D."), shapes | of_d)}


@pytest.fixture
def imported(tmp_path, run_dir):
    vector = Vector("stylenerf/ffhq_tiny", 5e-3)
    path = write_snapshot(tmp_path / "ffhq.pkl", snapshot_of(vector))
    assert "as a stylenerf run" in anyrank("import", path, "--out", run_dir).output
    return vector


def test_an_imported_snapshot_gives_the_originals_picture_and_stays_grown(
    imported, run_dir, train, tmp_path
):
    cameras = torch.stack([camera_at(*pose, 12) for pose in imported["in.pose"].tolist()])
    images = load_generator(run_dir).synthesis(imported["in.ws"], cameras, imported["in.z_bg"])
    imported.expect("out.image", images)
    data = write_classes(tmp_path / "data", ["all"])
    train("--data", data, "--steps=1", "--batch=2", "--micro-batch=2", trainer=StyleNeRF)
    assert lines_of(run_dir)[0]["growth"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"renderer_kwargs": {"abs_sigma": True}}, "abs_sigma is True"),
        ({"upsample_mode": "liif"}, "its upsample_mode is liif"),
        (
            {"weights": {"synthesis.bg_nerf.fc_in.affine.weight": torch.ones(1)}},
            "background is modulated",
        ),
        (
            {"weights": {"synthesis.fg_nerf.from_ray.weight": torch.ones(1)}},
            "from_ray.weight is extra",
        ),
    ],
)
def test_an_architecture_outside_ours_is_named(tmp_path, run_dir, changes, message):
    path = write_snapshot(
        tmp_path / "other.pkl", snapshot_of(Vector("stylenerf/ffhq_tiny"), **changes)
    )
    assert message in anyrank("import", path, "--out", run_dir, status=2).output


def test_cameras_flights_maps_and_meshes(imported, run_dir, tmp_path):
    def sample(name, *flags, status=0):
        result = anyrank(
            "sample", run_dir, "--count=1", "--out", tmp_path / name, *flags, status=status
        )
        return result.output if status else pictures_in(tmp_path / name)

    files = {name: tmp_path / name for name in ("orbit.webp", "sweep.png", "walk.mp4", "a.ply")}
    flights = ["--orbit", files["orbit.webp"], "--sweep", files["sweep.png"], "--frames=4"]
    front = sample("front", "--camera=0,0", "--depth", "--normals", *flights)
    assert list(front) == ["depth/seed0000.png", "normals/seed0000.png", "seed0000.png"]
    orbit = Image.open(files["orbit.webp"])
    assert (orbit.n_frames, orbit.size) == (4, (32, 96))
    # A quarter of the way through, the sweep passes the front.
    swept = np.array(Image.open(files["sweep.png"]), int)[:32]
    assert np.abs(swept[:, 32:64] - front["seed0000.png"]).max() <= 1
    assert np.abs(swept[:, :32] - sample("left", "--camera=-17.18873,0")["seed0000.png"]).max() <= 2
    depth, opacity = np.load(tmp_path / "front/depth/seed0000.npy")
    assert ((0.88 * opacity - 1e-4 <= depth) & (depth <= 1.12 * opacity + 1e-4)).all()
    upside_down = sample("rolled", "--camera=0,0,12,180", "--depth")["depth/seed0000.png"]
    assert np.abs(upside_down[::-1, ::-1].astype(int) - front["depth/seed0000.png"]).max() <= 2

    mesh = ["--mesh", files["a.ply"], "--set=mesh.resolution=12"]
    sample("more", "--interpolation", files["walk.mp4"], "--frames=3", *mesh, "--set=mesh.level=-5")
    with av.open(str(files["walk.mp4"])) as video:
        assert len(list(video.decode())) == 6
    header, body = (part.splitlines() for part in files["a.ply"].read_text().split("end_header\n"))
    assert (
        len(body) == sum(int(line.split()[2]) for line in header if line.startswith("element")) > 10
    )
    assert "has no surface" in sample("bad", *mesh, "--set=mesh.level=1e6", status=2)
    assert "in degrees" in sample("bad", "--camera=left", status=2)


def test_mixing_takes_the_geometry_from_one_and_leaves_the_rest():
    trainer = fresh_trainer()
    trainer.G_ema.synthesis.fg_nerf.sigma_out.bias.fill_(2)
    sampler = trainer.live_sampler(1.0)
    sampler.camera = camera_at(0, 1.5, 12)
    first, second = (sampler.inputs(0, index, sampler.classes()[0]) for index in range(2))
    mixed = sampler.mix(first, second, None)
    of_first, of_second, of_mixed = (
        sampler.depth(inputs, 8)[0] for inputs in (first, second, mixed)
    )
    assert torch.allclose(of_mixed, of_second, atol=1e-5)
    assert not torch.allclose(of_mixed, of_first, atol=1e-3)
    assert not torch.equal(*sampler.generate([mixed, second]))
