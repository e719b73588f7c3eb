"""From a snapshot of ProjectedGAN or Diffusion-ProjectedGAN to our settings and parts."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from anyrank import Layer, Refusal, Tensors
from trainers.stylegan2.snapshots import Snapshot

_PRETRAINED = "feature_network.pretrained."
# The original cuts EfficientNet into four parts, and numbers the stages anew in each.
_STAGES = {"layer0.0": "conv_stem", "layer0.1": "bn1"} | {
    f"layer{place}": f"blocks.{stage}"
    for stage, place in enumerate(("0.3", "0.4", "1.0", "2.0", "2.1", "3.0", "3.1"))
}


def is_projected(snapshot: Snapshot) -> bool:
    weights = snapshot.weights()
    has_features = any(key.startswith(_PRETRAINED) for key in weights.get("D", {}))
    return has_features or "synthesis.to_big.bias" in weights["G"]


def attributes_of(snapshot: Snapshot) -> dict[str, Any]:
    if "synthesis.to_big.bias" not in snapshot.generator.state_dict():
        raise Refusal(
            f"{snapshot.path} is a ProjectedGAN with StyleGAN2's generator, which anyrank lacks.",
            "trainers.stylegan2 takes that generator with --init-from.",
        )
    return snapshot.generator.attributes


def settings_of(snapshot: Snapshot) -> Layer:
    given, parts = attributes_of(snapshot), parts_of(snapshot)
    G, D = parts["G"], parts["D"]
    latent, doubled = G["synthesis.init.init.0.weight_orig"].shape[:2]
    return {
        "data.resolution": given["img_resolution"],
        "data.channels": len(G["synthesis.to_big.bias"]),
        "data.mirror": bool(snapshot.data.get("xflip")),
        "conditional": "synthesis.embed.weight" in G,
        "generator.latent": latent,
        "generator.width": doubled // 32,
        "generator.lite": not any(re.search(r"feat_8\.(5|conv2)\.", key) for key in G),
        "discriminator.separable": any("depthwise" in key for key in D),
        "discriminator.widths": [len(D[f"mini_discs.0.main.{n}.main.1.bias"]) for n in range(4)],
        "features.mixing": len(parts["projector"]["scratch.layer0_ccm.bias"]),
        # The count of pictures may be unknown, and a ramp from 0 would wipe out the average.
        "ema.ramp": 0,
    }


def parts_of(snapshot: Snapshot) -> Tensors:
    """Without the blocks above its resolution, and the classes beyond its own."""
    given, weights = attributes_of(snapshot), snapshot.weights()
    classes = given.get("c_dim") or None

    def used(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sides = {key: re.search(r"\.(?:feat|se)_(\d+)\.", key) for key in tensors}
        kept = (
            k for k, side in sides.items() if not side or int(side[1]) <= given["img_resolution"]
        )
        return {k: tensors[k][:classes] if k.endswith("embed.weight") else tensors[k] for k in kept}

    def below(prefix: str) -> dict[str, Tensor]:
        of_d = weights.get("D", {}).items()
        return {key.removeprefix(prefix): t for key, t in of_d if key.startswith(prefix)}

    projector = {f"scratch.{key}": t for key, t in below("feature_network.scratch.").items()}
    for key, tensor in below(_PRETRAINED).items():
        part, place, rest = key.split(".", 2)
        if not rest.endswith("num_batches_tracked"):
            projector[f"pretrained.{_STAGES.get(f'{part}.{place}', part)}.{rest}"] = tensor
    generators = {name: used(weights[name]) for name in ("G", "G_ema")}
    return generators | {"D": used(below("discriminator.")), "projector": projector}
