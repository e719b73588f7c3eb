"""Trackers for Weights & Biases and ClearML. Copy this file, and name one in the settings:

python -m trainers.biggan --set trackers=my_trackers:WeightsAndBiases
"""

import re
from collections.abc import Mapping
from pathlib import Path

from anyrank import TrackedRun, Tracker


class WeightsAndBiases(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self.image = wandb.Image
        self.remote = wandb.init(
            id=run.id, resume="allow", name=run.folder.name, dir=run.folder, config=run.settings
        )
        # Its own step counter cannot go back, as a run that was killed does.
        self.remote.define_metric("*", step_metric="step")

    def add_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.remote.log({"step": step, **values})

    def add_preview(self, step: int, path: Path) -> None:
        self.remote.log({"step": step, "preview": self.image(str(path))})

    def close(self) -> None:
        self.remote.finish()


class ClearML(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        from clearml import Task

        # ClearML itself remembers its last task only in this home folder, and for three days.
        earlier = Task.query_tasks(project_name="anyrank", task_name=f"-{re.escape(run.id)}$")
        self.task = Task.init(
            project_name="anyrank",
            task_name=f"{run.folder.name}-{run.id}",
            reuse_last_task_id=earlier[0] if earlier else False,
            continue_last_task=0 if earlier else False,  # 0 continues without shifting the steps.
            auto_connect_arg_parser=False,
            auto_connect_frameworks=False,
        )
        self.task.set_parameters_as_dict({"settings": run.settings})

    def add_metrics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            title, _, series = name.partition("/")
            self.task.get_logger().report_scalar(title, series or title, value, step)

    def add_preview(self, step: int, path: Path) -> None:
        self.task.get_logger().report_image("preview", "samples", step, local_path=str(path))

    def close(self) -> None:
        self.task.close()
