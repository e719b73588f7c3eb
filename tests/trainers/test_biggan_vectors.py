"""Our networks, losses and step against numbers that the original computed."""

from types import SimpleNamespace

import pytest
import torch

from common.pictures import diffaugment
from common.pictures.data.dataset import PictureBatch
from tests.support.biggan import CASES, Case
from tests.support.steps import Stepper


@pytest.fixture(params=CASES)
def vector(request):
    return Case(request.param)


def test_eval_mode(vector):
    G, D = vector.G.eval(), vector.D.eval()
    vector.expect("out.eval.G", G(vector["in.z"], *vector.fake))
    vector.expect("out.eval.D_real", D(vector["in.x"], *vector.real))
    vector.expect("out.eval.D_fake", D(vector["out.eval.G"], *vector.fake))


def test_train_mode_and_the_buffers_after_it(vector):
    def forward(micro):
        vector.expect("out.train.G", vector.G(vector["in.z"], *vector.fake))
        vector.expect("out.train.D_real", vector.D(vector["in.x"], *vector.real))

    Stepper(vector.settings, {"G": vector.G, "D": vector.D}).step().gather("forward", forward)
    vector.expect_all("out.train.after.G.", vector.G.state_dict())
    vector.expect_all("out.train.after.D.", vector.D.state_dict())


def test_discriminator_loss_and_gradients(vector):
    def loss(micro):
        fakes = vector.G(vector["in.z"], *vector.fake)
        fake, real = vector.D(fakes, *vector.fake), vector.D(vector["in.x"], *vector.real)
        terms = {"loss_fake": (1 + fake).relu().mean(), "loss_real": (1 - real).relu().mean()}
        for name, value in {"D_fake": fake, "D_real": real, **terms}.items():
            vector.expect(f"out.dloss.{name}", value)
        return terms

    stepper = Stepper(vector.settings, {"G": vector.G, "D": vector.D})
    vector.expect_all("out.dloss.grad.D.", stepper.gradients(loss, vector.D))


def test_generator_loss_and_gradients(vector):
    def loss(micro):
        scores = vector.D(vector.G(vector["in.z"], *vector.fake), *vector.fake)
        vector.expect("out.gloss.D_fake", scores)
        vector.expect("out.gloss.loss", -scores.mean())
        return -scores.mean()

    stepper = Stepper(vector.settings, {"G": vector.G, "D": vector.D})
    vector.expect_all("out.gloss.grad.G.", stepper.gradients(loss, vector.G))


def test_the_trainers_own_losses():
    vector = Case("class32")
    trainer = vector.biggan(iter([(vector["in.z"], vector["in.y_fake"])] * 2))
    micro = SimpleNamespace(
        size=4, data=SimpleNamespace(images=vector["in.x"], labels=vector["in.y_real"])
    )
    for name, value in trainer.d_loss(micro).items():
        vector.expect(f"out.dloss.loss_{name}", value)
    vector.expect("out.gloss.loss", trainer.g_loss(micro))


def test_a_whole_step_with_two_d_updates_ortho_and_averaging():
    vector = Case("class32")
    trainer = vector.biggan(zip(vector["in.step.z"], vector["in.step.y_fake"], strict=True))
    reals = zip(vector["in.step.x_uint8"].chunk(2), vector["in.step.y_real"].chunk(2), strict=True)
    stepper = Stepper(vector.settings, trainer.state())
    trainer.step(stepper.step([{0: PictureBatch(*real)} for real in reals]))
    vector.expect("out.step.G_loss", torch.tensor(stepper.progress.take_means()["G/loss"]))
    for name in ("G", "D", "G_ema"):
        vector.expect_all(f"out.step.after.{name}.", getattr(trainer, name).state_dict())


def test_diffaugment():
    vector = Case("class32")
    x, draws = vector["in.x"], vector.under("in.aug.")
    strengths = [draws[f"u_{name}"] for name in ("brightness", "saturation", "contrast")]
    vector.expect("out.aug.color", diffaugment.recolor(x, *strengths))
    vector.expect(
        "out.aug.translation", diffaugment.translate(x, draws["shift_row"], draws["shift_col"])
    )
    vector.expect("out.aug.cutout", diffaugment.cut_out(x, draws["cut_row"], draws["cut_col"], 16))
