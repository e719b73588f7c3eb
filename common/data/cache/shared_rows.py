"""An array that is made once, and that every node then maps from its cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.data.cache.entry_builder import DIGEST, EntryBuilder, Piece
from common.data.cache.rows import is_sound, open_rows, take_rows
from common.distributed.activity import watched_work
from common.distributed.chunks import for_main
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.errors import Refusal

Blocks = Callable[[], Iterable[np.ndarray]]
# From how many items are done, to the pieces of each further round. Only rank 0's count.
Rounds = Callable[[int], Iterable[list[Piece]]]

_BLOCK_BYTES = 64 << 20


def shared_rows(world: World, folder: Path, produce: Blocks, jointly: bool = True) -> np.memmap:
    """`folder` is a cache entry. `produce` runs on all ranks if `jointly`, else on rank 0 alone."""

    def rounds(done: int) -> Iterator[list[Piece]]:
        numbered = enumerate(produce(), 1)
        return ([Piece(number, block)] for number, block in numbered if number > done)

    with watched_work(f"caching {folder.parent.name}"):
        if not world.on_main(lambda: is_sound(folder)):
            if jointly:
                fill(world, folder, rounds)
            else:
                world.on_main(lambda: fill(World(), folder, rounds))
        return _on_every_node(world, folder)


def rows_in_chunks(
    world: World,
    folder: Path,
    label: str,
    count: int,
    size: int,
    work: Callable[[range], np.ndarray],
    helps: bool = True,
) -> np.memmap:
    """`work` on each `size` of `count` items, shared by the ranks. It survives an interruption."""

    def rounds(done: int) -> Iterator[list[Piece]]:
        chunks = [range(start, min(start + size, count)) for start in range(done, count, size)]
        return for_main(world, label, chunks, lambda chunk: Piece(chunk.stop, work(chunk)), helps)

    with watched_work(f"caching {folder.parent.name}"):
        if not world.on_main(lambda: is_sound(folder)):
            fill(world, folder, rounds)
        return _on_every_node(world, folder)


def fill(
    world: World,
    folder: Path,
    rounds: Rounds,
    conclude: Callable[[list[Any]], dict[str, str]] = lambda notes: {},
    writes: bool | None = None,
) -> None:
    """On all ranks in step, so that a full disk stops them together.

    Rank 0 writes, unless `writes` says who does. `conclude` makes files of the pieces' notes.
    """
    builder, writes = EntryBuilder(folder), world.is_main if writes is None else writes

    def in_step(write: Callable[[], object]) -> None:
        world.together(write if writes else lambda: None)

    def append(pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.reached > builder.reached:
                builder.append(piece)

    with ExitStack() as stack:
        in_step(lambda: stack.enter_context(builder))
        reached = world.gather_objects(builder.reached if writes else None)
        for pieces in rounds(min(done for done in reached if done is not None)):
            in_step(partial(append, pieces))
        in_step(lambda: builder.publish(conclude(builder.notes)))


def copy_from_main(world: World, folder: Path, own: Path, lacking: bool) -> None:
    """To `own`, on the nodes that are `lacking` it because they do not see rank 0's cache."""

    def piece_at(start: int) -> Piece:
        stop_request.raise_if_requested()
        rows = _opened(folder)
        block = take_rows(rows, slice(start, start + _BLOCK_BYTES // max(1, rows[:1].nbytes) + 1))
        return Piece(start + len(block), block)

    def rounds(done: int) -> Iterator[list[Piece]]:
        while len((piece := world.on_main(partial(piece_at, done))).rows):
            done = piece.reached
            yield [piece]

    def texts() -> dict[str, str]:
        return {file.name: file.read_text() for file in folder.glob("*.json")}

    writes = lacking and world.placement.local_rank == 0
    if world.any([writes])[0]:
        files = world.on_main(texts)
        fill(world, own, rounds, lambda notes: files, writes)


def mapped(world: World, folder: Path) -> np.memmap:
    return world.together(lambda: _opened(folder))


def digest_of_rows(rows: np.memmap) -> str:
    """For the keys of what is derived from them."""
    return (Path(str(rows.filename)).parent / DIGEST).read_text()


def _on_every_node(world: World, folder: Path) -> np.memmap:
    digest = world.on_main(lambda: digest_of_rows(_opened(folder)))
    # A node's own entry of this name may have been rounded differently.
    own = folder if _has(folder, digest) else folder.with_name(f"{folder.name}-{digest[:16]}")
    checks = world.placement.local_rank == 0 and not world.is_main
    copy_from_main(world, folder, own, world.together(lambda: checks and not is_sound(own)))
    return mapped(world, own)


def _has(folder: Path, digest: str) -> bool:
    with suppress(OSError):
        return (folder / DIGEST).read_text() == digest
    return False


def _opened(folder: Path) -> np.memmap:
    try:
        return open_rows(folder)
    except (OSError, ValueError, EOFError) as error:
        raise Refusal(
            f"The cached data in {folder} cannot be read: {error}",
            "Delete that folder, and it will be made again.",
        ) from None
