"""Noticing that a collate function has dropped items, such as those that could not be read."""

import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor

from common.step.batches import Short, map_tensors


def collated(items: Any, collate: Callable[[Any], Any]) -> Any:
    """The batch; as a `Short`, if it has fewer rows because items were dropped."""
    if not isinstance(items, list):
        return collate(items)  # A dataset's __getitems__ may have made the batch already.
    count = len(items)
    try:
        batch = collate(list(items))
    except (IndexError, RuntimeError, ValueError) as error:
        if not _came_of_an_empty_list(error):
            raise
        return Short(None, 0)
    rows = _rows_of(batch)
    if rows is None or rows >= count:
        return batch
    # Fewer rows may also mean that time comes first, or that texts are packed.
    kept = 0
    for item in items:
        try:
            alone = _rows_of(collate([item])) or 0
        except Exception:
            continue
        if alone > 1 or (kept := kept + alone) > rows:
            return batch
    return Short(batch, rows)


def _rows_of(batch: Any) -> int | None:
    """The length that most of its tensors have. None if it has none."""
    lengths: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        lengths.extend(tensor.shape[:1])
        return tensor

    if batch is None or (isinstance(batch, list | tuple | dict) and not batch):
        return 0
    map_tensors(note, batch)
    return max(lengths, key=lengths.count, default=None)


def _came_of_an_empty_list(error: Exception) -> bool:
    """All of a micro-batch may be dropped, which the script's larger batches never were."""
    if any(words in str(error) for words in ("non-empty TensorList", "empty list of sequences")):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_torchs = frame.f_globals.get("__name__") == "torch.utils.data._utils.collate"
    return is_torchs and isinstance(error, IndexError) and not len(frame.f_locals.get("batch", "?"))
