"""The keys that IC-GAN's configs have besides StyleGAN2's."""

from anyrank import Layer
from common.foreign.configs import FlatConfig
from trainers.icgan.original_config import instance_settings


def settings_for_instances(get: FlatConfig) -> Layer:
    for key in ("hidden_dim_h", "hidden_dim_c"):
        get.choice(key, {"default": None})
    return {k: v for k, v in instance_settings(get).items() if k != "features.embedding"}
