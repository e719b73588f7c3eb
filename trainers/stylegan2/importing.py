"""From a snapshot to a run: the settings that build its networks, and its state."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from anyrank import Imported, ImportRequest, Layer, Refusal, Tensors, World, merged_facts
from anyrank.pictures import PictureTrainer
from common.text import some_of
from trainers.stylegan2.ada.draws import Pipeline, steps_of
from trainers.stylegan2.ada.strength import Strength
from trainers.stylegan2.mapping import mapping_depth
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.settings import StyleSettings
from trainers.stylegan2.snapshots import Snapshot

# Arguments of the original that leave no trace in the weights' shapes, and that ours never vary.
_ONLY_VALUES = {"activation": "lrelu", "resample_filter": [1, 3, 3, 1], "lr_multiplier": 0.01}
_WHOLE_MICRO_BATCH = 1024

S = TypeVar("S", bound=StyleSettings)

log = logging.getLogger("anyrank")


class ReadsSnapshots(PictureTrainer[S]):
    """Import and fine-tuning. A variant extends the methods that take a snapshot."""

    import_preset = "auto"

    @classmethod
    @abstractmethod
    def shapes_of(cls, settings: S, facts: Mapping[str, Any]) -> Shapes: ...

    @classmethod
    @abstractmethod
    def make_generator(cls, settings: Any, shapes: Shapes) -> nn.Module: ...

    @classmethod
    @abstractmethod
    def make_discriminator(cls, settings: S, shapes: Shapes) -> nn.Module: ...

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        """Whether it has all that this trainer adds. Import asks the variants first."""
        # ProjectedGAN's discriminator has no arguments, but may come with StyleGAN2's generator.
        return "feature_network" not in getattr(snapshot.modules.get("D"), "children", {})

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        return shared_settings(snapshot) | widths("generator", arguments_of(snapshot, "G"))

    @classmethod
    def facts_from(cls, snapshot: Snapshot) -> dict[str, Any]:
        built = snapshot.generator.arguments
        facts = {"channels": int(built["img_channels"]), "bundled": False}
        return facts | ({"class_count": int(built["c_dim"])} if built["c_dim"] else {})

    @classmethod
    def parts_from_data(cls, data: Any, shapes: Shapes) -> Tensors:
        """The state that only the training data can give."""
        return {}

    @classmethod
    def weights_from(cls, snapshot: Snapshot) -> Tensors:
        return snapshot.weights()

    @classmethod
    def parts_from(cls, snapshot: Snapshot, settings: S) -> Tensors:
        """The state that a snapshot holds besides G, D and G_ema."""
        return controller_parts(snapshot, Strength(settings.strength))

    @classmethod
    def import_original(cls, request: ImportRequest) -> Imported | None:
        if (snapshot := Snapshot.find(request.path)) is None:
            return None
        with snapshot.understanding():
            is_ours = cls.continues(snapshot)
        return import_snapshot(cls, snapshot, request) if is_ours else None

    @classmethod
    def original_weights(cls, path: Path) -> Tensors | None:
        snapshot = Snapshot.find(path)
        Snapshot.forget()
        return cls.weights_from(snapshot) if snapshot else None

    def fit_weights(self, offered: Tensors) -> Tensors:
        """Part of a mapping fits by shape, but gives the rest of the network nonsense."""
        for name, setting in (
            ("G", "generator.mapping_layers"),
            ("D", "discriminator.label_layers"),
        ):
            theirs, ours = (
                mapping_depth(offered.get(name, {})),
                mapping_depth(getattr(self, name).state_dict()),
            )
            if None not in (theirs, ours) and theirs != ours:
                log.warning(
                    "%s's mapping has %d layers, but the one to start from has %d, so it must be "
                    "learned anew. --set %s=%d keeps it.",
                    *(name, ours, theirs, setting, theirs),
                )
        return offered


def import_snapshot(
    trainer: type[ReadsSnapshots[Any]], snapshot: Snapshot, request: ImportRequest
) -> Imported:
    if request.config:
        raise Refusal("A snapshot says itself how it is built.", "Leave out --config.")
    with snapshot.understanding():
        preset = trainer.presets().layer(trainer.import_preset)
        settings = request.settings(trainer.schema, preset, trainer.settings_from(snapshot))
        facts = trainer.facts_from(snapshot)
        shapes, weights = trainer.shapes_of(settings, facts), trainer.weights_from(snapshot)
        with torch.device("meta"):
            G = trainer.make_generator(settings, shapes)
            networks = {"G": G, "G_ema": G, "D": trainer.make_discriminator(settings, shapes)}
        tensors = {
            name: fitted(snapshot, name, weights[name], network)
            for name, network in networks.items()
            if name in weights
        }
        tensors |= trainer.parts_from(snapshot, settings)
        samples = snapshot.samples
    if settings.data.path:
        data = trainer.open_data(settings, World())
        facts = merged_facts(facts, data.facts)
        tensors |= trainer.parts_from_data(data, shapes)
    notices = [
        f"Read {', '.join(snapshot.modules)} from {snapshot.path.name}. A snapshot has neither the "
        f"optimisers nor their settings: training goes on with those of {trainer.import_preset}."
    ]
    return Imported(settings, facts, tensors, samples // settings.batch, samples, notices)


def fitted(
    snapshot: Snapshot, name: str, weights: Mapping[str, Tensor], network: nn.Module
) -> dict[str, Tensor]:
    ours = network.state_dict()
    misfits = [f"{key} is extra" for key in weights if key not in ours]
    for key, tensor in ours.items():
        if key not in weights:
            misfits.append(f"{key} is missing")
        elif weights[key].shape != tensor.shape:
            misfits.append(f"{key} is {list(weights[key].shape)}, not {list(tensor.shape)}")
    if misfits:
        raise unsupported(snapshot, [f"{name}.{misfit}" for misfit in misfits])
    return {key: weights[key].to(tensor.dtype).contiguous().clone() for key, tensor in ours.items()}


def unsupported(snapshot: Snapshot, differences: list[str]) -> Refusal:
    return Refusal(
        f"{snapshot.path} has an architecture that anyrank lacks: {some_of(differences, 8)}.",
        "It cannot be imported, but --init-from takes those of its weights that fit.",
    )


def arguments_of(
    snapshot: Snapshot, name: str, only_values: Mapping[str, Any] = _ONLY_VALUES
) -> dict[str, Any]:
    """A network's arguments, with the nested ones drawn up to the top unless it has the name."""
    module = snapshot.generator if name == "G" else snapshot.modules.get(name)
    given = module.arguments if module else {}
    if module and not mapping_depth(module.state_dict()):
        # Files converted from TensorFlow describe mapping layers that D does not have.
        given = {key: value for key, value in given.items() if key != "mapping_kwargs"}
    inner = _groups_in(given)
    groups = [given, *inner, *(group for outer in inner for group in _groups_in(outer))]
    if differences := [
        f"{name}'s {key} is {group[key]}"
        for group in groups
        for key, only in only_values.items()
        if group.get(key, only) != only
    ]:
        raise unsupported(snapshot, differences)
    return {key: value for group in reversed(groups) for key, value in group.items()}


def _groups_in(arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [value for value in arguments.values() if isinstance(value, dict)]


def shared_settings(snapshot: Snapshot) -> Layer:
    """Those that do not concern the synthesis network. Defaults are the original's."""
    G, D = arguments_of(snapshot, "G"), arguments_of(snapshot, "D")
    weights = snapshot.weights()
    layer = {
        "data.resolution": G["img_resolution"],
        "data.channels": G["img_channels"],
        "data.mirror": bool(snapshot.data.get("xflip")),
        "conditional": G["c_dim"] > 0,
        "generator.latent": G["z_dim"],
        "generator.w_width": G["w_dim"],
        "generator.mapping_layers": mapping_depth(weights["G_ema"]),
        "augment": pipeline_of(snapshot),
        # The count of pictures may be unknown, and a ramp from 0 would wipe out the average.
        "ema.ramp": 0,
    }
    return (
        layer
        | widths("discriminator", D)
        | {
            "discriminator.architecture": D.get("architecture", "resnet"),
            "discriminator.group": D.get("mbstd_group_size", 4) or _WHOLE_MICRO_BATCH,
            "discriminator.label_layers": mapping_depth(weights.get("D", {})) or 0,
        }
    )


def widths(section: str, arguments: Mapping[str, Any]) -> Layer:
    return {
        f"{section}.channel_base": arguments.get("channel_base", 32768),
        f"{section}.channel_max": arguments.get("channel_max", 512),
        f"{section}.clamp": arguments.get("conv_clamp"),
    } | ({} if arguments.get("conv_clamp") else {f"{section}.half_blocks": 0})


def pipeline_of(snapshot: Snapshot) -> str:
    """The named pipeline with the same steps as the snapshot's; the usual one if there is none."""
    if snapshot.pipeline is None:
        return "none"
    theirs = {step for step, on in snapshot.pipeline.arguments.items() if on}
    for name in get_args(Pipeline):
        steps = {"imgfilter" if step.startswith("band") else step for step in steps_of(name)}
        if steps - {"rotate_again"} == theirs:
            return name
    return "bgc"


def controller_parts(snapshot: Snapshot, strength: Strength) -> Tensors:
    strength.p.fill_(snapshot.p)
    mean = torch.tensor(float(snapshot.progress.get("pl_mean", 0)))
    return {"strength": strength.state_dict(), "path_length": {"mean": mean}}
