"""The network-snapshot files of StyleGAN2-ADA and of the projects that derive from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, Tensors
from common.data.cache.cache import stamp_of
from common.foreign.pickled_modules import PickledModule, read_modules
from common.foreign.pickles import Inert

_CONSTANT = "resample_filter"
# Where IC-GAN keeps the number of pictures so far.
_COUNTS = {"last_net.pkl": "last_netlast_itr.npy", "best-network-snapshot.pkl": "best_fid_itr.npy"}


class Snapshot:
    def __init__(self, path: Path, contents: Any) -> None:
        self.path = path
        with self.understanding():
            self.modules = {
                name: PickledModule(entry).unwrapped()
                for name, entry in contents.items()
                if isinstance(entry, Inert)
            }
            self.progress: dict[str, Any] = contents.get("progress") or {}
            self.data: dict[str, Any] = contents.get("training_set_kwargs") or {}
            self.generator = self.modules.get("G_ema") or self.modules["G"]

    @staticmethod
    def find(path: Path) -> "Snapshot | None":
        """A .pkl file, or the last snapshot in a folder."""
        if path.is_dir():
            # IC-GAN's last one, or else its best, has a name of its own.
            others = (path / name for name in ("last_net.pkl", "best-network-snapshot.pkl"))
            path = max(
                path.glob("network-snapshot*.pkl"), default=next(filter(Path.is_file, others), path)
            )
        if path.suffix.lower() != ".pkl" or not path.is_file():
            return None
        return _read(path, repr(stamp_of(path)))

    @staticmethod
    def forget() -> None:
        """Free the one that was read last."""
        _read.cache_clear()

    @contextmanager
    def understanding(self) -> Iterator[None]:
        """A pickle can hold anything, where a snapshot would have something else."""
        try:
            yield
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Refusal(
                f"{self.path} is not laid out like a network snapshot "
                f"({type(error).__name__}: {error}).",
                "Name a network-snapshot file of StyleGAN2-ADA or of a project derived from it.",
            ) from None

    @property
    def pipeline(self) -> PickledModule | None:
        """What stood between the pictures and D."""
        return self.modules.get("diffusion") or self.modules.get("augment_pipe")

    @property
    def samples(self) -> int:
        if (name := _COUNTS.get(self.path.name)) and self.path.with_name(name).is_file():
            return int(np.load(self.path.with_name(name), allow_pickle=False)[1])
        kimg = re.fullmatch(r"network-snapshot-([0-9]+)", self.path.stem)
        return int(self.progress.get("cur_nimg", 1000 * int(kimg[1]) if kimg else 0))

    @property
    def p(self) -> float:
        pipeline = self.pipeline
        own = pipeline and pipeline.attributes["_buffers"].get("p", pipeline.attributes.get("p"))
        return min(max(float(self.progress.get("cur_p", own or 0)), 0), 1)

    def weights(self) -> Tensors:
        """Of every module that has any. G and G_ema stand in for each other."""
        with self.understanding():
            modules = {"G": self.generator, "G_ema": self.generator} | self.modules
            return {name: _weights_of(module) for name, module in modules.items()}


def _weights_of(module: PickledModule) -> dict[str, Tensor]:
    tensors = module.state_dict().items()
    return {key: torch.as_tensor(t) for key, t in tensors if not key.endswith(_CONSTANT)}


@lru_cache(maxsize=1)
def _read(path: Path, _stamp: str) -> Snapshot:
    """Import asks every trainer about the same large file."""
    return Snapshot(path, read_modules(path))
