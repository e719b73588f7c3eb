"""A checkpoint's files: safetensors for each part of the state, and state.json for the rest."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common.distributed.slices import fitted
from common.errors import Refusal
from common.files import building, sha256_of
from common.runs.checkpoints import Checkpoint
from common.runs.frozen import CHECKSUM, FOLDER, STATE_FILE, find_frozen
from common.runs.manifest import Manifest, parts_in
from common.runs.sliced_files import sliced_in, unread
from common.state.parts import module_state
from common.state.state import frozen_in, require_frozen
from common.state.values import Record, decode

_SUFFIX = ".safetensors"
T = TypeVar("T")


def write_checkpoint(
    target: Path,
    tensors: Mapping[str, dict[str, Tensor]],
    manifest: Manifest,
    before_publishing: Callable[[], None],
    records: Mapping[str, Record] | None = None,
    add: Callable[[Path], Mapping[str, str]] = lambda _: {},
) -> None:
    """`add` puts further files into the folder, and returns the checksums that it knows."""
    with building(target) as folder:
        write_parts(folder, tensors)
        write_records(folder, records or {})
        manifest.write(folder, add(folder))
        before_publishing()


def write_parts(folder: Path, tensors: Mapping[str, dict[str, Tensor]]) -> None:
    for part, of_part in tensors.items():
        path = folder / (part + _SUFFIX)
        try:
            save_file(of_part, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        # safetensors makes its files private, whatever the umask.
        path.chmod(folder.stat().st_mode & 0o666)


def write_part_lazily(folder: Path, part: str, tensors: Mapping[str, Any]) -> None:
    """With one tensor in memory at a time. Memory that is never written takes no room."""
    kinds = {key: t if isinstance(t, Tensor) else t[:0] for key, t in tensors.items()}
    write_parts(
        folder,
        {
            part: {
                k: torch.empty(t.shape, dtype=kinds[k].dtype, device="cpu")
                for k, t in tensors.items()
            }
        },
    )
    with (folder / (part + _SUFFIX)).open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        for key, tensor in tensors.items():
            file.seek(start + header[key]["data_offsets"][0])
            file.write(fitted(tensor, None).contiguous().view(-1).view(torch.uint8).numpy().data)


def write_records(folder: Path, records: Mapping[str, Record]) -> None:
    (folder / STATE_FILE).write_text(json.dumps(records, allow_nan=False) + "\n")


def write_frozen(run: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the checksum, which is also the file's name."""
    (folder := run / FOLDER).mkdir(exist_ok=True)
    with building(workshop := folder / f".partial-{secrets.token_hex(8)}") as new:
        write_parts(new, {"part": tensors})
    checksum = sha256_of(file := workshop / f"part{_SUFFIX}")
    file.replace(folder / f"{checksum}{_SUFFIX}")
    workshop.rmdir()
    return checksum


def read_records(folder: Path) -> dict[str, Record]:
    """Empty for format 1."""
    path = folder / STATE_FILE
    with _reading("its state", folder):
        return json.loads(path.read_bytes()) if path.exists() else {}


def read_part(folder: Path, part: str, lazily: bool = False) -> dict[str, Tensor]:
    """In CPU memory, whichever device wrote it. It lacks frozen weights that were not saved.

    With `lazily`, large or sharded tensors have only a shape, until `fitted` reads their rows.
    """
    return _read(folder, [part], True, lazily)[part]


def read_parts(
    checkpoint: Checkpoint, frozen: bool = True, lazily: bool = False
) -> dict[str, dict[str, Tensor]]:
    return _read(checkpoint.path, parts_in(checkpoint.manifest.checksums), frozen, lazily)


def _read(
    folder: Path, parts: Sequence[str], frozen: bool, lazily: bool
) -> dict[str, dict[str, Tensor]]:
    records = read_records(folder)
    with _reading("its slices", folder):
        sliced: dict[str, dict[str, Any]] = sliced_in(folder, frozen)

    def tensors_in(file: Path) -> dict[str, Tensor]:
        tensors = load_file(file, device="cpu")
        return unread(tensors, file) if lazily else tensors

    @cache
    def own(part: str) -> dict[str, Tensor]:
        files = [folder / Path(part + _SUFFIX).name]
        if frozen and (checksum := records.get(part, {}).get(CHECKSUM)):
            files.append(find_frozen(folder, checksum) or _refuse_lost(part, checksum))
        with _reading(part, folder):
            whole = {key: t for file in files for key, t in tensors_in(file).items()}
        return whole | {key: t if lazily else t[:] for key, t in sliced.get(part, {}).items()}

    def tied(part: str) -> dict[str, Tensor]:
        ties = records.get(part, {}).get("tied", {}).items()
        return {key: own(other)[first] for key, (other, first) in ties if first in own(other)}

    return {part: own(part) | tied(part) for part in parts}


@contextmanager
def _reading(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise Refusal(
            f"Cannot read {what} from {folder}: {error}.",
            "The folder must be readable on every node.",
        ) from None


def _refuse_lost(part: str, checksum: str) -> NoReturn:
    raise Refusal(
        f"The frozen weights of {part}, {FOLDER}/{checksum}{_SUFFIX}, are missing or damaged.",
        f"They lie in the run folder: copy {FOLDER}/ along with a checkpoint.",
    )


def load_into(held: T, folder: Path, part: str, tensors: dict[str, Tensor]) -> T:
    record, host, target = read_records(folder).get(part, {}), torch.device("cpu"), cast(Any, held)
    if not isinstance(held, nn.Module):
        target.load_state_dict(decode(record["state"], tensors, host) if record else tensors)
        return held
    whole = frozen_in(held.state_dict(), record, without=tensors) | tensors
    require_frozen(part, record, whole)
    live = held.state_dict()
    whole = {key: fitted(tensor, live.get(key)) for key, tensor in whole.items()}
    held.load_state_dict(module_state(whole, record, host))
    held.eval().requires_grad_(False)
    return held
