"""Lightning's Trainer, which keeps its loops, its callbacks and its loggers."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anyrank.adapters.joining import OWN_LOOP, for_training, joined, refuse
from anyrank.adapters.lightning import records
from anyrank.adapters.lightning.evaluation import Evaluation
from anyrank.adapters.lightning.fitting import Fitting
from anyrank.adapters.lightning.hooks import Lightning
from anyrank.adapters.lightning.strategy import strategy_for
from anyrank.adapters.patching import around, require_names

Stock = Callable[..., Any]

_PRIVATE = {
    "trainer.trainer:Trainer": "_run(model,ckpt_path) num_devices",
    "trainer.call": "_call_strategy_hook",
    "trainer.connectors.accelerator_connector:_AcceleratorConnector": "__init__(devices,num_nodes,"
    "accelerator,strategy,plugins,sync_batchnorm)",
    "trainer.connectors.signal_connector:_SignalConnector": "register_signal_handlers",
    "core.module:LightningModule": "_on_before_batch_transfer log(reduce_fx,batch_size)",
    "loops.fit_loop:_FitLoop": "setup_data on_run_start on_run_end",
    "loops.training_epoch_loop:_TrainingEpochLoop": "run(data_fetcher) on_run_start on_advance_end "
    "_broadcast_sigterm_tensor _build_kwargs _should_accumulate _should_check_val_fx "
    "_num_ready_batches_reached on_iteration_done",
    "loops.optimization.automatic:_AutomaticOptimization": "run(optimizer,batch_idx,kwargs) "
    "_training_step _make_backward_fn output_result_cls",
    "loops.evaluation_loop:_EvaluationLoop": "_evaluation_step(batch,batch_idx,dataloader_idx) "
    "_store_dataloader_outputs _build_kwargs _build_step_args_from_hook_kwargs _is_sequential",
}
_DEVICES = {"auto": None, "cpu": "cpu", "gpu": "cuda", "cuda": "cuda"}
# They train by themselves, or change what a step is.
_CALLBACKS = (
    *("LearningRateFinder", "BatchSizeFinder"),
    *("GradientAccumulationScheduler", "StochasticWeightAveraging"),
)


def adapt(module: Any) -> None:
    require_names(module.__name__, _PRIVATE)
    library = Lightning(module)
    # Every rank logs the values of all.
    warnings.filterwarnings("ignore", r"It is recommended to use `self.log\(.*sync_dist=True")
    connectors = "trainer.connectors"
    connector = library.part(f"{connectors}.accelerator_connector")._AcceleratorConnector
    around(connector, "__init__", partial(_connect, library))
    library.part(f"{connectors}.signal_connector")._SignalConnector.register_signal_handlers = (
        lambda _: None
    )
    around(module.Trainer, "_run", partial(_run, library))
    module.Trainer.num_devices = property(lambda self: self.strategy.world_size)
    around(module.LightningModule, "log", records.log)
    around(
        library.part("loops.evaluation_loop")._EvaluationLoop, "run", partial(_evaluate, library)
    )


def _connect(library: Lightning, stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
    bound = inspect.signature(stock).bind(self, *args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    accelerator = _name_of(given["accelerator"]).removesuffix("accelerator")
    run = joined(_DEVICES.get(accelerator))
    if accelerator not in _DEVICES:
        refuse(f"The accelerator {accelerator} is not one of anyrank's.", "Use cpu or gpu.")
    if not (name := _name_of(given["strategy"])).startswith(("auto", "ddp", "single")):
        refuse(
            f"The strategy {name} sums gradients and saves by itself, so anyrank cannot keep its "
            "promise with it.",
            f"Leave it out. For a model that no card can hold, {OWN_LOOP}, with run.shard().",
        )
    if count := _count_of(given["devices"]):
        run.propose_processes(count * given["num_nodes"])
    if given["sync_batchnorm"] and run.nominal_processes > 1:
        refuse("sync_batchnorm makes results depend on the number of processes.", "Leave it out.")
    environments = library.part("plugins.environments")
    plugins = given["plugins"] if isinstance(given["plugins"], list | tuple) else [given["plugins"]]
    plugins = [p for p in plugins if p and not isinstance(p, environments.ClusterEnvironment)]
    given.update(
        strategy=strategy_for(library),
        plugins=[*plugins, environments.LightningEnvironment()],
        accelerator=run.device.type,
        devices=[run.device.index] if run.device.type == "cuda" else 1,
        num_nodes=1,
        sync_batchnorm=False,
    )
    stock(**given)


def _name_of(choice: Any) -> str:
    return (choice if isinstance(choice, str) else type(choice).__name__).lower()


def _count_of(devices: Any) -> int:
    """0 where the script takes whatever there is."""
    if isinstance(devices, str):
        numbers = [word for word in devices.split(",") if word.strip().isdecimal()]
        return len(numbers) if "," in devices else sum(map(int, numbers))
    return max(0, devices) if isinstance(devices, int) else len(devices)


def _run(
    library: Lightning, stock: Stock, trainer: Any, model: Any, ckpt_path: Any = None, **kwargs: Any
) -> Any:
    if trainer.state.fn != "fit":
        return stock(trainer, model, ckpt_path, **kwargs)
    run = for_training()
    _require_usable(library, trainer, model)
    # The run's own checkpoint is never older than Lightning's.
    if ckpt_path and not run.first_step:
        refuse(
            f"fit() resumes from {ckpt_path}, which says nothing of the samples that it had.",
            "anyrank resumes by itself: leave ckpt_path out, and give the earlier --run-dir. "
            "To begin a new run from those weights, use load_from_checkpoint().",
        )
    with run.guarding(), Fitting(library, trainer, run).installed():
        return stock(trainer, model, None, **kwargs)


def _require_usable(library: Lightning, trainer: Any, model: Any) -> None:
    if not model.automatic_optimization:
        refuse(
            "The module uses manual optimisation, whose updates lie inside training_step.",
            f"Use automatic optimisation; or {OWN_LOOP}, with a phase for each optimiser.",
        )
    kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    found = {
        **{name: name in kinds for name in _CALLBACKS},
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
        "A val_check_interval by the clock": getattr(trainer, "_val_check_time_interval", None),
        "A second fit() with one Trainer": trainer.global_step,
        "The module's own backward()": not library.is_its_own(model.backward),
        "A training_step that takes dataloader_iter": "dataloader_iter"
        in inspect.signature(model.training_step).parameters,
    }
    for name in (name for name, is_used in found.items() if is_used):
        refuse(
            f"{name} cannot be resumed or shared between the ranks.",
            f"Do without it; or {OWN_LOOP}.",
        )


def _evaluate(library: Lightning, stock: Stock, loop: Any) -> Any:
    with Evaluation(library, loop).installed(), torch.random.fork_rng([]):
        # The ranks must read the same batches, also from a loader that shuffles.
        torch.default_generator.manual_seed(joined().settings.seed)
        return stock(loop)
