"""Trainer's evaluation: one rank computes each batch, and the stock loop sees all, in order."""

from collections.abc import Callable, Iterator
from typing import Any

from anyrank.adapters.accelerate.state import Marked, alone, is_alone, marked
from anyrank.adapters.joining import joined
from anyrank.adapters.patching import replaced
from anyrank.adapters.tallies import Tallies


def evaluation_loop(
    stock: Callable[..., Any],
    trainer: Any,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    **kwargs: Any,
) -> Any:
    given = (description, prediction_loss_only, ignore_keys)
    if is_alone():
        return stock(trainer, dataloader, *given, **kwargs)
    only_loss = (
        trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    )
    shared = _SharedBatches(trainer, dataloader, only_loss, ignore_keys)
    with replaced(
        trainer, prediction_step=lambda *_, **__: shared.result, preprocess_logits_for_metrics=None
    ):
        return stock(trainer, shared, *given, **kwargs)


class _SharedBatches:
    def __init__(
        self, trainer: Any, loader: Any, only_loss: bool, ignored: list[str] | None
    ) -> None:
        self._trainer, self._loader, self._only_loss, self._ignored = (
            trainer,
            loader,
            only_loss,
            ignored,
        )
        self._predict, self._reduce = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        self._tallies, self._state = Tallies(trainer), trainer.accelerator.gradient_state
        self.result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for item, (result, added) in joined().shared(marked(self._loader), self._compute):
            self.result = result
            self._tallies.add([added])
            with item.active(self._state):
                yield item.batch

    def _compute(self, item: Marked) -> Any:
        with alone(), item.active(self._state), self._tallies.taking() as added:
            loss, logits, labels = self._predict(
                self._trainer.model, item.batch, self._only_loss, ignore_keys=self._ignored
            )
            # Before they travel, since that is what makes logits small enough to keep.
            if logits is not None and self._reduce:
                logits = self._reduce(logits, labels)
        return (loss, logits, labels), added
