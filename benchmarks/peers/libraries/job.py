"""`job LIBRARY stock|adapted FOLDER STEPS`, on each rank. It trains STEPS steps at each turn."""

import importlib
import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from anyrank.adapters.installing import install

BATCH, TOKENS, WORDS = 8, 128, 2048
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}


def with_trainer(model: Any, data: Any) -> None:
    transformers = importlib.import_module("transformers")
    args = transformers.TrainingArguments(
        "out", per_device_train_batch_size=BATCH, use_cpu=True, disable_tqdm=True
    )
    args.ddp_find_unused_parameters = False
    transformers.Trainer(model, args, train_dataset=data).train()


def with_accelerate(model: Any, data: Any) -> None:
    accelerator = importlib.import_module("accelerate").Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(data, BATCH, shuffle=True)
    )
    total = 0.0
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            total += loss.item()
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(model: Any, data: Any) -> None:
    lightning = importlib.import_module("lightning")

    class Module(lightning.LightningModule):  # type: ignore[name-defined,misc]
        def training_step(self, batch: Any) -> Any:
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1, gradient_clip_val=1, enable_progress_bar=False
    )
    trainer.fit(module, DataLoader(data, BATCH, shuffle=True))


def take_turns(folder: Path, steps: int) -> None:
    rank, updates, began = os.environ["RANK"], itertools.count(1), 0.0

    def after_update(*_: object) -> None:
        nonlocal began
        if next(updates) % steps == 0:
            (folder / f"done-{rank}").write_text(str((time.perf_counter() - began) / steps))
            (folder / f"go-{rank}").read_text()
            began = time.perf_counter()

    register_optimizer_step_post_hook(after_update)


def main(library: str, kind: str, folder: str, steps: str) -> None:
    if kind == "adapted":
        install()
    os.chdir(folder)
    take_turns(Path(), int(steps))
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, vocab_size=WORDS, num_attention_heads=4)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (16_000, TOKENS))]
    globals()[f"with_{library}"](transformers.LlamaForCausalLM(config), data)


if __name__ == "__main__":
    main(*sys.argv[1:])
