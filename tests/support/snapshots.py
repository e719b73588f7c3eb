"""Pickles with the structure of the originals' snapshots, written without any of their code."""

import pickle
import sys
import types
import typing
from collections import OrderedDict, defaultdict
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from tests.support.vectors import Vector

# If a reader ever ran the embedded source, the test would end here.
SOURCE = "raise SystemExit('the source in the snapshot was run')"


def _named(thing, path):
    thing.__module__, _, thing.__name__ = path.rpartition(".")
    thing.__qualname__ = thing.__name__
    return thing


reconstruct = _named(lambda meta: None, "torch_utils.persistence._reconstruct_persistent_obj")
EasyDict = _named(type("", (dict,), {}), "dnnlib.util.EasyDict")
Identity = _named(type("", (torch.nn.Module,), {}), "training.diffusion.Identity")
TensorFlowNetwork = _named(type("", (), {}), "dnnlib.tflib.network.Network")
DictConfig = _named(type("", (), {}), "omegaconf.dictconfig.DictConfig")
ListConfig = _named(type("", (), {}), "omegaconf.listconfig.ListConfig")
AnyNode = _named(type("", (), {}), "omegaconf.nodes.AnyNode")


def as_hydra(value, parent=None):
    """StyleNeRF's arguments are such trees, whose nodes also point back up."""
    node = {dict: DictConfig, list: ListConfig}.get(type(value), AnyNode)()
    node._parent, node._metadata = parent, [typing.Any, dict, defaultdict(dict)]
    if isinstance(value, dict):
        node._content = {key: as_hydra(entry, node) for key, entry in value.items()}
    elif isinstance(value, list):
        node._content = [as_hydra(entry, node) for entry in value]
    else:
        node._val = value
    return node


class Persistent:
    """Pickles as a module of the originals does. `modules` are children to take as they are."""

    def __init__(self, weights, arguments=None, name="Layer", modules=None, **attributes):
        own = {key: tensor for key, tensor in weights.items() if "." not in key}
        is_parameter = {key: key.endswith(("weight", "bias", "strength")) for key in own}
        children = {key.partition(".")[0] for key in weights} - own.keys()
        self.name = name
        self.state = {
            "_parameters": {k: torch.nn.Parameter(t) for k, t in own.items() if is_parameter[k]},
            "_buffers": OrderedDict((k, t) for k, t in own.items() if not is_parameter[k]),
            "_modules": {child: Persistent(under(f"{child}.", weights)) for child in children}
            | {"absent": None, **(modules or {})},
            "_non_persistent_buffers_set": set(),
            "_init_kwargs": EasyDict(arguments or {}),
            "weight_gain": 1 / np.sqrt(9),
            **attributes,
        }

    def __reduce__(self):
        meta = {"type": "class", "version": 6, "module_src": SOURCE}
        return reconstruct, (meta | {"class_name": self.name, "state": self.state},)


def under(prefix, weights):
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}


@contextmanager
def _importable(*things):
    modules = {}
    for thing in things:
        parts = thing.__module__.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            module = modules.setdefault(name, types.ModuleType(name))
        setattr(module, thing.__name__, thing)
    with mock.patch.dict(sys.modules, modules):
        yield


def write_snapshot(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with _importable(
        reconstruct, EasyDict, Identity, TensorFlowNetwork, DictConfig, ListConfig, AnyNode
    ):
        path.write_bytes(pickle.dumps(contents))
    return path


PLAIN = Vector("stylegan2/uncond32_resnet")


WIDTHS = {"channel_base": 256, "channel_max": 24, "conv_clamp": 256, "num_fp16_res": 0}


BGC = "xflip rotate90 xint scale rotate aniso xfrac brightness contrast lumaflip hue saturation"


def plain(vector=PLAIN, classes=0, depth=8, widths=WIDTHS, **of_d):
    shapes = {"c_dim": classes, "img_resolution": 32, "img_channels": 3}
    of_g = {"z_dim": 24, "w_dim": 32, "mapping_kwargs": EasyDict(num_layers=depth)}
    G = Persistent(vector.under("G."), shapes | of_g | {"synthesis_kwargs": EasyDict(widths)})
    of_d = {"epilogue_kwargs": EasyDict(mbstd_group_size=4), **of_d}
    pipe = Persistent({"p": torch.tensor(0.25)}, dict.fromkeys(BGC.split()[:7], 1))
    return {
        "training_set_kwargs": {"path": "/their/data.zip", "xflip": True},
        "G": G,
        "D": Persistent(vector.under("D."), shapes | widths | of_d),
        "G_ema": G,
        "augment_pipe": pipe,
    }
