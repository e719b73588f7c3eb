"""Another place in which a run is kept, besides rank 0's folder."""

from collections.abc import Callable

from common.identity import ProcessId
from common.runs.checkpoints import Checkpoint


class Mirror:
    """Its methods come in this order. Every rank has one, and calls them unless they say not."""

    # For each rank, a number that is equal where they see the same folder; if it knows them.
    disks: tuple[int, ...] = ()

    def take(self, lease_own_folder: Callable[[], None]) -> None:
        """Once rank 0 holds the run folder: brings in whatever is newer here."""

    def fetch(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint that rank 0 has chosen, as this rank finds it."""
        return checkpoint

    def begin(self, step: int | None, keep: int) -> None:
        """Training goes on from `step`. That is None if it has nothing to do."""

    def check(self) -> None:
        """Before a rank writes: raises if another attempt has taken the run."""

    def succeed(self, peers: list[ProcessId], maybe_alive: list[ProcessId]) -> None:
        """On the rank that takes the place of a lost rank 0."""

    def flush(self) -> None:
        """On the rank that writes: waits until all that was saved has arrived."""

    def hand_over(self, will_restore: bool) -> None:
        """After the last step. With `will_restore`, the program may yet load a checkpoint."""

    def release(self) -> None:
        """Lets go of the run, also after a failure."""

    def finish(self) -> None:
        """When the program ends: raises unless this place then equals the folder."""
