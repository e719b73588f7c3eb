"""The settings that build a StyleNeRF snapshot's networks. Widths are read off its weights."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from anyrank import Layer
from trainers.stylegan2.importing import arguments_of, shared_settings, unsupported
from trainers.stylegan2.snapshots import Snapshot

_NAMES = {
    "resolution_vol": "generator.rendered",
    "upsample_mode": "generator.upsampling",
    "z_dim_bg": "generator.background_latent",
    "n_reg_samples": "nerf_path.grid",
    "range_u": "camera.yaw",
    "range_v": "camera.polar",
    "fov": "camera.fov",
    "depth_range": "camera.depth",
    "bg_start": "camera.background_start",
    "n_ray_samples": "rendering.samples",
    "n_bg_samples": "rendering.background_samples",
}
# Choices that leave no trace in the weights, and that ours never vary.
_ONLY_VALUES = {
    **dict.fromkeys(["hierarchical", "inverse_sphere", "no_bbox", "angular_camera"], True),
    **dict.fromkeys(["abs_sigma", "no_background", "dists_normalized", "ray_align_corner"], False),
    **dict.fromkeys(["no_residual_img", "shared_rgb_style", "use_viewdirs"], False),
    "positional_encoding": "normal",
    "downscale_p_by": 1,
    "depth_transform": None,
    "range_radius": [1, 1],
}
_FIELD = "synthesis.fg_nerf."
_BACKGROUND = "synthesis.bg_nerf."


def snapshot_settings(snapshot: Snapshot) -> Layer:
    G, weights = arguments_of(snapshot, "G", _ONLY_VALUES), snapshot.weights()["G_ema"]
    _require_known(snapshot, G, weights)
    layer = shared_settings(snapshot) | {"discriminator.architecture": "orig"}
    layer |= {ours: G[name] for name, ours in _NAMES.items() if G.get(name) is not None}
    # The original's mark for a model that was trained without growing.
    if snapshot.generator.state_dict()["synthesis.alpha"] < 0:
        layer["rendering.samples"] = 20
    layer["camera.distribution"] = "normal" if G.get("gaussian_camera") else "uniform"
    width, encoding = weights[_FIELD + "fc_in.weight"].shape[:2]
    background, inputs = weights[_BACKGROUND + "fc_in.weight"].shape[:2]
    layer |= _widths("generator", weights, r"synthesis\.b([0-9]+)\.conv1\.bias")
    layer |= _widths("discriminator", snapshot.weights().get("D", {}), r"b([0-9]+)\.fromrgb\.bias")
    network = {
        "frequencies": encoding // 6,
        "features": len(weights[_FIELD + "feat_out.bias"]),
        "field_width": width,
        "field_layers": _depth(weights, _FIELD),
        "background_width": background,
        "background_layers": _depth(weights, _BACKGROUND),
        "background_latent": inputs - encoding // 6 * 8,
        "clamp": G.get("conv_clamp"),
    }
    return layer | {f"generator.{name}": value for name, value in network.items()}


def _require_known(snapshot: Snapshot, G: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    D, rendered = arguments_of(snapshot, "D"), G.get("resolution_vol")
    mode, start = G.get("upsample_mode"), G.get("resolution_start") or rendered
    differences = {
        f"its upsample_mode is {mode}": mode not in ("nn_cat", "pixelshuffle"),
        f"it starts at {start} px but renders at {rendered}": start != rendered,
        f"D's architecture is {D.get('architecture')}": D.get("architecture", "skip") != "skip",
        "it has no background field": _BACKGROUND + "fc_in.weight" not in weights,
        "its background is modulated": _BACKGROUND + "fc_in.affine.weight" in weights,
        "its foreground is not modulated": _FIELD + "fc_in.affine.weight" not in weights,
    }
    if found := [difference for difference, holds in differences.items() if holds]:
        raise unsupported(snapshot, found)


def _widths(section: str, weights: Mapping[str, Tensor], pattern: str) -> Layer:
    """`pattern` finds a bias at each resolution."""
    matches = filter(None, (re.fullmatch(pattern, key) for key in weights))
    widths = {int(found[1]): len(weights[found[0]]) for found in matches} or {32: 512}
    base = max(side * width for side, width in widths.items())
    return {f"{section}.channel_base": base, f"{section}.channel_max": max(widths.values())}


def _depth(weights: Mapping[str, Tensor], prefix: str) -> int:
    return 1 + len({key.split(".")[3] for key in weights if key.startswith(prefix + "blocks.")})
