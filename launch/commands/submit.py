"""anyrank submit"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from common.credentials import without_credentials
from common.errors import ExitStatus, Failure, Refusal, refusing_os_errors
from launch.flag_words import values_of, with_flags
from launch.lookup import DEFAULT_TRAINER, require_unhidden, split_trainer
from launch.slurm.batch_script import load_profile, render, with_array_of
from launch.sweep import Sweep, SweepOption, refusal_of

Text = str | None
_SBATCH_SECONDS = 120


def submit(
    context: typer.Context,
    trainer: Annotated[
        str, Argument(help="biggan, or your module or script. Flags follow.")
    ] = DEFAULT_TRAINER,
    profile: Annotated[Text, Option(metavar="FILE|NAME", help="A cluster's settings.")] = None,
    job_name: Text = None,
    partition: Text = None,
    account: Text = None,
    qos: Text = None,
    constraint: Text = None,
    time: Annotated[Text, Option(help="Of each attempt, such as 12:00:00.")] = None,
    nodes: Annotated[Text, Option(metavar="N|MIN-MAX")] = None,
    ntasks_per_node: int | None = None,
    gpus_per_node: Text = None,
    gres: Text = None,
    cpus_per_task: int | None = None,
    cpus_per_gpu: Annotated[int | None, Option(help="Default with GPUs: 4.")] = None,
    mem: Text = None,
    mem_per_gpu: Annotated[Text, Option(help="Default with GPUs: 32G.")] = None,
    output: Annotated[Text, Option(help="The log file; its folder is created.")] = None,
    array: Annotated[Text, Option(help="%a in the trainer's flags is the index.")] = None,
    sweep: SweepOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the script.")] = False,
) -> None:
    """Submit a Slurm job that saves and requeues itself. Flags override the profile."""
    resources = {
        key: value
        for key, value in context.params.items()
        if key not in ("trainer", "profile", "sweep", "dry_run")
    }
    cluster = load_profile(profile, resources)
    module, flags = split_trainer([trainer, *context.args])
    require_unhidden("launch", "trainers")
    runs = Sweep.of(module, flags, sweep) if sweep else None
    if runs:
        cluster = with_array_of(len(runs.runs()), cluster)
        flags = with_flags(
            runs.flags, f"--run-dir={runs.folder}", *(f"--sweep={s}" for s in sweep or ())
        )
    script = render(cluster, sys.executable, [module, *flags])
    if dry_run:
        typer.echo(script.encode(errors="surrogateescape"), nl=False)
        return
    if not shutil.which("sbatch"):
        raise Refusal("sbatch is not on PATH.", "Run this on a login node, or add --dry-run.")
    # A typing mistake should cost seconds here, not hours in the queue.
    if runs:
        runs.check()
    elif not cluster.array and (refusal := refusal_of(module, flags)):
        print(refusal, file=sys.stderr)
        raise typer.Exit(ExitStatus.REFUSED)
    if cluster.output:
        _make_log_folder(Path(cluster.output).parent)
    submitted = _sbatch(script)
    if submitted.returncode:
        raise Refusal(
            submitted.stderr.strip(), "Correct the resources; --dry-run shows the script."
        )
    print(submitted.stderr, end="", file=sys.stderr)
    *_, folder = ["", *values_of(flags, "--run-dir")]
    command = shlex.join(["anyrank", "status", *[folder] * bool(folder and "%a" not in folder)])
    print(f"{submitted.stdout.strip()}. Follow it with `{without_credentials(command)}`.")


def _sbatch(script: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["sbatch"],
            input=script,
            encoding="utf-8",
            errors="surrogateescape",
            capture_output=True,
            timeout=_SBATCH_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Failure(
            f"sbatch did not answer within {_SBATCH_SECONDS} s.",
            "The job may be queued all the same: look with `squeue --me` before you submit again.",
        ) from None


def _make_log_folder(folder: Path) -> None:
    """Without it sbatch succeeds, and the job then fails without a log."""
    with refusing_os_errors(f"create the log folder {folder}", "Change --output."):
        if "%" in str(folder):
            raise OSError("its name is only known once the job runs")
        folder.mkdir(parents=True, exist_ok=True)
