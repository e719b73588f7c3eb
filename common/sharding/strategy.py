"""The strategy under which no rank holds the whole state, so that all take part in a save."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from common.distributed.activity import SAVING, long_work
from common.distributed.slices import is_sharded
from common.distributed.world import World
from common.engine.checkpointer import Checkpointer
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.engine.strategy import Strategy
from common.errors import Failure, Refusal
from common.sharding.checkpoint_writer import ShardedCheckpointWriter, whole_of
from common.sharding.models import ShardedModels
from common.sharding.phase import ShardedPhase
from common.state.digests import summary_of
from common.state.replicas import require_equal_replicas, require_finite
from common.state.state import Captured, Tensors
from common.step.step import Step
from common.text import some_of

# At the start of an attempt, these are checked as every save is.
_CHECKED_STEPS = 2


class Sharded(Strategy):
    allows_overlap = can_salvage = False
    refuses_in_first_step = True

    def __init__(self, session: Session, models: ShardedModels) -> None:
        self.session = session
        self.models = models
        self.undone_writes: Counter[str] = Counter()
        self.new_phase = partial(ShardedPhase, models.collectives, set[str]())

    def checkpointer(self, session: Session, writer: RunWriter) -> Checkpointer:
        return ShardedCheckpointer(session, writer, self)

    @contextmanager
    def previewing(self) -> Iterator[None]:
        """One rank may swap weights in it, if it swaps them back."""
        weights = _sharded_in(self.session.state.weights())
        before = {name: (t._version, summary_of(t)) for name, t in weights.items()}
        try:
            with self.models.previewing():
                yield
        finally:
            for name, (writes, summary) in before.items():
                if (tensor := weights[name])._version != writes and summary.equal(
                    summary_of(tensor)
                ):
                    self.undone_writes[name] += tensor._version - writes

    def describe(self) -> dict[str, str]:
        size, groups = (world := self.session.world).group_size, world.size // world.group_size
        takeover = "one whole group can take over" if groups > 1 else "no takeover"
        return {"Sharding": f"{groups} group(s) of {size} ranks; {takeover}"}

    def after_step(self, step: Step) -> bool:
        if self.session.progress.step - self.session.first_step <= _CHECKED_STEPS:
            tensors = self.session.state.tensors()
            self.session.world.retry_on_peer_loss(lambda: self.require_same_writes(tensors))
        return False

    def require_same_writes(self, tensors: Tensors) -> None:
        """No rank holds another's rows to compare with, but all must have written theirs alike."""

        def compare() -> None:
            if names := [name for name in own | main if own.get(name) != main.get(name)]:
                raise Failure(
                    f"Only some ranks have changed {some_of(names)}. Each holds other rows of "
                    "that, so only some rows have changed.",
                    "Run that line on every rank, and not under `if run.is_main`.",
                )

        own = {n: t._version - self.undone_writes[n] for n, t in _sharded_in(tensors).items()}
        self.session.world.barrier()  # A rank that evaluates alone can tell that from a vote.
        main = self.session.world.on_main(lambda: own)
        self.session.world.together(compare)

    def before_report(self, is_last: bool) -> None:
        if self.models.guards.has_summed and self.session.settings.deterministic:
            self.session.note_omissions(
                "Something sums over sharded tensors, so its last bits depend on the number of "
                "processes. For the gradient's norm, use step.clip_grad_norm()."
            )


class ShardedCheckpointer(Checkpointer):
    writer: ShardedCheckpointWriter

    def __init__(self, session: Session, writer: RunWriter, strategy: Sharded) -> None:
        super().__init__(session, writer)
        self.strategy, self.collectives, world = (
            strategy,
            strategy.models.collectives,
            session.world,
        )
        disks = [disk for mirror in writer.mirrors for disk in mirror.disks] or [0]
        _require_a_disk_for_each_group(disks, world)
        keep, one_disk = self.settings.keep_checkpoints, len(set(disks)) == 1
        self.writer = ShardedCheckpointWriter(
            self.folder.checkpoints, keep, writer.check, world, one_disk
        )

    def require_equal(self, captured: Captured | None = None) -> None:
        state, captured = self.session.state, captured or self.capture()
        require_equal_replicas(state, self.world, whole_of(captured))
        self.strategy.require_same_writes(captured.tensors)
        tensors = captured.tensors.items()
        slices = {part: {k: t for k, t in of.items() if is_sharded(t)} for part, of in tensors}
        sliced, across = (
            Captured(slices, {part: {} for part in slices}),
            self.collectives.peers.across,
        )
        self.world.together(lambda: require_equal_replicas(state, across, sliced, "Group"))

    def capture(self) -> Captured:
        """The digests of frozen weights need the group."""
        state, capture = self.session.state, super().capture

        def work() -> Captured:
            # One that was cut short has narrowed this on only some ranks, and each digest is joint.
            if self.world.takeovers:
                records = self.world.gather_objects(state.unchanged)
                state.unchanged = {
                    name: max((record[name] for record in records if name in record), key=len)
                    for name in sorted(set().union(*records))
                }
            return capture()

        return self.world.retry_on_peer_loss(work)

    def _catch_up(self) -> None:
        def is_unsaved() -> bool:
            is_under_way = (writer.started_step, writer.takeovers) == (step, self.world.takeovers)
            if not is_under_way:
                writer.wait()
            return not (is_under_way or step == 0 or self._is_on_disk(step))

        writer, step = self.writer, self.session.progress.step
        writer.catch_up()
        if self.world.on_main(is_unsaved):
            self._start(self.capture(), interim=False)
            writer.catch_up()

    def _can_copy(self) -> bool:
        return False

    def _require_finite(self, captured: Captured) -> None:
        self.world.together(lambda: require_finite(captured, self._never_finite))

    def _start(self, captured: Captured, interim: bool) -> None:
        # The step is over, and the snapshot needs their room.
        for parameter in filter(is_sharded, self.session.state.names.parameters):
            parameter.grad = None
        with long_work(SAVING):
            self.writer.start_together(captured, self._manifest(interim))


def _sharded_in(tensors: Tensors) -> dict[str, Tensor]:
    return {
        f"{p}.{k}": t for p, of_part in tensors.items() for k, t in of_part.items() if is_sharded(t)
    }


def _require_a_disk_for_each_group(disks: Sequence[int], world: World) -> None:
    for rank, disk in enumerate(disks):
        if disk != disks[first := rank - rank % world.group_size]:
            hosts = (world.members[r].process.host for r in (first, rank))
            refusal = Refusal(
                "The ranks that share a sharded model save it together, but those on "
                f"{' and '.join(hosts)} do not see the same run folder.",
                "Put it on a shared file system, or set shard_group to the ranks of one node.",
            )
            refusal.known_to_all = True
            raise refusal
