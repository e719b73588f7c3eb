"""Starting the run's own program in a scratch folder that only links to its checkpoint."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from common.runs.checkpoints import Checkpoint
from common.runs.frozen import frozen_files_of
from common.runs.outcome import OUTCOME_VARIABLE, Outcome
from common.runs.replay import REPLAY_VARIABLE, ReplayPlan
from common.settings import layers
from common.settings.documents import dump_document
from common.settings.run import RunSettings, clashing_names
from launch.flag_words import with_flags
from launch.scripts import RUNNER

_NEVER = 10**9
# None of these changes a result.
QUIET: layers.Layer = {
    "save_every": 0,
    "save_share": 0,
    "save_minutes": _NEVER,
    "preview_every": 0,
    "scores.every": 0,
    "scores.patience": 0,
    "scores.stop_on_divergence": False,
    "trackers": [],
    "tensorboard": False,
    "profile.steps": [],
    "data.stage_to": None,
    "keep_checkpoints": _NEVER,
    "spot_check_every": 0,
    "takeover": False,
    "device": "auto",
}


@dataclass(frozen=True)
class Program:
    """`target` is a script's path, or names a trainer."""

    target: str
    schema: type[RunSettings]
    # The module that starts it.
    runner: str
    flags: list[str]

    def going_back_to(self, step: int) -> "Program":
        return replace(self, flags=with_flags(self.flags, *[f"--checkpoint={step}"] * (step > 0)))

    def run(self, plan: ReplayPlan, settings: layers.Layer, ranks: int) -> Outcome:
        scratch, theirs = plan.scratch, clashing_names(self.schema)
        quiet = QUIET | ({"compile": False, "hang_timeout": _NEVER} if plan.debug_at else {})
        quiet = {key: v for key, v in quiet.items() if key.partition(".")[0] not in theirs}
        values = layers.validate(self.schema, settings | quiet).model_dump(mode="json")
        del values["device"]  # A script's own choice stands.
        (scratch / "settings.yaml").write_text(dump_document(values), encoding="utf-8")
        (scratch / "plan.json").write_text(plan.model_dump_json(), encoding="utf-8")
        own = [f"--config={scratch / 'settings.yaml'}", f"--run-dir={scratch / 'run'}"]
        words = [self.target, *with_flags(self.flags, *own)]
        if ranks > 1:
            launcher = ["launch", "run", f"--nproc={ranks}", "--max-restarts=0"]
            words = [*launcher, *([] if self.runner == RUNNER else [self.runner]), *words]
        else:
            words = [self.runner, *words]
        outcome = scratch / "outcome.json"
        outcome.unlink(missing_ok=True)
        changes = {OUTCOME_VARIABLE: str(outcome), REPLAY_VARIABLE: str(scratch / "plan.json")}
        # What the ranks say goes to standard error, so that the result can be piped.
        output = None if plan.debug_at else 2
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", *words], env=os.environ | changes, stdout=output)
        return Outcome.read(outcome) or Outcome(state="failed")


def link(checkpoint: Checkpoint, scratch: Path) -> None:
    """File by file, so that nothing that is written there reaches the run."""
    source = checkpoint.path.resolve()
    files = [
        f"checkpoints/{source.name}/{n}" for n in ("manifest.json", *checkpoint.manifest.checksums)
    ]
    for name in (*files, *frozen_files_of(source)):
        (target := scratch / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source.parent.parent / name)
