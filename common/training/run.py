"""`anyrank.Run`: the promise, in a user's own loop."""

import atexit
import dataclasses
import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.util import Finalize
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from common.data.data_loaders import training_data
from common.distributed import activity
from common.distributed.activity import watched_work
from common.distributed.signals import STOP_SIGNALS, stop_request
from common.errors import ExitStatus, ExplainedError, Failure, Interrupted, PeerLost, Refusal
from common.runs.outcome import Outcome, final_outcome_of_this_launch
from common.runs.scores import Goal
from common.settings.flags import FLAGS_VARIABLE
from common.sharding.sharding import Blocks
from common.step import compiling
from common.step.seeds import reseed, seeded
from common.step.state import Stateful
from common.step.step import Step
from common.step.stock_layers import StockLayers
from common.training import command, dry_run
from common.training.attempt import Attempt
from common.training.epochs import Epoch, epochs_of
from common.training.leaving import loop_was_left_on_purpose
from common.training.loop import Loop
from common.training.script import Script, ScriptPlan, require_name
from common.training.validation import Measure, means_over

M = TypeVar("M", bound=nn.Module)

log = logging.getLogger("anyrank")


class Run:
    """Joins the other ranks, binds this one's device and seeds the default generators.

    `settings` are keys of RunSettings. A refusal, a failure or a stop ends the program, with its
    message and exit status.
    """

    _current: "Run | None" = None

    def __init__(self, *, run_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        if Run._current:
            Run._current.close()
        if earlier := final_outcome_of_this_launch():
            sys.exit(earlier.exit_status)
        request = command.read_flags(
            Script, shlex.split(os.environ.get(FLAGS_VARIABLE, "")), "anyrank run SCRIPT"
        )
        if isinstance(request, int):
            sys.exit(request)
        if run_dir is not None and request.run_dir is None:
            request = dataclasses.replace(request, run_dir=Path(run_dir).expanduser())
        if request.dry_run or request.list_settings:
            sys.exit(dry_run.describe_plan(lambda: ScriptPlan(settings, request)))
        self._loop: Loop | None = None
        self._outcome: Outcome | None = None
        self._attempt = Attempt()
        self._take_over_the_process()
        with self._ending_on_errors():
            self._start = self._attempt.start(lambda: ScriptPlan(settings, request))
        # torch has wrapped it in a hook that holds back stderr, which an exit would then lose.
        sys.excepthook = self._on_uncaught
        self.world = self._attempt.world
        self.settings = self._start.resolved.settings
        self.device = self.world.device
        self.is_main = self.world.is_main
        self.folder = self._attempt.plan.folder.path
        self._script: Script = self._attempt.plan.trainer(self.settings, None, self.device)  # type: ignore[assignment]
        self._state = self._start.state_of(self._script)
        # Loading models and data may take long.
        activity.doing("setting up in the script")
        activity.current.long = activity.current.watched = True
        reseed(self.device, self.settings.seed, "initial state")

    def shard(self, model: M | Callable[[], M], blocks: Blocks = ()) -> M:
        """Leave each rank a slice of the model, on its device. Make the optimiser afterwards.

        `blocks` are modules of it, or their classes, of which one is whole at a time. Given a
        function that builds the model, no rank needs the memory for all of it.
        """
        known = self._state.addresses.parameters
        with self._ending_on_errors():
            if self._loop or (
                isinstance(model, nn.Module) and any(p in known for p in model.parameters())
            ):
                raise Refusal("run.shard() was called after run.track().", "Shard first.")
            return self.world.together(lambda: self._start.sharding.shard(model, blocks))

    def track(self, **objects: Stateful) -> None:
        """Have these saved in every checkpoint. On a resume they are restored here."""
        with self._ending_on_errors():
            self.world.together(lambda: self._track(objects))

    def steps(self, data: object) -> "Steps":
        """The steps that are left. On a signal, the program saves and exits between two of them."""
        with self._ending_on_errors():
            if self._loop:
                raise _second_loop()
            self._script.data = self.world.together(
                lambda: training_data(data, self.settings, self.world)
            )
            self._loop = self._attempt.begin(self._start.session(self._script, self._state))
        return Steps(self, self._loop)

    def epochs(self, data: object, start: int = 0) -> Iterator[Epoch]:
        """In place of `steps`: the epochs that are left, numbered from `start`."""
        return epochs_of(iter(self.steps(data)), start)

    def evaluate(
        self,
        data: object,
        measure: Measure,
        *,
        name: str = "val",
        best: str | None = None,
        higher_is_better: bool = False,
    ) -> dict[str, float]:
        """The means of what `measure` gives, over every item once. Call this on every rank.

        In a step they are logged as NAME/KEY. The key `best` then chooses the best checkpoint.
        """
        modules = [part for part in self._state.parts.values() if isinstance(part, nn.Module)]
        loop = self._loop if self._loop and self._loop.step else None
        timed = loop.timing.spent_on("other") if loop else nullcontext()
        with self._ending_on_errors(), self._aside(0), timed:
            if loop and loop.step:
                loop.step.require_whole()
            means = means_over(
                data, measure, self.world, self.settings, modules, interruptible=False
            )
            if best is not None and best not in means:
                raise Refusal(
                    f"best is '{best}', but measure gives {', '.join(means)}.", "Name one."
                )
            if loop:
                goal = Goal(score=f"{name}/{best}", higher_is_better=higher_is_better)
                loop.note_scores(
                    {f"{name}/{key}": mean for key, mean in means.items()}, goal if best else None
                )
        return means

    @contextmanager
    def previewing(self, seed: int = 0) -> Iterator[None]:
        """For side work such as sampling, on one rank or all, which must not affect training.

        It draws the same numbers for one `seed`, and leaves batch norm alone. In a step, an error
        in it is only a warning.
        """
        loop = self._loop if self._loop and self._loop.step else None
        with loop.previewing() if loop else nullcontext(), self._aside(seed):
            yield

    def restore(self, which: str | int = "best") -> None:
        """After the loop: load one of the run's checkpoints into what is tracked."""
        if not self._outcome:
            raise Refusal("run.restore() belongs after the loop.", "To resume, use --checkpoint.")
        self._start.load(self._state, self._attempt.plan.folder.checkpoints.choose(str(which)))

    def close(self) -> None:
        """Leave the folder and the other ranks. The end of the program does this too."""
        if Run._current is not self:
            return
        if self._loop and not self._outcome:
            step = self._loop.progress.step + 1
            cause = f"The loop over run.steps() was left in step {step}, and not by a break."
            self._end(
                Failure(cause, "An exception may have left it half done, so it was not saved.")
            )
        self._hand_back_the_process()
        if self._outcome:
            if (sharded := self._start.sharding.models) and self._outcome.state == "finished":
                sharded.close()
            self._attempt.leave_world(self._outcome)
        else:
            self._attempt.withdraw()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and Run._current is self and not self._outcome:
            self._end(error)
        self.close()

    @contextmanager
    def _aside(self, seed: int) -> Iterator[None]:
        with (
            watched_work("making a preview or evaluating"),
            torch.no_grad(),
            seeded(self.device, self.settings.seed, "preview", seed),
            StockLayers(self._state.addresses.modules.values()).unchanged(),
        ):
            yield

    def _track(self, objects: dict[str, Stateful]) -> None:
        if self._loop:
            raise Refusal("run.track() was called after run.steps().", "Track everything before.")
        # A compiled wrapper would put a prefix on every key.
        parts = {name: getattr(held, "_orig_mod", held) for name, held in objects.items()}
        for name in parts:
            require_name(name)
            if name in self._state.parts:
                raise Refusal(
                    f"'{name}' is tracked already.", "Give each object a name of its own."
                )
        self._state.add(parts)
        self._script.tracked |= parts
        self._start.fill(self._state, list(parts))
        for part in parts.values() if self.settings.compile else ():
            for method in compiling.forward_methods([part]):
                method.__self__.compile(backend=compiling.BACKEND)  # type: ignore[attr-defined]

    def _steps(self, loop: Loop) -> Generator[Step, None, None]:
        activity.current.long = activity.current.watched = False
        left = False
        with self._ending_on_errors(in_finalizer=lambda: left):
            if self._outcome or loop.step:
                raise _second_loop()
            while not left and (step := loop.next_step()):
                try:
                    yield step
                except GeneratorExit:
                    if not loop_was_left_on_purpose():
                        # The exception goes on to the script, and is reported when that ends.
                        activity.current.long = self.world.size == 1
                        raise
                    left = True
                loop.finish_step(left)
            outcome = self._attempt.finish(loop.conclude())
            if outcome.state != "finished":
                self._hand_back_the_process()
                self._exit(self._attempt.leave_world(outcome), at_once=left)
            self._outcome = outcome
            self._restore_signals()

    @contextmanager
    def _ending_on_errors(self, in_finalizer: Callable[[], bool] = bool) -> Iterator[None]:
        try:
            yield
        except (ExplainedError, Interrupted, PeerLost) as error:
            if self._outcome or Run._current is not self:
                raise
            self._end(error, at_once=in_finalizer())
        except Exception as error:
            # Python would ignore it there, and the script would go on as if it had been saved.
            if in_finalizer():
                self._end(error, at_once=True)
            raise

    def _end(self, error: BaseException, at_once: bool = False) -> NoReturn:
        self._hand_back_the_process()
        self._exit(self._attempt.end_with(error), at_once)

    def _exit(self, status: int, at_once: bool = False) -> NoReturn:
        # A normal exit would wait for threads that may be stuck in a broken collective.
        if at_once or (status == ExitStatus.FAILED and self._attempt.placement.world_size > 1):
            command.exit_at_once(status)
        sys.exit(status)

    def _take_over_the_process(self) -> None:
        Run._current, self._excepthook = self, sys.excepthook
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._handlers = {n: signal.getsignal(n) for n in STOP_SIGNALS} if is_main_thread else {}
        if is_main_thread:
            stop_request.listen()
        sys.excepthook = self._on_uncaught
        atexit.register(self._at_exit, os.getpid())
        # A child of multiprocessing runs neither of those, and would wait for the data's readers.
        self._finalizer = Finalize(None, self._at_exit, (os.getpid(),), exitpriority=100)

    def _hand_back_the_process(self) -> None:
        Run._current, sys.excepthook = None, self._excepthook
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._restore_signals()

    def _restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if stop_request.handles_with(handler) else handler)
        self._handlers = {}

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not self._outcome:
            self._end(error, at_once=True)
        if isinstance(error, ExplainedError):
            print(error.message, file=sys.stderr)
        else:
            self._excepthook(kind, error, traceback)
        self._outcome = self._outcome.model_copy(update={"state": "failed", "reason": repr(error)})

    def _at_exit(self, pid: int) -> None:
        try:
            if os.getpid() == pid:
                self.close()
        except SystemExit as ending:
            command.exit_at_once(int(ending.code or 0))


class Steps:
    """What `Run.steps` returns. It has a length, for progress bars."""

    def __init__(self, run: Run, loop: Loop) -> None:
        self._run = run
        self._loop = loop

    def __iter__(self) -> Generator[Step, None, None]:
        return self._run._steps(self._loop)

    def __len__(self) -> int:
        progress = self._loop.progress
        return max(0, self._loop.session.schedule.total_steps(progress) - progress.step)


def _second_loop() -> Refusal:
    return Refusal(
        "A run has one loop.",
        "For a loop in each epoch, write `for epoch in run.epochs(data)` round `epoch.steps()`.",
    )
