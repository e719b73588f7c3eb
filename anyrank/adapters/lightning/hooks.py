"""Calling Lightning's hooks, under whichever of its two names the script has imported it."""

import importlib
from typing import Any

from anyrank.adapters.patching import release_of

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Lightning:
    def __init__(self, module: Any) -> None:
        self.module, self.package = module, module.__name__.partition(".")[0]
        self.call = self.part("trainer.call")
        self.batch_size_of = self.part("utilities.data").extract_batch_size

    @property
    def release(self) -> str:
        return release_of(self.package)

    def part(self, name: str) -> Any:
        return importlib.import_module(f"{self.module.__name__}.{name}")

    def has_own_hook(self, trainer: Any, *names: str) -> bool:
        """Whether the script's module, data module or callbacks have one of these."""
        holders = (trainer.lightning_module, trainer.datamodule, *trainer.callbacks)
        hooks = (getattr(holder, name, None) for holder in holders for name in names)
        return any(hook and not self.is_its_own(hook) for hook in hooks)

    def is_its_own(self, held: Any) -> bool:
        return str(getattr(held, "__module__", "")).partition(".")[0] == self.package

    def transferred(self, trainer: Any, batch: Any, loader: int = 0) -> Any:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
        return self.call._call_strategy_hook(
            trainer, "batch_to_device", batch, dataloader_idx=loader
        )
