"""One call of fit(). Lightning takes turns for its batches. The first computes the step."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import anyrank
from anyrank.adapters.batches import Layout, OnHost, StandIn, unpacked
from anyrank.adapters.following import Following
from anyrank.adapters.joining import OWN_LOOP, seed_of_the_script
from anyrank.adapters.lightning.hooks import TRANSFER_HOOKS, Lightning
from anyrank.adapters.lightning.place import Place
from anyrank.adapters.lightning.records import Recorder
from anyrank.adapters.patching import replaced, require_on, wrapped

Stock = Callable[..., Any]

_PRECISIONS = {"16-mixed": "fp16", "bf16-mixed": "bf16"}
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", *TRANSFER_HOOKS)


class Fitting:
    """It is also the loop's data fetcher, and so has `done` and `fetched`."""

    def __init__(self, library: Lightning, trainer: Any, run: anyrank.LibraryRun) -> None:
        self.library, self.trainer, self.run = library, trainer, run
        self.loop = trainer.fit_loop.epoch_loop
        self.done, self.fetched = False, 0
        self._layouts: list[Layout] = []
        self._step: anyrank.Step | None = None
        self._turn = self._turns = 0
        self._is_resuming = bool(run.notes)
        # The checkpoints that Lightning has written within the step.
        self._written: list[tuple[str, bool | None]] = []
        self._while_repeating = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, loop = self.trainer, self.loop
        require_on(self.library.package, loop, "_results _batches_that_stepped batch_progress")
        require_on(
            self.library.package, trainer._logger_connector, "_first_loop_iter _callback_metrics"
        )
        with (
            wrapped(trainer, save_checkpoint=self._save_checkpoint),
            wrapped(
                trainer.fit_loop,
                setup_data=self._setup_data,
                on_run_start=self._begin,
                on_run_end=self._end,
            ),
            wrapped(
                loop,
                run=lambda stock, _: stock(self),
                on_run_start=self._begin_epoch,
                on_advance_end=self._end_turn,
                _broadcast_sigterm_tensor=lambda _: None,
            ),
            wrapped(
                loop.automatic_optimization,
                run=self._optimize,
                _training_step=self._result_of_the_turn,
                _make_backward_fn=lambda *_: self._hand_out_gradients,
            ),
            wrapped(trainer._logger_connector, on_batch_start=self._note_batch),
            replaced(trainer.precision_plugin, scaler=None),  # anyrank scales.
            self._while_repeating,
        ):
            yield

    def __iter__(self) -> "Fitting":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        trainer, layout = self.trainer, self._layouts[0]
        if self._step and self._turn + 1 == self._turns:
            raise anyrank.Failure(
                "A hook has skipped a batch.", "Return None from training_step instead."
            )
        if self._step:
            self._turn += 1
        else:
            self._while_repeating.close()
            self._following.catch_up()
            if not (step := self.run.next_step()):
                self._stop()
                raise StopIteration
            position = self.loop.batch_progress.current.ready // layout.accumulation
            self._step, self._turn, self._turns = step, 0, layout.turns_in(position)
            self._ends, self._written = layout.ends_the_epoch(position), []
        self.done = self._ends and self._turn + 1 == self._turns
        # Hooks outside training_step see the same batch on every rank.
        is_read = self.library.has_own_hook(trainer, *_BATCH_HOOKS)
        batch = unpacked(self.run.read(self._turn * layout.processes)) if is_read else ()
        return layout.some_batch() if batch is None else batch, 0, 0

    def _setup_data(self, stock: Stock) -> None:
        def stand_in(loader: Any) -> StandIn:
            self._layouts.append(Layout(loader, self.trainer.accumulate_grad_batches))
            if len(self._layouts) > 1:
                self.run.refuse(
                    "fit() has several training loaders.", "Join their datasets in one."
                )
            return StandIn(self._layouts[0])

        with replaced(self.trainer.strategy, process_dataloader=stand_in):
            stock()

    def _begin(self, stock: Stock) -> None:
        trainer, run, layout, notes = self.trainer, self.run, self._layouts[0], self.run.notes
        if isinstance(trainer.optimizers[0], torch.optim.LBFGS):
            run.refuse("LBFGS computes a batch several times in a step.", f"For it, {OWN_LOOP}.")
        if notes and notes["accumulation"] != layout.accumulation:
            run.refuse(
                f"Lightning has counted with accumulate_grad_batches={notes['accumulation']}.",
                "Keep it, also on another number of processes; or choose another --run-dir.",
            )
        if (most := trainer.fit_loop.max_batches) != float("inf"):
            layout.turns = most
        by_epochs = layout.steps and trainer.max_epochs > 0 and layout.steps * trainer.max_epochs
        self._length = min((n for n in (by_epochs, trainer.max_steps) if n and n > 0), default=None)
        layout.settle(
            self._length, seed_of_the_script(), _PRECISIONS.get(trainer.precision, "fp32")
        )
        if notes:
            # One step short, or a finished fit would not come to the end of its last step.
            progress = trainer.fit_loop.epoch_progress
            for counts in (progress.total, progress.current):
                vars(counts).update(dict.fromkeys(vars(counts), notes["epoch"]))
            self.loop.automatic_optimization.optim_progress.optimizer.step.total.completed = (
                run.first_step - 1
            )
        stock()
        self._place = Place(self.library, trainer)
        self._following = Following(run, self._place.numbers.now, self._place.numbers.restore)
        self._recorder = Recorder(trainer.lightning_module, self.library.batch_size_of)
        run.track(**self._place.parts())
        layout.begin(
            self.library.release,
            lambda held: (
                self.library.is_its_own(held)
                or held in (*trainer.callbacks, trainer.datamodule)
                or type(held).__name__.startswith("Lightning")
            ),
            "Make it an attribute of the module or of a callback, by the end of on_train_start.",
            OnHost if self.library.has_own_hook(trainer, *TRANSFER_HOOKS[:2]) else None,
        )

    def _begin_epoch(self, _stock: Stock, _fetcher: Any) -> None:
        if not self._is_resuming:
            return
        self._is_resuming, notes = False, self.run.notes
        self.run.restore_again()
        self._place.restore(notes)
        for callback in self.trainer.checkpoint_callbacks:
            # A file that is written a second time must take the first one's place.
            if getattr(callback, "save_top_k", 1) <= 1:
                self._while_repeating.enter_context(
                    replaced(callback, _enable_version_counter=False)
                )
        for path, weights_only in notes["written"] if self.run.has_lost_main else ():
            self.trainer.save_checkpoint(path, weights_only)
        self.run.seed_what_follows()
        self.loop.on_advance_end(self)

    def _note_batch(self, stock: Stock, batch: Any, *args: Any) -> None:
        self._as_given = _marks_of(batch)
        stock(batch, *args)

    def _optimize(self, stock: Stock, optimizer: Any, index: int, named: Mapping[str, Any]) -> Any:
        if _marks_of(named["batch"]) != self._as_given:
            raise anyrank.Failure(
                "on_train_batch_start has changed a batch that training_step does not get from it.",
                "Change it in on_after_batch_transfer, or in training_step.",
            )
        if self._turn == 0:
            self._compute(optimizer, index)
        return stock(optimizer, index, named)

    def _compute(self, optimizer: Any, first_index: int) -> None:
        trainer, run, step, layout = self.trainer, self.run, self._step, self._layouts[0]
        assert step
        keeps_output = self.library.has_own_hook(trainer, "on_train_batch_end")
        for data in run.micro_batches():
            batch = self.library.transferred(trainer, unpacked(data))
            index = first_index + step.micro.index // layout.processes
            named = self.loop._build_kwargs(OrderedDict(), batch, index)
            with self._recorder.recording(batch) as record:
                output = self.library.call._call_strategy_hook(
                    trainer, "training_step", *named.values()
                )
                result = (
                    self.loop.automatic_optimization.output_result_cls.from_training_step_output(
                        output
                    )
                )
                if result.closure_loss is None:
                    step.micro.weight = 0
                else:
                    loss = trainer.precision_plugin.pre_backward(
                        result.closure_loss, trainer.lightning_module
                    )
                    step.backward(loss, weight=1.0)
            run.collect(
                record | {"loss": result.loss, "extra": result.extra if keeps_output else {}}
            )
        layout.shrink_short_step(optimizer, self._turns)
        # Lightning clears the gradients between training_step and its backward pass.
        held = (p for group in optimizer.param_groups for p in group["params"])
        self._gradients = {parameter: parameter.grad for parameter in held}
        for parameter in self._gradients:
            parameter.grad = None

    def _result_of_the_turn(self, _stock: Stock, _named: Any) -> Any:
        layout, found = self._layouts[0], self.run.collected.items()
        records = [record for index, record in found if index // layout.processes == self._turn]
        self._recorder.replay(records, layout.processes)
        losses = [record["loss"].reshape(()) for record in records if record["loss"] is not None]
        loss = torch.stack(losses).mean() if losses else torch.zeros((), device=self.run.device)
        kind = self.loop.automatic_optimization.output_result_cls
        return kind(loss / layout.accumulation, extra=records[0]["extra"] if records else {})

    def _hand_out_gradients(self, loss: Tensor) -> None:
        if self._turn + 1 == self._turns:
            for parameter, gradient in self._gradients.items():
                parameter.grad = gradient
            self._gradients = {}
            self.trainer.precision_plugin.post_backward(loss, self.trainer.lightning_module)

    def _save_checkpoint(
        self,
        stock: Stock,
        filepath: Any,
        weights_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._step:
            self._written.append((str(filepath), weights_only))
        stock(filepath, weights_only, *args, **kwargs)

    def _end_turn(self, stock: Stock, fetcher: Any) -> None:
        """The step ends before validation and the epoch's end. A resume repeats those."""
        trainer, loop, step = self.trainer, self.loop, self._step
        is_cut_short = False
        if step and self._turn + 1 == self._turns:
            self._step, is_cut_short = None, step.is_last and step.index + 1 != self._length
            is_last_epoch = self._ends and trainer.current_epoch + 1 == trainer.max_epochs
            self.run.end_step(
                self._place.notes() | {"written": self._written},
                pause=self._ends,
                save=loop._should_check_val_fx(self)
                or (self._ends and bool(trainer.checkpoint_callbacks)),
                may_be_last=step.is_last or is_last_epoch or trainer.should_stop,
            )
        stock(fetcher)
        if is_cut_short:
            self._stop()

    def _stop(self) -> None:
        self.trainer.should_stop, self.trainer.fit_loop.min_epochs, self.loop.min_steps = (
            True,
            0,
            None,
        )

    def _end(self, stock: Stock) -> None:
        self.run.finish()  # Before on_train_end, in which averages take the weights' place.
        stock()


def _marks_of(batch: Any) -> list[tuple[int, int]]:
    return [
        (id(leaf), leaf._version)
        for leaf in tree_leaves(batch)
        if isinstance(leaf, Tensor) and not leaf.is_inference()
    ]
