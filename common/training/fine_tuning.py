"""--init-from: take the weights that fit from another run, and list the rest."""

import logging

import torch

from common.errors import Refusal
from common.runs.checkpoints import Checkpoint
from common.runs.tensor_files import read_parts
from common.training.state import State

_MOST_LISTED = 12

log = logging.getLogger("anyrank")


@torch.no_grad()
def take_what_fits(state: State, source: Checkpoint) -> None:
    for warning in source.warnings:
        log.warning("%s Taking an earlier one.", warning)
    stored = read_parts(source)
    taken, fresh, unused = [], [], []
    for part, tensors in state.weights().items():
        if getattr(state.parts[part], "follows_from_data", False):
            continue
        offered = stored.get(part, {})
        unused += [f"{part}.{key}" for key in offered if key not in tensors]
        for key, tensor in tensors.items():
            if key not in offered:
                fresh.append(f"{part}.{key} (not there)")
            elif offered[key].shape != tensor.shape:
                fresh.append(f"{part}.{key} ({list(offered[key].shape)} -> {list(tensor.shape)})")
            else:
                taken.append(tensor.copy_(offered[key]))
    if not taken:
        raise Refusal(
            f"Nothing in {source.path} fits this model.",
            "Use the trainer and the architecture in its config.yaml.",
        )
    log.info(
        "Took %d tensors from %s. Optimisers and counters start afresh.", len(taken), source.path
    )
    for heading, names in (("Initialised afresh", fresh), ("Not used", unused)):
        if names:
            log.info("%s:\n  %s", heading, "\n  ".join(names[:_MOST_LISTED]))
        if rest := names[_MOST_LISTED:]:
            log.info("  and %d more, listed in logs/rank-0.log", len(rest))
            log.debug("  %s", "\n  ".join(rest))
