"""anyrank verify"""

import dataclasses
import inspect
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from anyrank.adapters.sources import names_used_by
from common.distributed.environment import read_placement
from common.errors import ExitStatus, Failure, Refusal
from common.settings.documents import read_document
from common.settings.flags import parse_flags
from common.settings.run import RunSettings
from launch.commands.verify.causes import likely_cause
from launch.commands.verify.trials import Trial, Trials
from launch.flag_words import split_flags, with_flags
from launch.lookup import require_unhidden, split_trainer, trainer_class
from launch.sandbox.entering import Unprotected, continue_in_sandbox
from launch.scripts import RUNNER
from trainers import TRAINERS

if TYPE_CHECKING:
    from common.training.trainer import AnyTrainer
    from launch.commands.verify.comparing import Difference

_RANKS = (2, 3)
_REPLICA_CHECK = "differs from rank 0 in"
_LOG_LINES = 25


def verify(
    context: typer.Context,
    trainer: Annotated[str, Argument(help="biggan, or your module or script. Flags follow.")],
    steps: Annotated[int, Option(min=2, help="Enough for every phase to have acted.")] = 8,
    unprotected: Unprotected = False,
) -> None:
    """Check that a trainer or script gives the same bits on 1, 2 and 3 processes and restarts."""
    if read_placement(os.environ).world_size > 1:
        raise Refusal("verify starts its own processes.", "Run it once, without a launcher.")
    name, _, class_name = trainer.partition(":")
    module, flags = split_trainer([name, *context.args])
    require_unhidden("launch", "trainers")
    if not (unprotected or module.removeprefix("trainers.") in TRAINERS):
        continue_in_sandbox(context)
    if module == RUNNER:
        subject, target, flags = None, flags[0], _checked(flags[1:], steps, {})
        if names_used_by(Path(target)).needs_an_adapter:
            # Each trial would otherwise take its own number of processes for the nominal one.
            flags = [f"--set=nominal_processes={max(_RANKS)}", *flags]
    else:
        target = f"{module}:{class_name}" if class_name else module
        subject = trainer_class(target)
        flags = _checked(flags, steps, subject.presets().descriptions)
        _require_micro_batches(planned := _planned(subject, flags))
    # A trace is compared apart, since a difference there has other causes.
    is_traced = subject is not None and subject.is_traceable()
    first = with_flags(flags, "--set=compile=false") if is_traced else flags
    trials = Trials(target, first, Path(tempfile.mkdtemp(prefix="anyrank-verify-")))
    trials = trials if subject else dataclasses.replace(trials, runner=RUNNER)
    called = subject.__name__ if subject else target
    print(f"Training {called} for {steps} steps, with --deterministic.", flush=True)
    reference = _finished(trials.on(1))
    print(f"{'1 process':28} the reference", flush=True)
    # An odd step, so that the restart falls inside any interval of two or four.
    halfway = (_last_step(reference) - 1) // 2 | 1
    source = inspect.getfile(subject) if subject else target
    config = read_document(reference.run.config)
    _require_micro_batches(RunSettings(batch=config["batch"], micro_batch=config["micro_batch"]))
    omissions = _omissions(reference)
    for ranks in (*_RANKS, None):
        trial = trials.on(ranks) if ranks else trials.restarted(reference, halfway)
        title = f"{ranks} processes" if ranks else f"A restart after step {halfway}"
        omissions += _omissions(trial)
        if not _matches(title, trial, reference, source, trials):
            print(*(f"Also: {line}\n" for line in dict.fromkeys(omissions)), sep="", end="")
            print(f"The runs and their logs are in {trials.folder}.")
            raise typer.Exit(ExitStatus.FAILED)
    if is_traced and planned.compile is True:
        _verify_compiled(
            dataclasses.replace(trials, flags=flags, folder=trials.folder / "compiled"), halfway
        )
    statuses = filter(None, (run.read_status() for run in reference.runs))
    for line in [line for status in statuses for line in status.advice]:
        print(f"Not checked: {line}")
    shutil.rmtree(trials.folder, ignore_errors=True)
    if omissions := list(dict.fromkeys(omissions)):
        print("NOT verified: something goes untrained or unsaved.", *omissions, sep="\n  ")
        raise typer.Exit(ExitStatus.FAILED)
    print("Verified: the number of processes and a restart change nothing.")


def _verify_compiled(trials: Trials, halfway: int) -> None:
    from common.compile.setup import keep_compiled_code
    from launch.commands.verify.comparing import first_difference

    keep_compiled_code()
    trials.folder.mkdir()
    reference = _finished(trials.on(1))
    print(f"{'Compiled, 1 process':28} the reference", flush=True)
    for ranks in (*_RANKS, None):
        trial = _finished(trials.on(ranks) if ranks else trials.restarted(reference, halfway))
        title = f"Compiled, {ranks} processes" if ranks else "Compiled, a restart"
        if difference := first_difference(trial.run, reference.run):
            raise Failure(
                f"{title}: DIFFERENT at step {difference.step}. A trace has probably frozen a "
                "value that changes.",
                f"Read it through anyrank.untraced(). The runs are in {trials.folder}.",
            )
        print(f"{title:28} identical", flush=True)


def _omissions(trial: Trial) -> list[str]:
    statuses = filter(None, (run.read_status() for run in trial.runs))
    return [omission for status in statuses for omission in status.omissions]


def _last_step(reference: Trial) -> int:
    if (step := min((max([0, *run.checkpoints.steps()]) for run in reference.runs), default=0)) < 2:
        raise Refusal(
            f"The run ended at step {step}, so no restart can be tried.", "Let it take two."
        )
    return step


def _checked(flags: list[str], steps: int, presets: Mapping[str, str]) -> list[str]:
    given = parse_flags(
        split_flags(flags)[0],
        "anyrank verify TRAINER",
        "",
        presets,
    )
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
    return with_flags([*usual, *flags], *needed, "--set=trackers=[]")


def _planned(trainer: "type[AnyTrainer]", flags: list[str]) -> RunSettings:
    from common.training.launching import plan_for

    unused = Path(tempfile.gettempdir(), f"anyrank-verify-{os.getpid()}-plan")
    return plan_for(trainer, parse_flags([*flags, f"--run-dir={unused}"], "", "", {})).settings


def _require_micro_batches(settings: RunSettings) -> None:
    if settings.micro_batches < 2:
        raise Refusal(
            "A batch is a single micro-batch, so further processes would have nothing to do.",
            f"Add --batch {4 * settings.micro_batch}, or lower --micro-batch.",
        )


def _finished(trial: Trial) -> Trial:
    if trial.outcome.state == "finished":
        return trial
    lines = trial.log.read_text(errors="replace").splitlines()
    own = [n for n, line in enumerate(lines) if line.startswith(("Refused:", "Failed:"))]
    # What torchrun adds about its failed workers says nothing new.
    lines = list(itertools.takewhile(lambda line: "distributed/elastic/" not in line, lines))
    said = lines[own[0] :][:_LOG_LINES] if own and own[0] < len(lines) else lines[-_LOG_LINES:]
    error = Refusal if trial.outcome.state == "refused" else Failure
    raise error(
        "\n  ".join([f"The run {trial.run.path.name} did not finish:", *said]),
        f"Its whole output is in {trial.log}.",
    )


def _matches(title: str, trial: Trial, reference: Trial, source: str, trials: Trials) -> bool:
    from launch.commands.verify.comparing import first_difference

    pairs = zip(trial.runs, reference.runs, strict=False)
    difference = next(filter(None, itertools.starmap(first_difference, pairs)), None)
    reason = trial.outcome.reason or ""
    if not difference and _REPLICA_CHECK not in reason:
        _finished(trial)
        print(f"{title:28} identical", flush=True)
        return True
    print(f"{title:28} DIFFERENT at step {difference.step if difference else trial.outcome.step}")
    lines = _describe(difference) if difference else [reason]
    again = trials.on(1, "again").run
    cause = likely_cause(
        source,
        repeats_itself=not first_difference(again, reference.run),
        after_restart=trial.run.path.name == "restarted",
    )
    print(*(f"  {line}" for line in lines), f"Likely cause: {cause}", sep="\n")
    return False


def _describe(difference: "Difference") -> list[str]:
    lines = []
    if gaps := difference.tensors:
        first = next(iter(gaps))
        others = f", and so do {len(gaps) - 1} more tensors" if len(gaps) > 1 else ""
        gap = "in a number or a name" if math.isnan(gaps[first]) else f"by up to {gaps[first]:.3g}"
        lines.append(f"{first} differs {gap}{others}.")
    for name, (now, then) in list(difference.metrics.items())[:3]:
        lines.append(f"{name} is {now}, but {then} in the reference.")
    return lines
