"""audio2photoreal's checkpoints, as weights to start from. Nothing in them is ever run."""

import re
from pathlib import Path

import torch

from anyrank import Refusal, Tensors
from common.foreign.pickled_modules import read_torch_archive

_FILE = re.compile(r"model[0-9]{9}\.pt|net_(last|best|iter[0-9]+)\.pth|iter-[0-9]{7}\.pt")
# The frozen encoders, constants, and a layer that the codebook never used.
_NEEDLESS = re.compile(
    r"(audio_model|lip_model|audio_resampler)\..*|.*rotary\.freqs|.*project_mean_shape.*"
)


def read_weights(path: Path) -> Tensors | None:
    """Under the name of the part that they are for."""
    if not (path.is_file() and path.suffix in (".pt", ".pth")):
        return None
    stored = read_torch_archive(path)
    kinds = {"net": "vq", "model_state_dict": "guide", None: "denoiser"}
    entry = next(
        key for key in kinds if key is None or (isinstance(stored, dict) and key in stored)
    )
    weights = stored[entry] if entry else stored
    if not (isinstance(weights, dict) and weights and all(map(torch.is_tensor, weights.values()))):
        raise Refusal(
            f"{path} holds no model of audio2photoreal's.",
            "Name a model*.pt, net_*.pth or iter-*.pt file, or one of anyrank's runs.",
        )
    named = {str(key).removeprefix("module."): tensor for key, tensor in weights.items()}
    kept = {key: tensor for key, tensor in named.items() if not _NEEDLESS.fullmatch(key)}
    return {kinds[entry]: kept}


def explain_import(path: Path) -> None:
    files = [*path.iterdir(), *path.glob("checkpoints/*")] if path.is_dir() else [path]
    if any(_FILE.fullmatch(file.name) for file in files):
        raise Refusal(
            f"{path} is of audio2photoreal, whose models need encoders that anyrank does not have.",
            "Give the file to an audio2motion trainer with --init-from, which takes its weights.",
        )
