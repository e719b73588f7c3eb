"""Features, neighbours and chosen instances that were computed elsewhere, IC-GAN's own included."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from anyrank import Refusal, World
from anyrank.pictures import PictureSettings
from common.data.cache import cache
from common.data.cache.rows import take_rows
from common.data.cache.shared_rows import shared_rows
from common.foreign.pickles import read_pickled_npy
from common.pictures.data.sources.stacks import Stack, explaining_damage, first_of, open_stacks

_FEATURE_KEYS = "feats features arr_0"
_MIRRORED_KEYS = "feats_hflip mirrored_features"
_BLOCK = 2000


def cached_features(path: Path, count: int, mirrored: bool, world: World) -> np.memmap:
    def blocks() -> Iterator[np.ndarray]:
        stack = _table(path, _MIRRORED_KEYS if mirrored else _FEATURE_KEYS, not mirrored)
        for start in range(0, stack.shape[0], _BLOCK):
            yield _checked(path, stack, slice(start, start + _BLOCK))

    def require_fit() -> str:
        stack = _table(path, _MIRRORED_KEYS if mirrored else _FEATURE_KEYS, not mirrored)
        _require_rows(path, stack, count)
        return cache.digest_of(path)

    folder = cache.entry("features", world.on_main(require_fit), mirrored)
    return shared_rows(world, folder, blocks, jointly=False)


def example_features(path: Path) -> np.ndarray:
    """One vector or a table of them, for `--like`."""
    stack = first_of(open_stacks(path, PictureSettings()), _FEATURE_KEYS)
    if stack is None or len(stack.shape) > 2:
        raise Refusal(f"{path} holds no features.", "Store them as [examples, features].")
    return _checked(path, stack, slice(None))


def read_neighbours(path: Path, count: int, wanted: int) -> np.ndarray:
    stack = _table(path, "sample_nns neighbours arr_0", True)
    _require_rows(path, stack, count)
    if stack.shape[1] < wanted:
        raise Refusal(
            f"{path} has {stack.shape[1]} neighbours for each picture, not {wanted}.",
            "Lower instances.neighbours, or leave out instances.neighbours_path.",
        )
    with explaining_damage(path):
        return _indices(path, np.array(stack[:])[:, :wanted], count)


def read_selection(path: Path, count: int, wanted: int) -> np.ndarray:
    with explaining_damage(path), path.open("rb") as file:
        is_pickle = b"'|O'" in file.read(64)
        file.seek(0)
        found = read_pickled_npy(path).get("center_examples") if is_pickle else np.load(file)
    indices = _indices(path, np.ravel(np.asarray(found)), count)
    if len(indices) != wanted:
        raise Refusal(
            f"{path} names {len(indices)} instances, but instances.keep is {wanted}.",
            f"Set instances.keep={len(indices)}.",
        )
    return indices


def _table(path: Path, keys: str, or_unnamed: bool) -> Stack:
    stacks = open_stacks(path, PictureSettings())
    stack = first_of({k: v for k, v in stacks.items() if k or or_unnamed}, keys)
    if stack is None or len(stack.shape) != 2 or stack.dtype.kind not in "iuf":
        remedy = "Name an .npy, .npz or HDF5 file that has one"
        raise Refusal(
            f"{path} holds no table of numbers called {' or '.join(keys.split()[:2])}.",
            f"{remedy}." if or_unnamed else f"{remedy}, or turn off features.mirror.",
        )
    return stack


def _require_rows(path: Path, stack: Stack, count: int) -> None:
    if stack.shape[0] != count:
        raise Refusal(
            f"{path} has {stack.shape[0]:,} rows, but the data has {count:,} pictures.",
            "It needs a row for each readable picture, in the order of their names.",
        )


def _checked(path: Path, stack: Stack, rows: slice) -> np.ndarray:
    with explaining_damage(path):
        block = np.atleast_2d(take_rows(stack, rows).astype(np.float32))
    if not (np.isfinite(block).all() and block.any(axis=1).all()):
        raise Refusal(
            f"Some features in {path} are not finite, or all zero.", "Compute them again."
        )
    return block


def _indices(path: Path, values: np.ndarray, count: int) -> np.ndarray:
    if values.dtype.kind not in "iu" or not ((values >= 0) & (values < count)).all():
        raise Refusal(
            f"{path} does not hold indices of {count:,} pictures.",
            "Name the file made for this data.",
        )
    return values.astype(np.int64)
