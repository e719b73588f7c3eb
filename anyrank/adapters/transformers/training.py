"""One call of Trainer.train(). Its loop gets empty turns, the last of which computes the step."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import anyrank
from anyrank.adapters.accelerate.accelerator import INNER
from anyrank.adapters.accelerate.state import alone
from anyrank.adapters.batches import Layout, StandIn
from anyrank.adapters.following import Following
from anyrank.adapters.keeping import Numbers, attributes_of, by_class, is_from, stateful_among
from anyrank.adapters.patching import release_of, replaced, require_on, wrapped
from anyrank.adapters.tallies import Tallies

Stock = Callable[..., Any]

_HOST = torch.device("cpu")
# What this start's arguments decide in a TrainerState. The rest is restored.
_OF_THIS_START = (
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
    *("train_batch_size", "is_local_process_zero", "is_world_process_zero", "stateful_callbacks"),
)
_SINCE_THE_LAST_LOG = ("_globalstep_last_logged", "_total_loss_scalar", "current_flos")
_TRL_TOKENS = "_total_train_tokens"


class Turn(dict[str, Any]):
    """In place of a batch."""

    is_last = False


class Training:
    def __init__(self, trainer: Any, run: anyrank.LibraryRun) -> None:
        self.trainer, self.run, self.args = trainer, run, trainer.args
        self._tallies = Tallies(trainer, totals=[_TRL_TOKENS])
        self._numbers: Numbers | None = None
        self._step: anyrank.Step | None = None
        self._ends = False
        self._evaluates_on_start = self.args.eval_on_start

    @contextmanager
    def installed(self) -> Iterator[None]:
        """On the object, and so before the methods of every subclass."""
        self._stock_tail = self.trainer._maybe_log_save_evaluate
        self._stock_count = self.trainer._track_num_input_tokens
        self.args.eval_on_start &= not self.run.first_step
        with wrapped(
            self.trainer,
            get_train_dataloader=self._get_loader,
            _init_training_state=self._init_state,
            _run_epoch=self._run_epoch,
            get_batch_samples=self._get_turns,
            training_step=self._training_step,
            _maybe_log_save_evaluate=self._end_step,
            _save_checkpoint=self._save_checkpoint,
            _finalize_training=self._finalize,
            _save_rng_state=lambda stock, folder: self.args.should_save and stock(folder),
            get_resumed_dataloader=lambda _, loader, *__: loader,
            _load_rng_state=lambda *_: None,
            _track_num_input_tokens=lambda *_: None,
        ):
            yield

    def _get_loader(self, stock: Stock) -> StandIn:
        accelerator = self.trainer.accelerator
        with replaced(accelerator, **{INNER: "training"}):
            loader = stock()
        self._layout = Layout(
            loader, self.args.gradient_accumulation_steps, accelerator.split_batches
        )
        return StandIn(self._layout)

    def _init_state(
        self, stock: Stock, max_steps: int, steps_per_epoch: int, *others: Any
    ) -> tuple[int, int]:
        """Returns the epoch to begin with, and the turns that it has had."""
        stock(max_steps, steps_per_epoch, *others)
        args, accelerator, self._steps_per_epoch = (
            self.args,
            self.trainer.accelerator,
            steps_per_epoch,
        )
        precision = accelerator.mixed_precision if accelerator.native_amp else "fp32"
        self._layout.settle(
            max_steps, args.seed if args.data_seed is None else args.data_seed, precision
        )
        if not self.run.notes:
            return 0, 0
        saved = self.run.notes["state"]
        vars(self.trainer.state).update(saved, log_history=list(saved["log_history"]))
        # An epoch's last step is saved before that epoch's end.
        epoch, position = divmod(self.run.first_step - 1, steps_per_epoch)
        return epoch, (position + 1) * self._layout.accumulation

    def _begin(self) -> None:
        """After on_train_begin, in which callbacks make their averages."""
        trainer = self.trainer
        require_on(
            "transformers",
            trainer,
            " ".join(["_tr_loss", "_initial_global_step", *_SINCE_THE_LAST_LOG]),
        )
        self.args.eval_on_start = self._evaluates_on_start
        callbacks = by_class(
            callback
            for callback in trainer.callback_handler.callbacks
            if not is_from(callback, "transformers") or hasattr(callback, "state")
        )
        variables = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
        }
        variables |= {name: held for name, held in vars(trainer).items() if name not in variables}
        for name, callback in callbacks.items():
            variables |= attributes_of(name, callback)
        self.run.track(**stateful_among(variables))
        self._numbers = Numbers({"": trainer, **callbacks})
        self._following = Following(self.run, self._numbers.now, self._numbers.restore)
        libraries = [
            "transformers",
            *["trl"] * any(k.__module__.startswith("trl.") for k in type(trainer).__mro__),
        ]
        self._layout.begin(
            f"{type(trainer).__name__} of {' and '.join(map(release_of, libraries))}",
            lambda held: is_from(held, "accelerate"),
            "Make it an attribute of the Trainer or of a callback, by the end of on_train_begin.",
            self._with_count,
        )

    def _with_count(self, batch: Any) -> tuple[Any, float | None]:
        """Counted where it is read, so that no step waits for a card to learn its weight."""
        count = self.trainer._get_num_items_in_batch([batch], _HOST)
        return batch, None if count is None else float(count)

    def _run_epoch(self, stock: Stock, **given: Any) -> None:
        is_resumed = False
        if not self._numbers:
            self._begin()
            if is_resumed := bool(self.run.notes):
                self._repeat_the_last_steps_end(given)
        with replaced(self.args, **({"ignore_data_skip": False} if is_resumed else {})):
            stock(**given | {"resume_from_checkpoint": "anyrank" if is_resumed else None})

    def _repeat_the_last_steps_end(self, given: dict[str, Any]) -> None:
        trainer, notes = self.trainer, self.run.notes
        assert self._numbers
        self.run.restore_again()
        self._numbers.restore(notes["numbers"])
        self._tallies.restore(notes["lists"])
        vars(trainer).update(notes["since_the_last_log"])
        vars(trainer.control).update(notes["control"])
        trainer.control.should_training_stop |= self.run.first_step >= trainer.state.max_steps
        trainer._tr_loss.copy_(notes["loss"])
        self.run.seed_what_follows()
        names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        self._end_step(self._stock_tail, trainer._tr_loss, None, *(given[name] for name in names))

    def _get_turns(
        self, _stock: Stock, _batches: Any, count: int, _device: Any
    ) -> tuple[list[Turn], None]:
        control, layout = self.trainer.control, self._layout
        self._following.catch_up()
        self._step = None if control.should_training_stop else self.run.next_step()
        if not self._step:
            control.should_training_stop = True
            return [], None
        self._ends = bool(layout.steps) and layout.ends_the_epoch(
            self._step.index % self._steps_per_epoch
        )
        turns = [Turn() for _ in range(count)]
        turns[-1].is_last = True
        return turns, None

    def _training_step(
        self, stock: Stock, model: Any, turn: Any, *others: Any, **kwargs: Any
    ) -> Tensor:
        trainer, run, step = self.trainer, self.run, self._step
        if not isinstance(turn, Turn):
            return stock(model, turn, *others, **kwargs)
        if not (step and turn.is_last):
            return torch.zeros((), device=run.device)
        # An idle rank needs these too, and a schedule-free optimiser changes weights in them.
        model.train()
        trainer.optimizer.train()
        for batch, count in run.micro_batches():
            run.collect(self._compute(stock, model, step, batch, count))
        everyones = run.collected.values()
        self._tallies.add((added for added, _, _ in everyones), self._layout.processes)
        trainer.current_flos += sum(operations for _, operations, _ in everyones)
        trainer.state.num_input_tokens_seen += sum(tokens for _, _, tokens in everyones)
        if _TRL_TOKENS in vars(trainer) and everyones:
            trainer._metrics["train"]["num_tokens"] = [getattr(trainer, _TRL_TOKENS)]
        trainer.optimizer._is_overflow = step.skipped
        return torch.full((), step.loss, device=run.device)

    def _compute(
        self, stock: Stock, model: Any, step: anyrank.Step, batch: Any, count: float | None
    ) -> Any:
        trainer, state = self.trainer, self.trainer.state
        # Each micro-batch's loss is its own mean, and counts by its tokens in the global one.
        is_weighted = (
            count is not None and getattr(trainer, "loss_is_scaled_for_ga", None) is not False
        )
        items = None if count is None else torch.full((), count, device=self.run.device)

        def backward(loss: Tensor, retain_graph: bool = False, **_: Any) -> None:
            step.backward(loss, count if is_weighted else 1.0, retain_graph)

        with replaced(state, num_input_tokens_seen=0):
            self._stock_count(batch)
            tokens = state.num_input_tokens_seen
        operations = float(trainer.floating_point_ops(batch))
        with (
            alone(),
            replaced(trainer.accelerator, backward=backward),
            replaced(trainer, current_gradient_accumulation_steps=1),
            self._tallies.taking() as added,
        ):
            stock(model, batch, items)
        return added, operations, tokens

    def _end_step(
        self, stock: Stock, loss: Tensor, norm: Any, *others: Any, learning_rate: Any = None
    ) -> None:
        """The step ends before the Trainer logs, evaluates and saves. A resume repeats those."""
        control, args = self.trainer.control, self.args
        if self._step:
            self._step, by_epoch = (
                None,
                self._ends and "epoch" in (args.eval_strategy, args.save_strategy),
            )
            self.run.end_step(
                self._notes(norm, learning_rate),
                pause=self._ends,
                save=control.should_evaluate or control.should_save or by_epoch,
                may_be_last=control.should_training_stop,
            )
        notes = self.run.notes or {"norm": norm, "rate": learning_rate}
        stock(loss, notes["norm"], *others, learning_rate=notes["rate"])

    def _notes(self, norm: Any, rate: Any) -> dict[str, Any]:
        trainer, state = self.trainer, self.trainer.state
        assert self._numbers
        names = (field.name for field in dataclasses.fields(state))
        kept = {name: getattr(state, name) for name in names if name not in _OF_THIS_START}
        # A stop at max_steps is decided afresh, since that may be raised.
        stops = trainer.control.should_training_stop and state.global_step < state.max_steps
        return {
            "state": kept | {"log_history": list(state.log_history)},
            "control": vars(trainer.control) | {"should_training_stop": stops},
            "since_the_last_log": {name: getattr(trainer, name) for name in _SINCE_THE_LAST_LOG},
            "numbers": self._numbers.changed(),
            "lists": self._tallies.lists(),
            "loss": trainer._tr_loss.clone(),
            "norm": norm,
            "rate": rate,
        }

    def _save_checkpoint(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        # Each rank has looked for the best folder, which rank 0 may not have written by then.
        state, run = self.trainer.state, self.run
        state.best_model_checkpoint = run.gather({run.world.rank: state.best_model_checkpoint}).get(
            0
        )

    def _finalize(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        if not self._numbers:
            self._begin()
        self.run.finish()  # Before load_best_model_at_end changes the weights.
        # The Trainer divides by this attempt's steps, but the sum is that of the whole run.
        total, steps = (
            trainer._total_loss_scalar + trainer._tr_loss.item(),
            trainer.state.global_step,
        )
        trainer._tr_loss.zero_()
        trainer._total_loss_scalar = (
            total / max(steps, 1) * max(steps - trainer._initial_global_step, 0.001)
        )
        return stock(*args, **kwargs)
