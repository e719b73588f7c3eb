"""The flat JSON configs of BigGAN-PyTorch and IC-GAN, as our settings."""

import re
from collections.abc import Callable, Container
from typing import Any

from anyrank import Layer, Refusal
from common.foreign.configs import FlatConfig, is_for_stylegan2

_HALLMARKS = re.compile(r"[GD]_(ch|lr|attn)|dim_z|num_D_steps|(class|instance)_cond|hier")
_BIGGANS_OWN = {"G_ch", "G_lr", "dim_z", "generator"}
_NORMS = {"bn": "batch", "in": "instance", "gn": "group", "nonorm": "none"}
_INITS = {"ortho": "ortho", "N02": "N02", "xavier": "xavier", "glorot": "xavier"}
_RELUS = ("relu", "inplace_relu", "ir")
_HINTS = {
    "data_root": "use --data",
    "dataset": "use --data",
    "which_dataset": "use --data",
    "experiment_name": "use --run-dir",
    "weights_root": "use --run-dir",
    "load_weights": "use `anyrank import`",
    "split_D": "D always sees fakes and reals in one pass",
    "cross_replica": "it did nothing there either; see sync_batch_norm",
    "deterministic_run": "see --deterministic",
    "parallel": "batch_size is now one micro-batch, so set --micro-batch to one GPU's share",
    "G_fp16": "see precision",
    "D_fp16": "see precision",
}


class Original(FlatConfig):
    @property
    def is_brocks(self) -> bool:
        """BigGAN-PyTorch always has classes, names its data set, and counts intervals in steps."""
        return "dataset" in self.values and "class_cond" not in self.values


def translate(
    values: dict[str, Any],
    instances: Callable[[Original], Layer] | None = None,
    own: Container[str] = (),
) -> tuple[Layer, list[str]]:
    """Absent keys take the original's defaults, so nothing of a preset shows through.

    A config of our own, whose keys are among `own`, comes back as it is.
    """
    if (
        is_for_stylegan2({k: v for k, v in values.items() if k not in own})
        and not _BIGGANS_OWN & values.keys()
    ):
        trainer = "icgan_stylegan2" if values.get("instance_cond") else "stylegan2"
        raise Refusal("This config is for a StyleGAN2, not a BigGAN.", f"Use trainers.{trainer}.")
    if not any(_HALLMARKS.fullmatch(str(key)) for key in values):
        return values, []
    get = Original(values)
    get.require_trainer(instances is not None, "biggan", "icgan")
    layer = _networks(get) | _training(get) | _classes(get) | _schedule(get)
    layer |= instances(get) if instances else {}
    return layer, get.notices_with(_HINTS)


def _networks(get: Original) -> Layer:
    digits = re.match(r"I(\d+)", str(get.values.get("dataset")))
    resolution = get("resolution", (int(digits[1]) if digits else 32) if get.is_brocks else 64)
    latent, shared = get("dim_z", 128 if get.is_brocks else 120), get("G_shared", not get.is_brocks)
    architecture = get.choice("model", {"BigGAN": "plain", "BigGANdeep": "deep"})
    if architecture == "deep":
        get.choice("G_depth", {"2": None})
    layer = {
        "generator.architecture": architecture,
        "discriminator.architecture": architecture,
        "discriminator.depth": get("D_depth", 2) if architecture == "deep" else 2,
        "data.resolution": resolution,
        "data.channels": 3,
        "generator.latent": latent,
        "generator.hierarchical": get("hier"),
        "generator.shared_embedding": shared,
        "generator.embedding": get("shared_dim", 0) or latent,
        "generator.norm": get.choice("norm_style", _NORMS),
        "generator.norm_eps": get("BN_eps", 1e-5),
        "discriminator.wide": get("D_wide", True),
        "discriminator.pooling_blocks": None,
    }
    tags = {"G": range(8, resolution + 1), "D": [16] if resolution == 32 else range(4, resolution)}
    for net, section in (("G", "generator"), ("D", "discriminator")):
        get.choice(f"{net}_nl", dict.fromkeys(_RELUS))
        attention = map(int, re.findall(r"\d+", str(get(f"{net}_attn", "64"))))
        layer |= {
            f"{section}.width": get(f"{net}_ch", 64),
            f"{section}.multipliers": [],
            f"{section}.attention": [tag for tag in attention if tag in tags[net]],
            f"{section}.spectral_norm": get(f"{net}_param", "SN") == "SN",
            f"{section}.spectral_iterations": get(f"num_{net}_SV_itrs", 1),
            f"{section}.spectral_eps": get("SN_eps", 1e-8 if get.is_brocks else 1e-6),
            f"{section}.init": get.choice(f"{net}_init", _INITS),
        }
    return layer


def _training(get: Original) -> Layer:
    micro_batch, accumulations = get("batch_size", 64), get("num_D_accumulations", 1)
    # IC-GAN multiplies batch_size for its loader before it saves the config.
    of_g, d_steps = get("G_batch_size", 0), get("num_D_steps", 2)
    if not get.is_brocks and micro_batch == of_g * accumulations * d_steps:
        micro_batch = of_g
    elif of_g not in (0, micro_batch):
        get.notices.append("Notice: G takes the same batch as D, whatever G_batch_size says.")
    if get("num_G_accumulations", 1) != accumulations:
        get.notices.append(
            "Notice: G takes the same batch as D, whatever num_G_accumulations says."
        )
    policies = get("DiffAugment", "")
    standing = get("num_standing_accumulations", 16)
    decay = get("ema_decay", 0.9999)
    layer = {
        "batch": micro_batch * accumulations * get("n_nodes", 1) * get("n_gpus_per_node", 1),
        "micro_batch": micro_batch,
        "seed": get("seed", 0),
        "d_steps": d_steps,
        "data.mirror": get("hflips"),
        "augment": policies if get("DA") else [],
        "ema.decay": decay if get("ema") else 0,
        "ema.start": get("ema_start", 0 if get.is_brocks else 20000),
        "standing_batches": standing if get("accumulate_stats") else 0,
    }
    for net, rate in (("G", 5e-5), ("D", 2e-4)):
        layer[f"{net.lower()}_optimizer"] = {
            "lr": get(f"{net}_lr", rate),
            "beta1": get(f"{net}_B1", 0.0),
            "beta2": get(f"{net}_B2", 0.999),
            "eps": get("adam_eps", 1e-8 if get.is_brocks else 1e-6),
            "ortho": get(f"{net}_ortho", 0.0),
        }
    return layer


def _classes(get: Original) -> Layer:
    tempered, as_data, constant = map(
        get, ("custom_distrib_gen", "longtail_gen", "constant_conditioning")
    )
    return {
        "conditional": get("class_cond", get.is_brocks) and not constant,
        "classes.real": ("tempered" if tempered else "balanced")
        if get("use_balanced_sampler")
        else "data",
        "classes.fake": "data" if as_data else "tempered" if tempered else "balanced",
        "classes.temperature": get("longtail_temperature", 1.0),
    }


def _schedule(get: Original) -> Layer:
    unit = "steps" if get.is_brocks else "epochs"
    layer = {
        "steps": f"{get('num_epochs', 100)} epochs",
        "save_every": f"{get('save_every', 2000)} {unit}",
        "preview_every": 1000,
        "scores.count": get("num_inception_images", 50000),
    }
    if "test_every" in get.values:
        layer["scores.every"] = f"{get('test_every', 5000)} {unit}"
        layer["scores.patience"] = get("es_patience", 0 if get.is_brocks else 50)
        layer["scores.stop_on_divergence"] = get("stop_when_diverge")
        if "which_best" not in get.values:
            get.notices.append("Notice: without which_best, the best checkpoint is by FID, not IS.")
        layer["scores.best_by"] = get.choice("which_best", {"FID": "fd", "IS": "is"})
    return layer
