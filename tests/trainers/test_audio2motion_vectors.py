"""The audio-to-motion models against numbers that the original computed."""

import pkgutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common.settings import layers
from common.settings.run import RunSettings
from tests.support.steps import Stepper
from tests.support.vectors import Vector
from trainers import TRAINERS
from trainers.audio2motion import diffusion
from trainers.audio2motion.denoiser import Denoiser, Shapes
from trainers.audio2motion.guide.network import GuideTransformer
from trainers.audio2motion.guide.settings import GuideNetworkSettings
from trainers.audio2motion.sampling import MotionSampler
from trainers.audio2motion.settings import DiffusionSettings
from trainers.audio2motion.vq.network import PoseVQ
from trainers.audio2motion.vq.quantizer import perplexity
from trainers.audio2motion.vq.settings import QuantizerSettings

UNUSED = ("rotary.freqs", "project_mean_shape.weight", "project_mean_shape.bias")
SMALL = {"layers": 2, "heads": 4, "feed_forward": 48, "null_tokens": 1998}
YES, NO = torch.tensor([True, True]), torch.tensor([False, False])


class Case(Vector):
    """With the elementwise tolerance that comes with these vectors."""

    def __init__(self, name, tolerance=1e-4):
        super().__init__(f"audio2motion/{name}", tolerance)

    def expect(self, key, actual, tolerance=None):
        expected, tolerance = self[key], tolerance or self.tolerance
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    def motion(self, key):
        return self[key][:, :, 0].mT

    def expect_motion(self, key, actual, tolerance=None):
        self.expect(key, actual.mT[:, :, None], tolerance)


def denoiser_case(part):
    if part == "body":
        v = Case("body_denoiser")
        model = {"audio_layers": 0, "keyframes": True, "smoothing": True}
        in_clip = torch.arange(3) * 30 < v["in.lengths"][:, None]
        features, keyframes = v["in.audio_features"], v["in.keyframes"] * in_clip[..., None]
    else:
        v, model, keyframes = Case("face_denoiser", 5e-4), {}, torch.zeros(2, 0, 256)
        lips = F.interpolate(v["in.lip_vertices"].flatten(2).mT, 38, mode="nearest-exact").mT
        features = torch.cat([v["in.audio_features"], lips], 2)
    settings = DiffusionSettings(model={"width": 32, **SMALL, **model})
    shapes = Shapes(v["in.x"].shape[1], features.shape[2], 600, 1998, 30)
    denoiser = v.load("model.", Denoiser(settings.model, shapes), UNUSED).eval()
    return v, settings, denoiser, features, keyframes


@pytest.mark.parametrize("part", ["body", "face"])
def test_denoiser(part):
    v, _, denoiser, *given = denoiser_case(part)

    def predict(*keep):
        return denoiser(v.motion("in.x"), v["in.t"], denoiser.conditions(*given, *keep))

    v.expect("out.cond", predict(YES, YES))
    v.expect("out.uncond", predict(NO, NO))
    scale = v["in.guidance_scale"][:, None, None]
    v.expect("out.guided", predict(NO, NO).lerp(predict(YES, YES), scale))
    if part == "body":
        v.expect("out.mixed", predict(v["in.keep_audio"], v["in.keep_keyframes"]))


@pytest.mark.parametrize(("part", "tolerance"), [("body", 1e-4), ("face", 5e-3)])
def test_guided_ddim_sample(part, tolerance):
    v, settings, denoiser, features, keyframes = denoiser_case(part)
    noise, samples = v.motion("in.x"), []
    (frames, channels), (tokens, width) = noise.shape[1:], features.shape[1:]
    denoiser.shapes = Shapes(channels, width, frames, tokens, 30)
    for n, scale in enumerate(v["in.guidance_scale"].tolist()):
        sampling = {"respacing": "ddim5", "guidance": scale}
        chosen = DiffusionSettings(model=settings.model, sampling=sampling)
        sampler = MotionSampler({"generator": denoiser, "statistics": None}, chosen, {"fps": 30})
        samples.append(sampler.denoise(noise[n], [0], features[n], keyframes[n]))
    v.expect_motion("out.ddim5_sample", torch.stack(samples), tolerance)


@pytest.mark.parametrize(
    ("name", "respacing"),
    [
        *(("cosine", ""), ("linear", "all"), ("cosine_10_15_20", "10,15,20")),
        *(("cosine_ddim500", "ddim500"), ("cosine_ddim100", "ddim100")),
    ],
)
def test_schedules(name, respacing):
    steps = diffusion.kept_steps(respacing)
    shares = torch.from_numpy(diffusion.signal_shares(name.partition("_")[0])[steps])
    earlier = F.pad(shares, (1, -1), value=1.0)
    betas = 1 - shares / earlier
    tables = {
        "timestep_map": torch.tensor(steps),
        "alphas_cumprod": shares,
        "betas": betas,
        "posterior_variance": betas * (1 - earlier) / (1 - shares),
        "posterior_mean_coef1": betas * earlier.sqrt() / (1 - shares),
        "posterior_mean_coef2": (1 - earlier) * (1 - betas).sqrt() / (1 - shares),
    }
    Case("schedules", 1e-9).expect_all(f"out.{name}.", tables)


def test_ddim_step():
    v, steps = Case("ddim_step"), np.array(diffusion.kept_steps("ddim500"))
    shares = np.append(diffusion.signal_shares("cosine")[steps], 1)
    predicted = v["in.pred_uncond"].lerp(v["in.pred_cond"], v["in.guidance_scale"][:, None, None])
    v.expect("out.model_timestep", torch.from_numpy(steps)[v["in.index"]])
    v.expect_motion("out.pred_xstart", predicted)
    # The original rounds the next share to float32, which matters next to the last step.
    rows = [
        diffusion.ddim_step(x, x0, shares[n], float(np.float32(shares[n - 1])))
        for x, x0, n in zip(v.motion("in.x"), predicted, v["in.index"].tolist(), strict=True)
    ]
    v.expect_motion("out.x_prev", torch.stack(rows))


def test_masked_losses():
    v = Case("masked_loss", 1e-5)
    clean, prediction = v.motion("in.x0"), v["in.prediction"].requires_grad_()
    v.expect_motion("out.x_t", diffusion.noised(clean, v.motion("in.noise"), v["in.t"], "cosine"))
    in_clip, residual = torch.arange(20) < v["in.lengths"][:, None], prediction - clean
    position = diffusion.masked_error(residual, in_clip & (v["in.valid"][..., 0] > 0))
    velocity = diffusion.masked_error(residual.diff(dim=1), in_clip[:, 1:])
    v.expect("out.rot_mse", position)
    v.expect("out.vel_mse", velocity)
    v.expect("out.loss", position + 2 * velocity)
    (position + 2 * velocity).mean().backward()
    v.expect("out.grad_prediction", prediction.grad)


def test_codebook():
    v, settings = Case("vqvae"), QuantizerSettings(width=16, codes=32, stages=4, revive_below=0)
    vq, poses = v.load("model.", PoseVQ(settings, 104), UNUSED), v["in.poses"]
    v.expect("out.latent", vq.latents(poses))
    v.expect("out.codes", vq.encode(poses))
    v.expect("out.recon", vq.decode(v["out.codes"]))
    v.expect("out.perplexity", perplexity(v["out.codes"][..., -1], 32))

    def loss(micro):
        return vq.losses(poses[micro.index, None], torch.ones(1, 20, dtype=torch.bool))[0]

    # As three micro-batches, whose reports must add up to the original's one update.
    stepper = Stepper(RunSettings(batch=3, micro_batch=1), {"vq": vq})
    v.expect_all("out.train.grad.", stepper.gradients(loss, vq), 1e-6)
    v.expect_all("out.train.after.", vq.state_dict())
    logged = {key: torch.tensor(value) for key, value in stepper.progress.take_means().items()}
    v.expect("out.train.recon_loss", logged["test/reconstruction"])
    v.expect("out.train.commit_loss", logged["test/commitment"] / 0.02)
    v.expect(
        "out.train.loss", sum(value for key, value in logged.items() if key != "test/grad_norm")
    )


def test_guide():
    v, settings = Case("guide_transformer"), GuideNetworkSettings(width=16, audio_blocks=1, **SMALL)
    guide = v.load("model.", GuideTransformer(settings, Shapes(0, 256, 600, 45, 30), 32), UNUSED)
    heard, deaf = (
        guide.eval()(v["in.targets"][:, :-1], guide.listen(v["in.audio_features"], keep))
        for keep in (YES, NO)
    )
    v.expect("out.logits_cond", heard)
    v.expect("out.logits_uncond", deaf)
    v.expect("out.loss", F.cross_entropy(heard.mT, v["in.targets"], label_smoothing=0.1))


@pytest.mark.parametrize(
    ("name", "preset", "channels", "features", "count"),
    [
        ("audio2motion", "face", 256, 2038, 49_104_128),
        ("audio2motion", "body", 104, 1024, 13_405_208),
        # The original also stores a layer from 104 to 64 channels, which it never uses.
        ("audio2motion.vq", "body", 104, 0, 86_248 - 105 * 64),
        ("audio2motion.guide", "body", 104, 1024, 40_289_600),
    ],
)
def test_published_parameter_counts(name, preset, channels, features, count):
    trainer = pkgutil.resolve_name(TRAINERS[name])
    settings = layers.validate(trainer.schema, trainer.presets().layer(preset))
    facts = {"channel_names": [""] * channels, "feature_width": features, "fps": 30}
    with torch.device("meta"):
        network = trainer.networks(settings, facts)["generator"]
    assert sum(parameter.numel() for parameter in network.parameters()) == count
