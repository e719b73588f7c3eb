"""Under torchrun: one contestant's loop, as its manual has it. Each imports only its library."""

import importlib
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.peers.job import MAX_NORM, MICRO_BATCH, RANKS, TURN, Job
from benchmarks.peers.models import Sample


def plain(job: Job) -> None:
    model, optimizer, data = job.build()
    batches = iter(DataLoader(data, MICRO_BATCH))
    for done in range(job.steps):
        job.tick(done)
        for _ in range(RANKS):
            (model(**_moved(next(batches), job))["loss"] / RANKS).backward()
        _update_and_save(model, optimizer, done + 1, job)


def ddp(job: Job) -> None:
    if not job.on_cpu:
        torch.cuda.set_device(job.device)
    torch.distributed.init_process_group("gloo" if job.on_cpu else "nccl")
    model, optimizer, data = job.build()
    wrapped = nn.parallel.DistributedDataParallel(model)
    for done, batch in enumerate(_share_of(data, job)):
        job.tick(done)
        wrapped(**_moved(batch, job))["loss"].backward()
        _update_and_save(model, optimizer, done + 1, job)


def _share_of(data: Any, job: Job) -> DataLoader[Sample]:
    sampler = DistributedSampler[Sample](data, RANKS, job.rank, shuffle=False)
    return DataLoader(data, MICRO_BATCH, sampler=sampler)


def _moved(batch: Sample, job: Job) -> Sample:
    return {name: tensor.to(job.device) for name, tensor in batch.items()}


def _update_and_save(
    model: nn.Module, optimizer: torch.optim.Optimizer, step: int, job: Job
) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    if step % TURN == 0 and job.rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, job.folder / f"{step}.pt")


def _import_early(module: str) -> None:
    """The library imports it later if it is installed, which would count as training's memory."""
    with suppress(ImportError):
        importlib.import_module(module)


def accelerate(job: Job) -> None:
    from accelerate import Accelerator

    _import_early("datasets")
    accelerator = Accelerator(cpu=job.on_cpu)
    model, optimizer, data = job.build()
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, MICRO_BATCH))
    for done, batch in enumerate(loader):
        job.tick(done)
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if (done + 1) % TURN == 0:
            accelerator.save_state(job.folder / str(done + 1))


def lightning(job: Job) -> None:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    if job.rank == 0:
        _import_early("s3fs")
    model, optimizer, data = job.build()

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def on_train_batch_start(self, batch: Sample, batch_idx: int) -> None:
            job.tick(self.global_step)

        def training_step(self, batch: Sample) -> Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    Trainer(
        accelerator=job.device.type,
        devices=RANKS,
        strategy="ddp",
        max_steps=job.steps,
        gradient_clip_val=MAX_NORM,
        callbacks=[ModelCheckpoint(job.folder, every_n_train_steps=TURN)],
        logger=False,
        enable_progress_bar=False,
    ).fit(Module(), _share_of(data, job))


def trainer(job: Job) -> None:
    from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

    class Ticking(TrainerCallback):
        def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
            job.tick(state.global_step)

    arguments = TrainingArguments(
        str(job.folder),
        use_cpu=job.on_cpu,
        per_device_train_batch_size=MICRO_BATCH,
        train_sampling_strategy="sequential",
        max_steps=job.steps,
        max_grad_norm=MAX_NORM,
        lr_scheduler_type="constant",
        ddp_find_unused_parameters=False,
        save_steps=TURN,
        report_to="none",
        disable_tqdm=True,
    )
    model, optimizer, data = job.build()
    Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[Ticking()]
    ).train()


def ours(job: Job) -> None:
    from anyrank import Run

    run = Run(
        run_dir=job.folder,
        device=job.device.type,
        batch=RANKS * MICRO_BATCH,
        micro_batch=MICRO_BATCH,
        steps=job.steps,
        data={"workers": 0},
        save_every=TURN,
        save_share=0,  # Interim saves go by the clock, which runs on during the others' turns.
    )
    model, optimizer, data = job.build()
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(DataLoader(data, MICRO_BATCH)):
        job.tick(step.index)
        for batch in step.micro_batches():
            step.backward(model(**batch)["loss"])
        step.clip_grad_norm(MAX_NORM)
        optimizer.step()


def _newest(pattern: str, step_in: Callable[[Any], Any]) -> Callable[[Path], int]:
    """By what the files hold, and not by their names."""

    def read(file: Path) -> Any:
        if file.suffix == ".json":
            return json.loads(file.read_text())
        return torch.load(file, "cpu", mmap=True)

    return lambda folder: max(int(step_in(read(file))) for file in folder.glob(pattern))


def _our_newest(folder: Path) -> int:
    from common.runs.checkpoints import find_checkpoint

    return find_checkpoint(folder).manifest.step


class Peer(NamedTuple):
    title: str
    train: Callable[[Job], None]
    saved_step: Callable[[Path], int]
    ranks: int = RANKS


PEERS = {
    peer.train.__name__: peer
    for peer in [
        Peer("A plain loop, one process", plain, _newest("*.pt", lambda s: s["step"]), ranks=1),
        Peer("DistributedDataParallel", ddp, _newest("*.pt", lambda s: s["step"])),
        Peer("Accelerate", accelerate, _newest("*/optimizer.bin", lambda s: s["state"][0]["step"])),
        Peer("Lightning", lightning, _newest("*.ckpt", lambda s: s["global_step"])),
        Peer("Trainer", trainer, _newest("*/trainer_state.json", lambda s: s["global_step"])),
        Peer("anyrank", ours, _our_newest),
    ]
}

if __name__ == "__main__":
    name, model_name, device, folder, turns = sys.argv[1:]
    PEERS[name].train(Job(model_name, device, Path(folder), int(turns)))
