"""StyleNeRF against numbers that the original computed, and against closed forms."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from common.settings.run import RunSettings
from tests.support.steps import Stepper
from tests.support.stylenerf import settings_of
from tests.support.vectors import Vector
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.resampling import upsample
from trainers.stylenerf import rendering
from trainers.stylenerf.cameras import axes_of, camera_at, cast, screen_points
from trainers.stylenerf.fields import Probe, encoded
from trainers.stylenerf.generator import Synthesis, grid_of_pixels
from trainers.stylenerf.growth import Stage
from trainers.stylenerf.mesh import surface_of
from trainers.stylenerf.rendering import Renderer, important_depths, weights_of
from trainers.stylenerf.sampling import NeRFSampler
from trainers.stylenerf.settings import CameraSettings, MeshSettings, RenderingSettings
from trainers.stylenerf.trainer import StyleNeRF

TINY = {
    "data": {"resolution": 32},
    "generator": {"latent": 16, "w_width": 16, "mapping_layers": 2, "rendered": 8, "features": 12}
    | {"field_width": 16, "background_width": 8, "channel_base": 256},
    "discriminator": {"channel_base": 256, "channel_max": 12, "group": 2},
}
PROGRESS = {"ffhq": {"early": 0.15, "mid": 0.7}, "cars": {"early": 0.3, "mid": 0.85}}
# The vectors' own bounds, on the largest absolute difference.
EXACT, EARLY, DENSITY, DEPTH, LATE, END_TO_END = 1e-5, 1e-3, 1e-2, 3e-3, 2e-4, 5e-3


class Case(Vector):
    def __init__(self, name):
        super().__init__(f"stylenerf/{name}_tiny")
        self.settings, shapes = settings_of(name, TINY), Shapes(32, 3)
        self.G = self.load("G.", StyleNeRF.make_generator(self.settings, shapes)).eval()
        D = StyleNeRF.make_discriminator(self.settings, shapes)
        self.D = self.load("D.", D, ("resample_filter", "alpha"))
        self.stages = {
            when: Stage.at(progress, 2)
            for when, progress in {"start": 0, "full": 1, **PROGRESS[name]}.items()
        }
        self.synthesis = self.G.synthesis
        fov = self.settings.camera.fov
        self.cameras = torch.stack([camera_at(*pose, fov) for pose in self["in.pose"].tolist()])
        self.rays = cast(self.cameras, 8)

    def scene(self, when="full"):
        return self.synthesis.scene(self["in.ws"], self.stages[when], self.cameras, self["in.z_bg"])

    def expect(self, key, actual, tolerance):
        assert actual.shape == self[key].shape, key
        assert (actual - self[key]).abs().max() <= tolerance, key

    def expect_map(self, key, actual, tolerance):
        self.expect(key, actual.permute(0, 3, 1, 2), tolerance)


@pytest.fixture(params=PROGRESS)
def v(request):
    return Case(request.param)


@pytest.fixture
def stored_depths(v, monkeypatch):
    """Importance sampling amplifies rounding, which would hide small errors in what follows."""
    monkeypatch.setattr(rendering, "important_depths", lambda *_: v["out.fine.depth"])


def test_mapping_cameras_and_rays(v):
    ws = v.G.styles(v["in.z"])
    assert ws.shape == v["in.ws"].shape
    v.expect("out.w", ws[:, 0], EXACT)
    v.expect("out.w_psi07", v.G.mapping.truncated(ws, 0.7)[:, 0], EXACT)
    axes, last_row = axes_of(v.cameras), torch.eye(4)[3].expand(2, 1, 4)
    v.expect("out.cam2world", torch.cat([torch.cat([axes, axes[:, 2:]], 1).mT, last_row], 1), EXACT)
    v.expect("out.pixels", screen_points(torch.arange(64), 8), EXACT)
    v.expect("out.ray_origin", v.rays.origin, EXACT)
    v.expect("out.ray_dir", v.rays.directions, EXACT)


def test_coarse_pass_and_importance_sampling(v):
    field, rows, settings = v.synthesis.fg_nerf, v.scene().rows, v.settings
    depths = v.synthesis.renderer.spread(*settings.camera.depth, settings.rendering.samples, v.rays)
    points = v.rays.at(depths)
    density, hidden = field(points, rows)
    values = torch.cat(field.values(hidden.flatten(1, 2), rows), 2).unflatten(1, (64, -1))
    weights = weights_of(density.relu(), depths.diff() * v.rays.directions.norm(dim=2)[..., None])
    v.expect("out.coarse.depth", depths[0, 0], EXACT)
    v.expect("out.coarse.points", points, EXACT)
    v.expect("out.coarse.encoding_ray0", encoded(points, 10)[:, 0], EARLY)
    v.expect("out.coarse.sigma_raw", density, DENSITY)
    v.expect("out.coarse.values", values, EARLY)
    v.expect("out.coarse.weights", weights * (depths < depths.max()), EARLY)
    v.expect("out.fine.depth", important_depths(depths, weights, random=False), DEPTH)


def test_background(v):
    field = partial(v.synthesis.bg_nerf, latent=v["in.z_bg"])
    places, hidden, weights = v.synthesis.renderer.background(field, v.rays)
    v.expect("out.bg.points", v.rays.beyond(places), EXACT)
    v.expect("out.bg.sigma_raw", field(v.rays.beyond(places)).density, DENSITY)
    v.expect("out.bg.values", torch.cat(v.synthesis.bg_nerf.values(hidden), 3), EARLY)
    v.expect("out.bg.weights", weights, EARLY)


def test_compositing(v, stored_depths):
    traced, _ = v.synthesis.trace(v.scene(), v.rays)
    depths, order = torch.cat([traced.coarse.places, traced.fine.places], 2).sort(stable=True)
    weights = torch.cat([traced.coarse.weights, traced.fine.weights], 2).gather(2, order)
    density = v.synthesis.fg_nerf(v.rays.at(depths), v.scene().rows).density.relu()
    v.expect("out.merged.depth", depths, DEPTH)
    v.expect("out.merged.sigma", density, DENSITY)
    v.expect("out.merged.weights", weights, LATE)
    v.expect("out.transmittance", traced.leftover, LATE)
    v.expect_map("out.surface_points", v.rays.at(traced.depth[..., None]).view(2, 8, 8, 3), LATE)


def test_blocks(v, stored_depths):
    color, x = v.synthesis.rendered(v.scene())
    v.expect_map("out.lowres.rgb", color, LATE)
    v.expect_map("out.lowres.features", x, LATE)
    rows, image = v.scene().rows[10:], color.permute(0, 3, 1, 2)
    v.expect_map("out.first_block.conv0", v.synthesis.b16.conv0.doubled(x, rows[0], {}), LATE)
    for n, block in enumerate(v.synthesis.blocks):
        x, detail = block(x, rows[2 * n :], {})
        image = upsample(image) + detail.permute(0, 3, 1, 2)
        v.expect_map(f"out.b{block.side}.features", x, LATE)
        v.expect(f"out.b{block.side}.rgb", image, LATE)
    for when in v.stages:
        key = "out.image" + f"_{when}" * (when != "full")
        v.expect(key, v.synthesis.picture(v.scene(when), {}), LATE)


def test_end_to_end(v):
    v.expect("out.image", v.synthesis(v["in.ws"], v.cameras, v["in.z_bg"]), END_TO_END)
    sampler = NeRFSampler(v.G, v.settings, {}, torch.device("cpu"), 1.0)
    v.expect_map("out.normals", sampler.normals_along(v.scene(), v.rays).view(2, 8, 8, 3), 0.05)


def test_discriminator_with_and_without_its_fade(v):
    def logits(stage, fade):
        return v.D.logits(v.D.features(v[f"in.d_image_{8 << stage.blocks}"], fade), None)

    for when, stage in v.stages.items():
        v.expect(f"out.logits_{when}", logits(stage, 1), EXACT)
    v.expect("out.logits_mid_blended", logits(v.stages["mid"], v.stages["mid"].fade), EXACT)


@pytest.mark.parametrize("when", ["mid", "full"])
def test_nerf_path_and_magnitudes(when, monkeypatch):
    v = Case("ffhq")
    still = Renderer(v.settings.camera, v.settings.rendering)
    monkeypatch.setattr(Synthesis, "renderer", still)

    def work(_):
        magnitudes, pixels = {}, grid_of_pixels(v["in.path_offset"], 32, 4)
        images = v.synthesis.picture(v.scene(when), magnitudes)
        error = v.synthesis.path_error(v.scene(when), images, pixels, magnitudes)
        v.expect(f"out.train_{when}.path_pixel_index", pixels, 0)
        v.expect(f"out.train_{when}.image", images, END_TO_END)
        v.expect(f"out.train_{when}.path_loss", 2 * error, 2e-3)

    assert Stepper(RunSettings(batch=2, micro_batch=2), {"G": v.G.train()}).step().gather("G", work)
    stored = [layer.w_avg for block in v.synthesis.blocks for layer in (block.conv0, block.conv1)]
    v.expect(f"out.train_{when}.magnitudes", torch.stack(stored), EXACT)


@pytest.mark.parametrize(
    ("preset", "rows", "of_g", "of_d"),
    [
        ("ffhq-256", 17, 5_264_749, 23_052_353),
        ("ffhq", 19, 5_411_840, 27_774_017),
        ("afhq", 19, 5_411_840, 27_774_017),
        ("ffhq-1024", 21, 5_481_547, 27_801_889),
        ("cars", 17, 5_439_469, 23_052_353),
    ],
)
def test_published_parameter_counts(preset, rows, of_g, of_d):
    settings = settings_of(preset)
    shapes = Shapes(settings.data.resolution, 3)
    with torch.device("meta"):
        G, D = (
            StyleNeRF.make_generator(settings, shapes),
            StyleNeRF.make_discriminator(settings, shapes),
        )
    counts = [sum(parameter.numel() for parameter in network.parameters()) for network in (G, D)]
    assert [G.rows, *counts] == [rows, of_g, of_d]


def traced_through(density, samples, jitters=False):
    rays = cast(camera_at(0.7, 1.2, 12)[None], 9)
    renderer = Renderer(
        CameraSettings(), RenderingSettings(samples=samples, density_noise=0), jitters
    )
    return rays, renderer.foreground(lambda points: Probe(density(points), points), rays)


def test_a_uniform_slab_absorbs_by_beers_law():
    sigma, near, thickness = 8.0, 0.88, 0.24
    rays, traced = traced_through(lambda points: torch.full(points.shape[:-1], sigma), 200)
    rate = sigma * rays.directions.norm(dim=2)
    passing = (-rate * thickness).exp()
    mean_depth = near + 1 / rate - thickness * passing / (1 - passing)
    assert torch.allclose(traced.leftover, passing, atol=1e-5)
    assert torch.allclose(traced.depth / (1 - traced.leftover), mean_depth, atol=1e-3)


@pytest.mark.parametrize("jitters", [False, True])
def test_an_opaque_sphere_has_its_depth_and_its_outline(jitters):
    torch.manual_seed(0)
    rays, traced = traced_through(lambda points: 1e5 * (points.norm(dim=-1) < 0.08), 64, jitters)
    speed = rays.directions.norm(dim=2)
    inside = 0.08**2 - (1 - 1 / speed**2)
    hits, depth = inside > 0, (1 / speed - inside.clamp(min=0).sqrt()) / speed
    assert 20 < hits.sum() < 60
    assert torch.allclose(traced.leftover, 1 - hits.float(), atol=1e-4)
    # One interval between coarse samples is 0.0038.
    assert torch.allclose(traced.depth, depth * hits, atol=0.0076 if jitters else 0.002)


def test_the_mesh_of_a_sphere_has_its_radius_and_faces_outwards():
    centre = torch.tensor([0.02, -0.01, 0.03])
    vertices, triangles = surface_of(
        lambda points: 1000 * (0.1 - (points - centre).norm(dim=1)),
        0.12,
        MeshSettings(resolution=48),
    )
    assert np.linalg.norm(vertices - centre.numpy(), axis=1) == pytest.approx(0.07, abs=2e-4)
    signed_volume = np.linalg.det(vertices[triangles]).sum() / 6
    assert signed_volume == pytest.approx(4 / 3 * math.pi * 0.07**3, rel=0.01)
