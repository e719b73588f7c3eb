"""Metrics and previews for TensorBoard, which is an extra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.monitoring.trackers import TrackedRun, Tracker


class TensorBoardTracker(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what an earlier attempt wrote after its last checkpoint.
        folder = str(run.folder / "tensorboard")
        self._writer: Any = SummaryWriter(folder, purge_step=run.step + 1, flush_secs=10)

    def add_metrics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def add_preview(self, step: int, path: Path) -> None:
        if path.suffix == ".png":
            with Image.open(path) as picture:
                pixels = np.array(picture.convert("RGB"))
            self._writer.add_image("preview", pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()
