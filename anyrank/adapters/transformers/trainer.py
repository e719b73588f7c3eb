"""Trainer.train(), which keeps its loop, its callbacks and its files."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from anyrank.adapters.accelerate.accelerator import INNER
from anyrank.adapters.joining import OWN_LOOP, for_training, refuse
from anyrank.adapters.patching import around, require_on
from anyrank.adapters.transformers.evaluation import evaluation_loop
from anyrank.adapters.transformers.training import Training

_PRIVATE = """
    _inner_training_loop create_accelerator_and_postprocess get_resumed_dataloader
    _init_training_state(max_steps,num_update_steps_per_epoch,resume_from_checkpoint)
    _prepare_for_training(max_steps) _finalize_training get_batch_samples(num_batches)
    _run_epoch(model,epoch,trial,ignore_keys_for_eval,start_time,resume_from_checkpoint)
    _run_epoch(epochs_trained,steps_trained_in_current_epoch) _get_num_items_in_batch
    _maybe_log_save_evaluate(tr_loss,grad_norm,learning_rate) _track_num_input_tokens
    _save_checkpoint _save_rng_state _load_rng_state training_step(num_items_in_batch)
    evaluation_loop(description,prediction_loss_only,ignore_keys)
"""
# The others generate text, keep batches for later steps, or couple the samples of all processes.
_OF_TRL = ("_BaseTrainer", "SFTTrainer", "DPOTrainer", "RewardTrainer")


def adapt(module: Any) -> None:
    kind = module.Trainer
    require_on("transformers", kind, _PRIVATE)
    around(kind, "create_accelerator_and_postprocess", _create_accelerator)
    around(kind, "train", _train)
    around(kind, "evaluation_loop", evaluation_loop)


def _create_accelerator(stock: Callable[..., None], trainer: Any) -> None:
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and kind.__name__ not in _OF_TRL:
            refuse(
                f"TRL's {kind.__name__} is not known to compute each batch by itself: such "
                "trainers generate, keep batches for later, or gather from all processes.",
                f"Use SFTTrainer, DPOTrainer or RewardTrainer; or {OWN_LOOP}.",
            )
    stock(trainer)
    vars(trainer.accelerator)[INNER] = True


def _train(
    stock: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    run = for_training()
    _require_usable(trainer, trial)
    if resume_from_checkpoint is True:
        find = import_module("transformers.trainer_utils").get_last_checkpoint
        resume_from_checkpoint = run.world.on_main(lambda: find(trainer.args.output_dir))
    # The run's own checkpoint is never older than the Trainer's.
    if resume_from_checkpoint and not run.first_step:
        refuse(
            f"The script resumes from {resume_from_checkpoint}, which no run of anyrank in "
            f"{run.folder} has written.",
            "anyrank resumes by itself: leave that option out, and give the earlier --run-dir. "
            "To begin a new run from those weights, load them as the pretrained model.",
        )
    with run.guarding(), Training(trainer, run).installed():
        return stock(trainer, None, None, *args, **kwargs)


def _require_usable(trainer: Any, trial: Any) -> None:
    if trial is not None:
        refuse(
            "hyperparameter_search() runs its trials in one process.", "Use `anyrank run --sweep`."
        )
    if trainer.is_model_parallel or getattr(
        trainer, "is_distributed_loading_by_transformers", False
    ):
        refuse(
            "The model is spread over several cards.",
            f"Leave out device_map and tp_plan; or {OWN_LOOP}.",
        )
    if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
        refuse("batch_rebalance deals samples out by rank.", "Use group_by_length.")
    for name in ("_inner_training_loop", "_run_epoch", "get_batch_samples"):
        if not getattr(type(trainer), name).__module__.startswith("transformers."):
            refuse(
                f"{type(trainer).__name__} has its own {name}, which anyrank cannot drive.",
                f"Override compute_loss or training_step instead; or {OWN_LOOP}.",
            )
