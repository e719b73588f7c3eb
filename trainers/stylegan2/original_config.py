"""The flat JSON configs of IC-GAN's StyleGAN2 backbone, as our settings."""

import math
from collections.abc import Callable
from typing import Any

from anyrank import Layer, RunSettings
from common.foreign.configs import FlatConfig, is_for_stylegan2

_KIMG_IN_A_TICK = 4
_HINTS = {"data": "use --data", "data_root": "use --data", "exp_name": "use --run-dir"}
_HINTS |= {"outdir": "use --run-dir", "resume": "use --init-from", "slurm": "see slurm/train.sh"}


def translate(
    values: dict[str, Any],
    schema: type[RunSettings],
    instances: Callable[[FlatConfig], Layer] | None = None,
) -> tuple[Layer, list[str]]:
    """Nothing of a preset shows through. A config of our own comes back as it is."""
    if not is_for_stylegan2({k: v for k, v in values.items() if k not in schema.model_fields}):
        return values, []
    get = FlatConfig(values)
    get.require_trainer(instances is not None, "stylegan2", "icgan_stylegan2")
    get.choice("cfg", {"auto": None})
    layer = _training(get) | _augmentation(get) | _schedule(get)
    return layer | (instances(get) if instances else {}), get.notices_with(_HINTS)


def _training(get: FlatConfig) -> Layer:
    side, gpus = max(1, get("resolution", 256)), max(1, get("gpus", 1) * get("nodes", 1))
    batch = get("batch", 0) or max(min(gpus * min(4096 // side, 32), 64), gpus)
    widths = {"channel_base": "auto", "channel_max": 512, "clamp": 256}
    rate = {"lr": get("lrate", 0.0) or "auto"}
    return {
        "batch": batch,
        "micro_batch": max(1, batch // gpus),
        "seed": get("seed", 0),
        "precision": "fp32" if get("fp32") else "fp16",
        "conditional": get("class_cond"),
        "data": {"resolution": side, "channels": 3, "mirror": get("mirror")},
        "generator": widths | {"latent": 512, "w_width": 512, "mapping_layers": 2},
        "discriminator": widths | {"label_layers": 8, "freeze": get("freezed", 0)},
        "g_optimizer": rate,
        "d_optimizer": rate,
        "r1": {"gamma": get("gamma", "auto"), "interval": 16},
        "path_length.weight": 2,
        "style_mixing": 0.9,
        "ema": {"kimg": "auto", "ramp": 0.05},
    }


def _augmentation(get: FlatConfig) -> Layer:
    control = get.choice("aug", {"ada": "adaptive", "fixed": "fixed", "noaug": None})
    pipeline = get("augpipe", "bgc")
    strength = {"p": get("p", 0.0), "target": get("target", 0.6), "kimg": None}
    return {
        "augment": pipeline if control else "none",
        "strength": strength | {"control": control or "adaptive"},
    }


def _schedule(get: FlatConfig) -> Layer:
    interval = _KIMG_IN_A_TICK * max(1, get("snap", 50))
    layer: Layer = {"steps": f"{get('kimg', 25000)} kimg", "log_every": f"{_KIMG_IN_A_TICK} kimg"}
    layer |= dict.fromkeys(("save_every", "preview_every"), f"{interval} kimg")
    if pictures := get("es_patience", 0):
        patience = math.ceil(pictures / (1000 * interval))
        layer["scores"] = {"every": f"{interval} kimg", "patience": patience}
    return layer
