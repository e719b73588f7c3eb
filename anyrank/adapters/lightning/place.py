"""Where a fit stands: its counters, its callbacks and the means of the epoch so far."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from anyrank.adapters.keeping import Numbers, attributes_of, by_class, stateful_among
from anyrank.adapters.lightning.hooks import Lightning

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "metric_attribute")
_SUMS = ("value", "cumulated_batch_size", "_forward_cache")
_SHOWN = ("_callback_metrics", "_progress_bar_metrics", "_logged_metrics")


class Place:
    def __init__(self, library: Lightning, trainer: Any) -> None:
        self.trainer, self.loop = trainer, trainer.fit_loop.epoch_loop
        holders = by_class(filter(None, [*trainer.callbacks, trainer.datamodule]))
        # What holds weights is tracked. The rest may hold paths and times, and goes into the notes.
        self._large = {name: held for name, held in holders.items() if _has_rows(held.state_dict())}
        self._small = {name: held for name, held in holders.items() if name not in self._large}
        self.numbers = Numbers(
            {n: held for n, held in holders.items() if not library.is_its_own(held)}
        )

    def parts(self) -> dict[str, Any]:
        trainer = self.trainer
        variables = {"model": trainer.lightning_module, "optimizer": trainer.optimizers[0]}
        variables |= {"scheduler": [config.scheduler for config in trainer.lr_scheduler_configs]}
        variables |= self._large | attributes_of("model", trainer.lightning_module)
        for name, held in self._small.items():
            variables |= attributes_of(name, held)
        return stateful_among(variables)

    def notes(self) -> dict[str, Any]:
        trainer, connector = self.trainer, self.trainer._logger_connector
        return {
            "epoch": trainer.current_epoch,
            "accumulation": trainer.accumulate_grad_batches,
            "loops": self.loop.state_dict(),
            "should_stop": trainer.should_stop,
            "states": {name: _copy_of(held.state_dict()) for name, held in self._small.items()},
            "saved_at": {
                n: getattr(held, "_last_global_step_saved", 0) for n, held in self._small.items()
            },
            "numbers": self.numbers.changed(),
            "shown": {name: dict(getattr(connector, name)) for name in _SHOWN},
            "means": [_described(result) for result in self.loop._results.values()],
        }

    def restore(self, notes: dict[str, Any]) -> None:
        trainer, loop, connector = self.trainer, self.loop, self.trainer._logger_connector
        loop.load_state_dict(notes["loops"])
        # Lightning's own way to restart would pass over batches and validations.
        loop.restarting = False
        for inner in (loop, loop.val_loop):
            inner.on_iteration_done()
        trainer.should_stop = notes["should_stop"]
        for name in self._small.keys() & notes["states"]:
            held, state = self._small[name], _copy_of(notes["states"][name])
            if hasattr(held, "_last_global_step_saved"):
                # Each start has a new logger's folder, but the best files lie in the first.
                held.dirpath, held._last_global_step_saved = (
                    state["dirpath"],
                    notes["saved_at"][name],
                )
            if state:
                held.load_state_dict(state)
        self.numbers.restore(notes["numbers"])
        for name, shown in notes["shown"].items():
            getattr(connector, name).update(shown)
        for described in notes["means"]:
            self._restore_mean(*described)
        connector._first_loop_iter = False

    def _restore_mean(
        self, hook: str, name: str, options: dict[str, Any], sums: dict[str, Any], has_reset: bool
    ) -> None:
        results, path = self.loop._results, options["metric_attribute"]
        value = self.trainer.lightning_module.get_submodule(path) if path else sums["value"]
        sync = self.trainer.strategy.reduce
        results.log(hook, name, value, **options, sync_dist_fn=sync, batch_size=1)
        vars(results[f"{hook}.{name}"]).update(sums, has_reset=has_reset)


def _described(result: Any) -> tuple[Any, ...]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in _OPTIONS} | {
        "reduce_fx": meta.reduce_fx.__name__
    }
    sums = {name: held for name in _SUMS if isinstance(held := getattr(result, name, None), Tensor)}
    return meta.fx.removesuffix(".0"), meta.name, options, sums, result.has_reset


def _has_rows(state: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.ndim for leaf in tree_leaves(state))


def _copy_of(state: Any) -> Any:
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, state)
