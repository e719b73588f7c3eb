"""The checkpoint folders of BigGAN-PyTorch and IC-GAN. Nothing in them is ever run."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anyrank import ImportRequest, Layer, Refusal, Tensors
from common.foreign.pickles import read_torch_pickle
from common.foreign.weights import load_plain, read_weights
from common.settings.documents import read_document
from common.text import some_of
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes
from trainers.biggan.settings import BigGANSettings

_GENERATOR_FILE = re.compile(r"G(?:_ema)?(_(?!ema|optim).+)?\.pth")
_BUFFER = re.compile(r".*\.(u\d+|sv\d+|stored_mean|stored_var|accumulation_counter)")
# Further singular vectors, and the count behind standing statistics, change no output.
_NEEDLESS = re.compile(r".*\.((u|sv)[1-9]\d*|accumulation_counter)")
_PUBLISHED_FEATURES = 2048


class OriginalCheckpoint:
    """One copy in a folder: the files that share an ending such as `_best0`."""

    def __init__(self, folder: Path, ending: str, config: Path | None) -> None:
        self.folder = folder
        self.ending = ending
        record = _record(folder, ending)
        self.step = int(record.get("itr", 0))
        stored = record.get("config")
        if not (config or (isinstance(stored, dict) and "G_ch" in stored)):
            raise Refusal(
                f"{folder} has no state_dict{ending}.pth that says how the networks are built.",
                "Add --config with the JSON file that it was trained with.",
            )
        self.config: dict[str, Any] = read_document(config) if config else record["config"]
        self.has_instances = bool(self.config.get("instance_cond"))

    @classmethod
    def find(cls, request: ImportRequest) -> "OriginalCheckpoint | None":
        copy = _find_copy(request.path)
        return cls(*copy, request.config) if copy else None

    @property
    def evident_settings(self) -> Layer:
        """Scoring needs weights and real pictures, so is left for the user to turn on."""
        layer: Layer = {"scores.every": 0, "scores.patience": 0, "scores.stop_on_divergence": False}
        return layer | ({"features.extractor": "file"} if self.has_instances else {})

    def facts(self, settings: BigGANSettings) -> dict[str, Any]:
        weights = self._weights("G_ema") or self._weights("G")
        facts: dict[str, Any] = {"channels": 3, "bundled": False}
        table = weights.get("shared.weight", weights.get("blocks.0.0.bn1.gain.weight"))
        if settings.conditional and table is not None:
            facts["class_count"] = len(table)
        if self.has_instances:
            projection = weights.get("shared_feat.weight")
            facts["feature_size"] = (
                _PUBLISHED_FEATURES if projection is None else projection.shape[1]
            )
        return facts

    def tensors(self, settings: BigGANSettings, shapes: Shapes, notices: list[str]) -> Tensors:
        generator = Generator(settings.generator, shapes)
        networks = {
            "G": generator,
            "G_ema": generator,
            "D": Discriminator(settings.discriminator, shapes),
        }
        parts, read = {}, []
        for name, network in networks.items():
            if weights := self._weights(name):
                parts[name] = self._fitted(name, weights, network, not settings.conditional)
                read.append(self._file(name).name)
            if weights and self._file(f"{name}_optim").exists():
                if moments := self._moments(name, weights, parts[name]):
                    parts[f"{name}_optimizer"] = moments
                    read.append(self._file(f"{name}_optim").name)
                else:
                    notices.append(f"Notice: {name}'s optimiser does not fit, so starts afresh.")
        notices.append(f"Read {', '.join(read)}.")
        if "D" not in parts:
            notices.append("Notice: there is no D, so further training would start a new one.")
        return {"G": parts.get("G_ema", {}), "G_ema": parts.get("G", {})} | parts

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}{self.ending}.pth"

    def _weights(self, name: str) -> dict[str, Tensor]:
        return _weights_of(self._file(name))

    def _fitted(
        self, name: str, weights: dict[str, Tensor], network: nn.Module, one_class: bool
    ) -> dict[str, Tensor]:
        wanted, fitted = network.state_dict(), {}
        for key, ours in wanted.items():
            theirs = weights.get(key, ours.new_zeros(0))
            # The original keeps a thousand classes even where it uses only the first.
            if one_class and re.fullmatch(
                r"(shared|embed|.*\.bn\d\.(gain|bias))\.(weight|u0)", key
            ):
                theirs = (
                    theirs[:, : ours.shape[1]] if key == "embed.u0" and key in weights else theirs
                )
                theirs = theirs[:1] if len(ours) == 1 else theirs
            fitted[key] = theirs.contiguous().clone()
        misfits = [key for key in wanted if fitted[key].shape != wanted[key].shape]
        unused = ("shared.", "embed.") if one_class else ()
        extra = [k for k in weights if k not in wanted and not _NEEDLESS.fullmatch(k)]
        if misfits := misfits + [key for key in extra if not key.startswith(unused)]:
            raise Refusal(
                f"{self._file(name)} does not fit its config in {some_of(misfits)}.",
                "Give --config the JSON file that it was trained with.",
            )
        return fitted

    def _moments(
        self, name: str, weights: dict[str, Tensor], fitted: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Adam's state lists parameters by position, which is their order in the weights' file."""
        keys, moments = [key for key in weights if not _BUFFER.fullmatch(key)], {}
        try:
            stored = load_plain(self._file(f"{name}_optim"))
            handles = [handle for group in stored["param_groups"] for handle in group["params"]]
            for key, handle in zip(keys, handles, strict=True):
                if key in fitted and (state := stored["state"].get(handle)):
                    moments[f"{name}.{key}/step"] = torch.tensor(float(state["step"]))
                    for moment in ("exp_avg", "exp_avg_sq"):
                        if state[moment].shape != weights[key].shape:
                            return {}
                        rows = (
                            state[moment][: len(fitted[key])] if fitted[key].ndim else state[moment]
                        )
                        moments[f"{name}.{key}/{moment}"] = rows.float().contiguous().clone()
        except (KeyError, TypeError, ValueError, AttributeError):
            return {}
        return moments


def weights_in(path: Path) -> Tensors | None:
    """To start from, which needs no config."""
    if not (copy := _find_copy(path)):
        return None
    found = {name: _weights_of(copy[0] / f"{name}{copy[1]}.pth") for name in ("G", "G_ema", "D")}
    found = {
        "G": found["G"] or found["G_ema"],
        "G_ema": found["G_ema"] or found["G"],
        "D": found["D"],
    }
    return {n: {k: t for k, t in w.items() if not _NEEDLESS.fullmatch(k)} for n, w in found.items()}


def _find_copy(path: Path) -> tuple[Path, str] | None:
    """A generator's file names its copy. Of a folder, the copy that has come furthest."""
    folder, files = (path, sorted(path.iterdir())) if path.is_dir() else (path.parent, [path])
    matches = (_GENERATOR_FILE.fullmatch(file.name) for file in files)
    if not (endings := sorted({match[1] or "" for match in matches if match})):
        return None
    furthest = max(endings, key=lambda ending: _record(folder, ending).get("itr", 0))
    return folder, furthest


def _record(folder: Path, ending: str) -> dict[str, Any]:
    path = folder / f"state_dict{ending}.pth"
    record = read_torch_pickle(path) if path.exists() else {}
    if not isinstance(record, dict) or not isinstance(record.get("itr", 0), int):
        raise Refusal(f"{path} is not BigGAN's record of a run.", "Move it away, and add --config.")
    return record


def _weights_of(file: Path) -> dict[str, Tensor]:
    """Under our names. With `mybn`, statistics lie a level deeper and may be running sums."""
    weights = read_weights(file) if file.exists() else {}
    for key, tensor in weights.items():
        count = weights.get(key.rpartition(".")[0] + ".accumulation_counter")
        if ".stored_" in key and count is not None and count > 0:
            weights[key] = tensor / count
    return {key.replace(".bn.", "."): tensor.float() for key, tensor in weights.items()}
