"""anyrank replay"""

import itertools
import os
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from anyrank.adapters.sources import names_used_by
from common.distributed.environment import read_placement
from common.errors import ExitStatus, Refusal, refusing_os_errors
from common.runs.checkpoints import Checkpoint
from common.runs.folder import RunFolder, Status
from common.runs.outcome import Outcome
from common.runs.replay import ReplayPlan
from common.settings.flags import parse_flags
from common.settings.run import clashing_names, is_among
from common.training.arguments import digest_of_arguments
from launch.commands.replay import output
from launch.commands.replay.history import Leg, legs_of, other_arguments
from launch.commands.replay.ranks import QUIET, Program, link
from launch.flag_words import split_flags
from launch.lookup import existing_run, require_unhidden, split_trainer, trainer_class
from launch.models import OwnTrainer, require_apart
from launch.sandbox.entering import Unprotected, continue_in_sandbox
from launch.scripts import RUNNER
from trainers import TRAINERS

# To reach the line of metrics that includes the step.
_MOST_STEPS_BEYOND = 100


def replay(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder. --data, --device and --set may follow.")],
    step: Annotated[int, Option(min=1, help="Counted from 1, as in the metrics.")],
    script: Annotated[
        str | None, Option(metavar="FILE", help="Where a script trained it. Its flags follow --.")
    ] = None,
    module: OwnTrainer = None,
    nproc: Annotated[int, Option(min=1, help="Processes on this node.")] = 1,
    out: Annotated[
        Path | None, Option(help="For the worst one's pictures. Default: replay-step-N.png.")
    ] = None,
    debug: Annotated[bool, Option("--debug", help="Then stop in the worst one, in pdb.")] = False,
    unprotected: Unprotected = False,
) -> None:
    """Compute one step again, and list its micro-batches with their samples, worst first."""
    if read_placement(os.environ).world_size > 1:
        raise Refusal("replay starts its own processes.", "Run it once, and give it --nproc.")
    if out and out.suffix.lower() != ".png":
        raise Refusal(f"--out is {out}.", "End it in .png.")
    out = out or Path(f"replay-step-{step}.png")
    if (script or module) and not unprotected:
        continue_in_sandbox(context, out)
    folder, status = existing_run(run)
    if re.search(r"\.run-\d+$", folder.path.name):
        raise Refusal(
            f"{folder.name} is a later run of its script, and replay can start only the first.",
            "Have the script make just this run, and replay a copy of it under another name.",
        )
    logged = {line["step"] for line in folder.metrics}
    _require_reached(step, folder, status, logged)
    program = _program(folder, status, script or module, context.args, step)
    checkpoint = _checkpoint_before(step, folder)
    legs = legs_of(folder, program.schema, checkpoint, QUIET)
    settings = [leg for leg in legs if leg.start < step][-1].settings
    if "skip_steps" not in clashing_names(program.schema) and is_among(
        step, settings["skip_steps"]
    ):
        raise Refusal(f"Step {step} was left out by skip_steps.", "Choose a step that trained.")
    require_apart([out], [Path(settings["data.path"])] if settings["data.path"] else [])
    _, own = split_flags(context.args)
    if other := other_arguments(folder, digest_of_arguments(own), legs[0].start, step):
        print(
            f"Warning: at step {other} the script had other arguments than now, so the result "
            "may differ. Give them after --.",
            file=sys.stderr,
        )
    origin = f"the checkpoint of step {legs[0].start}" if checkpoint else "the beginning"
    print(f"Replaying step {step} of {folder.name}, from {origin}.", file=sys.stderr, flush=True)
    until = min((n for n in logged if 0 <= n - step <= _MOST_STEPS_BEYOND), default=step)
    with tempfile.TemporaryDirectory(prefix="anyrank-replay-") as scratch:
        logged = {n for n in logged if legs[0].start <= n <= until}
        plan = ReplayPlan(scratch=Path(scratch), step=step, until=until, saves=False, logged=logged)
        if checkpoint:
            link(checkpoint, plan.scratch)
        if debug and all(leg.start != step - 1 for leg in legs):
            legs = sorted([*legs, Leg(step - 1, settings)], key=lambda leg: leg.start)
        outcome = _train(program, plan, [leg for leg in legs if leg.start < until], nproc)
        worst = _tell(plan, outcome, folder, settings["deterministic"], out)
        if debug and worst:
            stopping = plan.model_copy(update={"until": step, "debug_at": worst})
            program.going_back_to(step - 1).run(stopping, settings, 1)
    if outcome.state != "stopped":
        raise typer.Exit(max(outcome.exit_status, ExitStatus.FAILED))


def _train(program: Program, plan: ReplayPlan, legs: list[Leg], ranks: int) -> Outcome:
    for leg, following in itertools.pairwise(legs):
        part = plan.model_copy(update={"until": following.start, "saves": True})
        if (outcome := program.run(part, leg.settings, ranks)).state != "stopped":
            return outcome
    return program.run(plan, legs[-1].settings, ranks)


def _tell(
    plan: ReplayPlan, outcome: Outcome, folder: RunFolder, deterministic: bool, out: Path
) -> tuple[int, int] | None:
    """Returns the phase and the micro-batch that deserve a look."""
    findings = plan.read_findings()
    for line in output.tables(findings, plan.step):
        print(line)
    marks = plan.scratch.glob(plan.mark_of("*").name)
    if broken := sorted(int(mark.name.rpartition("-")[2]) for mark in marks):
        print(*(output.unfinished(findings.phases[-1], index) for index in broken), sep="\n")
        return len(findings.phases) - 1, broken[0]
    if (number := output.worst_phase(findings)) is None:
        if outcome.state == "stopped":
            print(f"No gradient was computed in step {plan.step}.")
        return None
    print(output.culprit(findings.phases[number]))
    if plan.pictures_of(number).exists():
        with refusing_os_errors(f"write {out}", "Choose another --out."):
            out.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(plan.pictures_of(number), out)
        print(f"Its pictures, in the order of their names, are in {out}.")
    print(output.comparison(findings, folder, plan.step, deterministic))
    return number, findings.phases[number].worst_first[0].index


def command_for(name: str, trainer: str, step: int) -> str:
    """A run never chooses which code is imported, so that of one's own has to be named."""
    own = ["--script", trainer] if trainer.endswith(".py") else ["--trainer", "MODULE"]
    return shlex.join(
        ["anyrank", "replay", name, "--step", str(step), *own * (trainer not in TRAINERS)]
    )


def _require_reached(step: int, folder: RunFolder, status: Status, logged: set[int]) -> None:
    """The step in which it failed counts. One that was killed may have got beyond its records."""
    reached = max([status.step, *logged, *folder.checkpoints.steps()])
    if step > reached + {"finished": 0, "running": _MOST_STEPS_BEYOND}.get(status.state, 1):
        raise Refusal(
            f"{folder.name} has come to step {reached}, not {step}.", "Choose one of those."
        )


def _program(
    folder: RunFolder, status: Status, named: str | None, flags: list[str], step: int
) -> Program:
    from common.training.library.settings import LibrarySettings
    from common.training.script import ScriptSettings

    ours, _ = split_flags(flags)
    given = parse_flags(ours, "anyrank replay RUN --step N", "", {})
    if given.run_dir or given.config or given.preset or given.checkpoint != "latest":
        raise Refusal("replay takes its settings from the run.", "Change one with --set.")
    if not named and status.trainer not in TRAINERS:
        raise Refusal(
            f"{folder.name} was trained by '{status.trainer}', and a run cannot choose code.",
            f"Name it: {command_for(folder.name, status.trainer, step)}",
        )
    require_unhidden("launch")
    if status.trainer.endswith(".py"):
        runner, path = split_trainer([str(named)])
        if runner != RUNNER:
            raise Refusal(f"{named} is no script that anyrank can start.", "Name that script.")
        is_adapted = names_used_by(Path(path[0])).needs_an_adapter
        return Program(path[0], LibrarySettings if is_adapted else ScriptSettings, RUNNER, flags)
    trainer = trainer_class(named or status.trainer, status.trainer)
    if trainer.name != status.trainer:
        raise Refusal(
            f"{folder.name} was trained by '{status.trainer}', but {named} holds '{trainer.name}'.",
            "Name the module that trained it.",
        )
    target = f"{trainer.__module__}:{trainer.__name__}" if named else status.trainer
    return Program(target, trainer.schema, "launch.worker", flags)


def _checkpoint_before(step: int, folder: RunFolder) -> Checkpoint | None:
    for saved in reversed([saved for saved in folder.checkpoints.steps() if saved < step]):
        with suppress(Refusal):
            return folder.checkpoints.choose(str(saved))
    if first := min((attempt["step"] for attempt in folder.attempts), default=0):
        raise Refusal(
            f"{folder.name} has no whole checkpoint before step {step}, and began at {first}.",
            "Choose a later step.",
        )
    return None
