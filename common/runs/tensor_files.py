"""The tensors of a checkpoint: one safetensors file for each part of the state."""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from common.errors import Refusal
from common.files import building
from common.runs.checkpoints import Checkpoint
from common.runs.manifest import Manifest

_SUFFIX = ".safetensors"


def write_checkpoint(
    target: Path,
    tensors: Mapping[str, dict[str, Tensor]],
    manifest: Manifest,
    before_publishing: Callable[[], None],
) -> None:
    with building(target) as folder:
        write_parts(folder, tensors)
        manifest.write(folder)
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


def read_part(folder: Path, part: str) -> dict[str, Tensor]:
    """In CPU memory, whichever device wrote it."""
    try:
        return load_file(folder / (part + _SUFFIX), device="cpu")
    except (OSError, SafetensorError) as error:
        raise Refusal(
            f"Cannot read {part} from {folder}: {error}.",
            "The folder must be readable on every node.",
        ) from None


def read_parts(checkpoint: Checkpoint) -> dict[str, dict[str, Tensor]]:
    parts = (name.removesuffix(_SUFFIX) for name in checkpoint.manifest.checksums)
    return {part: read_part(checkpoint.path, part) for part in parts}
