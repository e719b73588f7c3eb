"""BigGAN's test vectors, and checkpoints as its original writes them."""

from types import SimpleNamespace

import numpy as np
import torch

from tests.support.vectors import Vector
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes
from trainers.biggan.settings import BigGANSettings
from trainers.biggan.trainer import BigGAN

CASES = {
    "class32": SimpleNamespace(
        tolerance=2e-4,
        shapes=Shapes(32, 3, 10),
        settings=BigGANSettings(
            batch=4,
            micro_batch=4,
            generator={"width": 4, "latent": 16, "embedding": 8},
            discriminator={"width": 4},
            g_optimizer={"lr": 1e-3, "ortho": 0.01},
            d_optimizer={"lr": 2e-3},
            d_steps=2,
            ema={"decay": 0.9, "start": 0},
        ),
    ),
    # Its whole iteration is not comparable: there, spectral norm iterates for each micro-batch.
    "instance_class64_attn": SimpleNamespace(
        tolerance=1e-3,
        shapes=Shapes(64, 3, 7, features=2048, feature_embedding=10),
        settings=BigGANSettings(
            batch=4,
            micro_batch=4,
            data={"resolution": 64},
            generator={"width": 4, "latent": 20, "embedding": 6, "attention": [32]},
            discriminator={"width": 4, "attention": [16, 8]},
        ),
    ),
}


class Case(Vector):
    def __init__(self, name):
        super().__init__(f"biggan/{name}")
        vars(self).update(vars(CASES[name]))
        self.G = Generator(self.settings.generator, self.shapes)
        self.D = Discriminator(self.settings.discriminator, self.shapes)
        self.G.load_state_dict(self.under("G."))
        self.D.load_state_dict(self.under("D."))
        self.fake = (self["in.y_fake"], self.tensors.get("in.feat_fake"))
        self.real = (self["in.y_real"], self.tensors.get("in.feat_real"))

    def expect(self, key, actual, tolerance=None):
        """Stricter than the others, with no allowance for values near 0."""
        assert actual.shape == self[key].shape
        assert (actual - self[key]).abs().max() <= self.tolerance * self[key].abs().max(), key

    def biggan(self, draws):
        data = SimpleNamespace(facts={"channels": 3, "classes": range(self.shapes.classes)})
        trainer = BigGAN(self.settings, data, torch.device("cpu"))
        for network, source in ((trainer.G, self.G), (trainer.G_ema, self.G), (trainer.D, self.D)):
            network.load_state_dict(source.state_dict())
        trainer.draw = lambda count: next(draws)
        return trainer


SMALL = {"G_ch": 4, "D_ch": 4, "hier": True, "G_shared": True, "batch_size": 2, "ema": True}


CONFIGS = {
    "class32": SMALL | {"dataset": "C10", "dim_z": 16, "shared_dim": 8, "num_D_steps": 1},
    "instance_class64_attn": SMALL
    | {"class_cond": True, "instance_cond": True, "G_attn": "32", "D_attn": "16_8", "dim_z": 20}
    | {"shared_dim": 6, "G_shared_feat": True, "shared_dim_feat": 10, "k_nn": 2}
    | {"test_every": 5000, "which_best": "IS"},
}


def write_original(folder, name, prefix="", ending="", step=7, old_format=False, **config):
    """A folder as the original leaves it, with the weights of a test vector."""
    vector = Case(name)
    files = {"G_ema": vector.G.state_dict()}
    for net, network in {"G": vector.G, "D": vector.D}.items():
        files[net] = {prefix + key: value for key, value in network.state_dict().items()}
        twins = [parameter.detach().clone() for parameter in network.parameters()]
        for twin in twins:
            twin.grad = twin.clone()
        optimizer = torch.optim.Adam(twins, betas=(0.0, 0.999))
        optimizer.step()
        files[f"{net}_optim"] = optimizer.state_dict()
    config = CONFIGS[name] | {"G_activation": torch.nn.ReLU(inplace=True)} | config
    files["state_dict"] = {"itr": step, "best_FID": np.float64(9.5), "config": config}
    folder.mkdir(exist_ok=True)
    for file, content in files.items():
        torch.save(
            content, folder / f"{file}{ending}.pth", _use_new_zipfile_serialization=not old_format
        )
    return vector
