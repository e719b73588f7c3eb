"""What the loop needs from training data."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from common.data.host import on_the_host
from common.data.order import InOrder, SampleOrder
from common.state.progress import StreamPlace


class Dataset(ABC):
    unit = "samples"
    """What progress counts."""
    uses_default_generators = False
    """If so, it is read in other processes: a thread would draw from those that training uses."""
    sample_order = SampleOrder()
    unlisted_order: SampleOrder | None = None
    """That of a stored run which began before its sampler's epochs were listed."""
    usual_workers: int | None = None

    @property
    def draws(self) -> bool:
        """Whether `read` uses its generator."""
        return True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        """One micro-batch: a tensor, or tuples, lists and dictionaries of tensors.

        This runs in a background thread, so every random choice must come from `rng`.
        """

    def read_micro_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        """What `read` gives, as a `Short` if some of the items are not in it."""
        with on_the_host():
            return self.read(indices, rng)

    def sample_names(self, indices: np.ndarray, rng: np.random.Generator) -> list[str]:
        """What `anyrank replay` calls the samples that `read` gives for these arguments."""
        return [f"item {index}" for index in indices]

    def workers_for(self, asked: int) -> int:
        """Before training. 0 if only the training process can read it."""
        return asked

    def order_for(self, lanes: int, own: int) -> SampleOrder:
        """Before training on `lanes` micro-batches a batch, of which this rank reads `own`."""
        return self.sample_order

    @property
    def changeable(self) -> dict[str, object]:
        """The user's objects, whose changes must reach the readers. The dataset comes first."""
        return {}

    def follow_changes(self) -> None:  # noqa: B027
        """One of those may have changed."""

    def enter_step(self, position: int) -> StreamPlace | None:
        """Returns what a resume needs besides the position."""
        return None

    def require_unchanged(self) -> None:  # noqa: B027
        """Since the step began, for data that cannot follow changes."""

    def stop_reading(self) -> None:  # noqa: B027
        """The attempt has ended."""

    def for_worker(self, indices: np.ndarray) -> Any:
        """What `read` gets in another process, in place of the indices."""
        return indices

    @property
    def facts(self) -> dict[str, Any]:
        """JSON values that identify the contents. A resume with other facts is refused."""
        return {"count": len(self)}

    @property
    def summary(self) -> str:
        return f"{len(self):,} {self.unit}"

    @property
    def details(self) -> dict[str, str]:
        """Further opening lines, by topic."""
        return {}


class NoData(Dataset):
    """For a loop that makes its own. Each micro-batch is None, and there are no epochs."""

    class _Endless(InOrder):
        def epoch_size(self, count: int) -> int:
            return 0

    sample_order = _Endless()

    def __len__(self) -> int:
        return 1

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> None:
        return None

    def sample_names(self, indices: np.ndarray, rng: np.random.Generator) -> list[str]:
        return []

    @property
    def facts(self) -> dict[str, Any]:
        return {"count": None}

    @property
    def summary(self) -> str:
        return "made by the loop itself"
