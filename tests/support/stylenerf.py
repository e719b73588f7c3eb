"""StyleNeRF's settings, from a preset."""

from common.settings import layers
from trainers.stylenerf.trainer import StyleNeRF


def settings_of(preset, changes=None):
    changes = layers.flatten(StyleNeRF.schema, changes or {}, "the test")
    return layers.validate(StyleNeRF.schema, StyleNeRF.presets().layer(preset) | changes)
