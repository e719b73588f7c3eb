"""Accelerator's methods, as a script that is adapted meets them."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

import anyrank
from anyrank.adapters.accelerate import reading, state
from anyrank.adapters.accelerate.evaluation import SharedEvaluation
from anyrank.adapters.accelerate.frames import Place
from anyrank.adapters.accelerate.loop import Stage, Training
from anyrank.adapters.batches import Layout
from anyrank.adapters.joining import OWN_LOOP, joined, refuse
from anyrank.adapters.patching import around, require_names, require_on

Stock = Callable[..., Any]

_PRIVATE = {
    "accelerator:Accelerator": "_do_sync prepare_data_loader prepare_optimizer sync_gradients",
    "data_loader": "prepare_data_loader(num_processes,put_on_device) skip_first_batches",
    "optimizer:AcceleratedOptimizer": "step step_was_skipped",
    "scheduler:AcceleratedScheduler": "step",
}
_ENGINES = {
    "deepspeed_plugin": "DeepSpeed",
    "deepspeed_plugins": "DeepSpeed",
    "fsdp_plugin": "Accelerate's FSDP",
    "megatron_lm_plugin": "Megatron-LM",
    "parallelism_config": "Tensor or context parallelism",
    "torch_tp_plugin": "Tensor parallelism",
}
# The attribute of an Accelerator that belongs to a Trainer, whose own adapter drives it.
INNER = "_anyrank_is_inner"


class Script:
    """What the script has prepared, with any of its Accelerators."""

    training: Training | None = None
    # The loader that it trains on, or is expected to.
    loader: "PreparedLoader | None" = None
    evaluation: SharedEvaluation | None = None
    # Whether the last batches were the training's, whose sums are those of one nominal process.
    has_shares = False
    has_loaded_state = False


class PreparedLoader(DataLoader[Any]):
    """The training loader gives this rank's micro-batches. Any other gives all of its batches."""

    def __init__(self, accelerator: Any, original: Any, whole: Any, places_data: bool) -> None:
        vars(self).update(accelerator=accelerator, original=original, whole=whole)
        vars(self).update(places_data=places_data, _is_accelerate_prepared=True)

    def __getattr__(self, name: str) -> Any:
        if name == "total_batch_size" and self is Script.loader:
            return self.whole.total_batch_size * self._layout().processes ** (
                not self.accelerator.split_batches
            )
        return getattr(vars(self).get("whole"), name)

    def __len__(self) -> int:
        turns = self._layout().turns if self is Script.loader else None
        return len(self.whole) if turns is None else turns

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        training = Script.training
        place = Place(training.around_prepare if training else set())
        if training and self._trains(training, place):
            training.may_skip, Script.has_loaded_state = Script.has_loaded_state, False
            Script.has_shares = True
            yield from training.passes(self._layout(), place, self.places_data)
            return
        if not training and self is Script.loader:
            Script.loader = None
        had_shares, Script.has_shares = Script.has_shares, False
        if (
            place.is_a_for
            and place.loop
            and not state.is_alone()
            and reading.gathers_whole_rows(place.loop)
        ):
            Script.evaluation = SharedEvaluation(self.whole, self.accelerator.gradient_state)
        try:
            yield from Script.evaluation.passes() if Script.evaluation else self.whole
        finally:
            Script.evaluation = None
            Script.has_shares = had_shares and bool(training and training.is_iterating)

    def _layout(self) -> Layout:
        accelerator = self.accelerator
        return Layout(
            self.original, accelerator.gradient_accumulation_steps, accelerator.split_batches
        )

    def _trains(self, training: Training, place: Place) -> bool:
        if not place.loop or training.is_iterating or not torch.is_grad_enabled():
            return False
        inner = [node for node in ast.walk(place.loop) if isinstance(node, ast.For)][
            place.is_a_for :
        ]
        if not place.is_a_for and reading.calls_in(
            [n for n in inner if n is not place.loop], "backward"
        ):
            return False  # A look at one batch, between the epochs.
        if training.place:
            return self is Script.loader and place.loop is training.place.loop
        is_in_train_mode = any(model.training for model in self.accelerator._models)
        may_train = is_in_train_mode and not reading.calls_in(
            place.loop.body, "no_grad", "inference_mode"
        )
        return self is Script.loader and bool(
            reading.calls_in(place.loop.body, "backward") or may_train
        )


def adapt(accelerate: Any) -> None:
    require_names("accelerate", _PRIVATE)
    state.adapt(accelerate)
    kind = accelerate.Accelerator
    around(kind, "__init__", _init)
    around(kind, "prepare_data_loader", _prepare_data_loader)
    methods: dict[str, Stock] = {
        "prepare_optimizer": _prepare_optimizer,
        "backward": _backward,
        "gather": _gather,
        "gather_for_metrics": _gather_for_metrics,
        "reduce": _reduce,
        "clip_grad_norm_": _clip,
        "clip_grad_value_": _clip,
        "check_trigger": _check_trigger,
        "log": _unless_waiting,
        "save_state": _unless_waiting,
        "load_state": _load_state,
        "end_training": _end_training,
        "accumulate": _accumulate,
    }
    for name, new in methods.items():
        around(kind, name, _for_scripts(new))
    kind.sync_gradients = property(_sync_gradients, kind.sync_gradients.fset)
    # A Trainer multiplies its loss by this, to undo an average that anyrank does not take.
    kind.num_processes = property(
        lambda self: 1 if INNER in vars(self) else self.state.num_processes
    )
    around(accelerate.optimizer.AcceleratedOptimizer, "step", _step_the_optimizer)
    around(accelerate.scheduler.AcceleratedScheduler, "step", _step_the_scheduler)
    for module in (accelerate, accelerate.accelerator, accelerate.data_loader):
        around(module, "skip_first_batches", _skip_first_batches)


def _for_scripts(new: Stock) -> Stock:
    def call(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        if INNER in vars(self):
            return stock(self, *args, **kwargs)
        return new(stock, self, *args, **kwargs)

    return call


def _stage() -> Stage:
    """Whoever asks after the backward pass needs to know whether the gradient is whole."""
    if Script.training:
        Script.training.advance()
    return Script.training.stage if Script.training else Stage.OUTSIDE


def _init(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    joined("cpu" if kwargs.get("cpu") else None)
    for keyword, name in _ENGINES.items():
        if kwargs.get(keyword) is not None:
            state.refuse_engine(name)
    stock(self, *args, **kwargs)
    require_on(
        "accelerate", self, "_models _schedulers _custom_objects _dataloaders scaler native_amp"
    )
    if self.mixed_precision == "fp8":
        refuse("fp8 keeps scales that follow each process's own batches.", "Use bf16.")
    if self.scaler is not None:
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=False)  # anyrank scales.


def _prepare_data_loader(
    stock: Stock, self: Any, data_loader: Any, device_placement: bool | None = None, **_: Any
) -> Any:
    from accelerate.data_loader import prepare_data_loader

    if (
        getattr(data_loader, "_is_accelerate_prepared", False)
        or vars(self).get(INNER) == "training"
    ):
        return data_loader
    places = self.device_placement if device_placement is None else device_placement
    whole = prepare_data_loader(
        data_loader,
        self.device,
        1,
        0,
        put_on_device=places,
        dispatch_batches=False,
        non_blocking=self.non_blocking,
    )
    self._dataloaders.append(whole)
    if INNER in vars(self):
        return whole
    _finish_if_over()
    prepared = PreparedLoader(self, data_loader, whole, places)
    if Script.loader is None:
        Script.loader = prepared
    return prepared


def _prepare_optimizer(stock: Stock, self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = stock(self, optimizer, *args, **kwargs)
    earlier = Script.training
    if earlier and prepared is earlier.optimizer:
        return prepared
    if earlier and (not earlier.place or earlier.is_iterating):
        refuse("The script prepares a second optimiser.", f"For several, as in a GAN, {OWN_LOOP}.")
    if earlier:
        earlier.finish()
    require_on("accelerate", prepared, "_is_overflow gradient_state")
    Script.training = Training(self, prepared)
    return prepared


def _finish_if_over() -> None:
    """Once a run has finished, the next loader may be that of another."""
    if Script.training and Script.training.run.is_finished:
        Script.training = Script.loader = None


def _backward(_stock: Stock, _self: Any, loss: Tensor, **kwargs: Any) -> None:
    training = Script.training
    if not (training and training.is_iterating) or training.run.is_finished:
        raise anyrank.Failure(
            "accelerator.backward() was called outside the loop over the training loader.",
            "anyrank adapts one loop, over the first DataLoader that went through prepare(), with "
            f"one prepared optimiser. Prepare that loader first; or {OWN_LOOP}.",
        )
    if unknown := kwargs.keys() - {"retain_graph"}:
        raise anyrank.Failure(f"accelerator.backward() was given {min(unknown)}.", "Leave it out.")
    training.backward(loss, bool(kwargs.get("retain_graph")))


@contextmanager
def _accumulate(*_: Any) -> Iterator[None]:
    yield


def _sync_gradients(self: Any) -> bool:
    _stage()
    return self.gradient_state.sync_gradients


def _step_the_optimizer(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    training = Script.training
    if not (training and training.place and self is training.optimizer):
        # The Trainer's adapter sets this flag in a step that is skipped.
        return None if self._is_overflow else stock(self, *args, **kwargs)
    if training.update():
        self._is_overflow = False
        stock(self, *args, **kwargs)
        training.note_weights()
    else:
        self._is_overflow = training.stage is Stage.UPDATING
    return None


def _step_the_scheduler(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    if _stage() in (Stage.OUTSIDE, Stage.UPDATING) or not self.step_with_optimizer:
        stock(self, *args, **kwargs)


def _clip(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _stage() in (Stage.OUTSIDE, Stage.UPDATING):
        return stock(self, *args, **kwargs)
    return torch.zeros((), device=self.device)


def _unless_waiting(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The step's last pass speaks for all of them."""
    return None if _stage() is Stage.WAITING else stock(self, *args, **kwargs)


def _is_a_share() -> bool:
    return Script.has_shares and joined().nominal_processes > 1


def _gather(stock: Stock, self: Any, tensor: Any) -> Any:
    """In training, as if each nominal process had this rank's value. Elsewhere it has all rows."""
    if not _is_a_share():
        return tree_map_only(Tensor, torch.atleast_1d, tensor)
    leaves = [leaf for leaf in tree_leaves(tensor) if isinstance(leaf, Tensor)]
    training = Script.training
    if training and training.stage is Stage.COMPUTING and any(leaf.ndim > 1 for leaf in leaves):
        raise anyrank.Failure(
            "The script gathers rows from all processes before its backward pass, but each "
            "micro-batch is computed alone.",
            f"For a loss over the whole batch, {OWN_LOOP}, with step.backward_whole().",
        )
    count = joined().nominal_processes
    return tree_map_only(Tensor, lambda own: torch.cat([torch.atleast_1d(own)] * count), tensor)


def _gather_for_metrics(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    own = stock(self, *args, **kwargs)
    return Script.evaluation.gather(own) if Script.evaluation else own


def _reduce(
    _stock: Stock, _self: Any, tensor: Any, reduction: str = "sum", scale: float = 1.0
) -> Any:
    count = joined().nominal_processes if _is_a_share() and reduction == "sum" else 1
    return tree_map_only(Tensor, lambda own: own * (count if scale == 1 else count * scale), tensor)


def _check_trigger(_stock: Stock, self: Any) -> bool:
    if _stage() in (Stage.COMPUTING, Stage.WAITING):
        return False
    is_set, self.flag_tensor = self.flag_tensor is not None, None
    run = joined()
    return any(run.gather({run.world.rank: is_set}).values())


def _load_state(_stock: Stock, _self: Any, input_dir: Any = None, *_: Any, **__: Any) -> None:
    """The run's own checkpoint is restored when the loop begins, and is never the older one."""
    if not joined().first_step or (Script.training and Script.training.place):
        refuse(
            f"The script loads its own checkpoint {input_dir or ''}, which says nothing of the "
            "samples that it had, and holds pickles.",
            "anyrank resumes by itself: leave that option out, and give the earlier --run-dir. "
            "To begin a new run from those weights, load them as the pretrained model.",
        )
    Script.has_loaded_state = True


def _skip_first_batches(stock: Stock, dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, PreparedLoader):
        return stock(dataloader, num_batches)
    if dataloader is not Script.loader:
        return stock(dataloader.whole, num_batches)
    if num_batches and not joined().first_step:
        refuse("The script skips batches at the start of a new run.", "anyrank resumes by itself.")
    return dataloader


def _end_training(stock: Stock, self: Any) -> None:
    if Script.training:
        Script.training.finish()
    stock(self)
