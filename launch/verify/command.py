"""anyrank verify"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from common.distributed.environment import read_placement
from common.errors import ExitStatus, Failure, Refusal
from common.runs.folder import RunFolder
from common.text import some_of
from launch.lookup import require_unhidden, split_trainer, trainer_class
from launch.verify.trials import Trial, Trials

if TYPE_CHECKING:
    from common.training.trainer import AnyTrainer
    from launch.verify.audit import Evidence
    from launch.verify.comparing import Difference

_RANKS = (2, 3)
_REPLICA_CHECK = "differs from rank 0 in"
_LOG_LINES = 25
_AGAIN = "again"


def verify(
    context: typer.Context,
    trainer: Annotated[str, Argument(help="biggan, or a module of your own. Its flags follow.")],
    steps: Annotated[int, Option(min=2, help="Enough for every phase to have acted.")] = 8,
) -> None:
    """Check that a trainer gives the same bits on 1, 2 and 3 processes, and across a restart."""
    if read_placement(os.environ).world_size > 1:
        raise Refusal("verify starts its own processes.", "Run it once, without a launcher.")
    name, _, class_name = trainer.partition(":")
    module, flags = split_trainer([name, *context.args])
    require_unhidden("launch", "trainers")
    target = f"{module}:{class_name}" if class_name else module
    subject = trainer_class(target)
    flags = _checked(subject, flags, steps)
    trials = Trials(target, flags, Path(tempfile.mkdtemp(prefix="anyrank-verify-")))
    print(f"Training {subject.__name__} for {steps} steps, with --deterministic.", flush=True)
    reference = _finished(trials.on(1))
    print(f"{'1 process':28} the reference", flush=True)
    # An odd step, so that the restart falls inside any interval of two or four.
    halfway = (steps - 1) // 2 | 1
    evidence = _audited(subject, trials)
    for ranks in (*_RANKS, None):
        trial = trials.on(ranks) if ranks else trials.restarted(reference, halfway)
        title = f"{ranks} processes" if ranks else f"A restart after step {halfway}"
        if not _matches(title, trial, reference, evidence):
            print(f"The runs and their logs are in {trials.folder}.")
            raise typer.Exit(ExitStatus.FAILED)
    shutil.rmtree(trials.folder, ignore_errors=True)
    if evidence.unsaved:
        print("NOT verified: a later restart would lose state.", *evidence.unsaved, sep="\n  ")
        raise typer.Exit(ExitStatus.FAILED)
    if changing := [name for name in evidence.values_in_a_step if "param_groups" not in name]:
        print(f"Note: no checkpoint holds {some_of(changing)}. In these steps that did no harm.")
    print("Verified: the number of processes and a restart change nothing.")


def _audited(trainer: "type[AnyTrainer]", trials: Trials) -> "Evidence":
    from launch.verify.audit import audit

    return audit(trainer, trials.flags_for(_AGAIN))


def _checked(trainer: "type[AnyTrainer]", flags: list[str], steps: int) -> list[str]:
    from common.settings.flags import parse_flags
    from common.training.plan import Plan

    presets = trainer.presets().descriptions
    given = parse_flags(flags, "anyrank verify TRAINER", "", presets)
    if given.run_dir or given.checkpoint != "latest" or given.dry_run or given.list_settings:
        raise Refusal("verify makes its own runs.", "Give it only the flags that change settings.")
    usual = ["--device=cpu", *["--preset=smoke"] * ("smoke" in presets)]
    needed = [f"--steps={steps}", "--deterministic", "--save-every=1"]
    for setting in (
        f"keep_checkpoints={steps}",
        "log_every=1",
        "preview_every=2",
        "cuda.share=true",
    ):
        needed.append(f"--set={setting}")
    flags = [*usual, *flags, *needed, "--set=compile=false", "--set=trackers=[]"]
    unused = Path(tempfile.gettempdir(), f"anyrank-verify-{os.getpid()}-plan")
    settings = Plan(trainer, parse_flags([*flags, f"--run-dir={unused}"], "", "", presets)).settings
    if settings.micro_batches < 2:
        raise Refusal(
            "A batch is a single micro-batch, so further processes would have nothing to do.",
            f"Add --batch {4 * settings.micro_batch}, or lower --micro-batch.",
        )
    return flags


def _finished(trial: Trial) -> Trial:
    if trial.outcome.state == "finished":
        return trial
    lines = trial.log.read_text(errors="replace").splitlines()
    own = [n for n, line in enumerate(lines) if line.startswith(("Refused:", "Failed:"))]
    said = lines[own[0] :][:_LOG_LINES] if own else lines[-_LOG_LINES:]
    error = Refusal if trial.outcome.state == "refused" else Failure
    raise error(
        "\n  ".join([f"The run {trial.run.path.name} did not finish:", *said]),
        f"Its whole output is in {trial.log}.",
    )


def _matches(title: str, trial: Trial, reference: Trial, evidence: "Evidence") -> bool:
    from launch.verify.causes import likely_cause
    from launch.verify.comparing import first_difference

    difference, reason = first_difference(trial.run, reference.run), trial.outcome.reason or ""
    if not difference and _REPLICA_CHECK not in reason:
        _finished(trial)
        print(f"{title:28} identical", flush=True)
        return True
    print(f"{title:28} DIFFERENT at step {difference.step if difference else trial.outcome.step}")
    lines = _describe(difference, evidence.tensors_in_a_pass) if difference else [reason]
    again = RunFolder(reference.run.path.with_name(_AGAIN))
    cause = likely_cause(
        evidence,
        repeats_itself=not first_difference(again, reference.run),
        after_restart=trial.run.path.name == "restarted",
    )
    print(*(f"  {line}" for line in lines), f"Likely cause: {cause}", sep="\n")
    return False


def _describe(difference: "Difference", suspects: list[str]) -> list[str]:
    lines = []
    if gaps := difference.tensors:
        first = next((name for name in suspects if name in gaps), next(iter(gaps)))
        others = f", and so do {len(gaps) - 1} more tensors" if len(gaps) > 1 else ""
        lines.append(f"{first} differs by up to {gaps[first]:.3g}{others}.")
    for name, (now, then) in list(difference.metrics.items())[:3]:
        lines.append(f"{name} is {now}, but {then} in the reference.")
    return lines
