"""One rank of a small real run, in which the last rank may kill itself."""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import anyrank
from common.distributed.environment import read_placement
from common.distributed.signals import stop_request
from common.runs.folder import RunFolder
from common.training.command import exit_at_once, run
from launch.commands.doctor.records import Record
from launch.flag_words import values_of

_WIDTH = 512


class Settings(anyrank.RunSettings):
    fatal_step: int = 0
    """The step in which the last rank dies."""


class SmallRun(anyrank.Trainer[Settings, anyrank.TorchData]):
    name = "doctor"
    schema = Settings

    def __init__(self, settings: Settings, data: anyrank.TorchData, device: torch.device) -> None:
        super().__init__(settings, data, device)
        layers = nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    @classmethod
    def open_data(cls, settings: Settings, world: anyrank.World) -> anyrank.TorchData:
        return anyrank.TorchData(torch.utils.data.TensorDataset(torch.rand(settings.batch, _WIDTH)))

    def step(self, step: anyrank.Step) -> None:
        placement = read_placement(os.environ)
        is_last = placement.rank == placement.world_size - 1

        def loss(micro: anyrank.MicroBatch) -> Tensor:
            # The others are by then in the sum, or on their way there.
            if is_last and step.index + 1 == self.settings.fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            (clean,) = micro.data
            return (self.model(clean + torch.randn_like(clean)) - clean).square().mean()

        step.optimize("denoise", loss, self.optimizer)


def _tell_what_was_saved(folder: RunFolder) -> None:
    if checkpoint := folder.checkpoints.choose():
        sums = checkpoint.manifest.checksums
        of_tensors = "".join(sums[name] for name in sorted(sums) if name.endswith(".safetensors"))
        digest = hashlib.sha256(of_tensors.encode()).hexdigest()
        Record("saved", 0, {"step": checkpoint.manifest.step, "digest": digest}).send()


if __name__ == "__main__":
    stop_request.listen()
    status = run(SmallRun, sys.argv[1:])
    if read_placement(os.environ).rank == 0:
        _tell_what_was_saved(RunFolder(Path(values_of(sys.argv, "--run-dir")[0])))
    exit_at_once(status)
