"""anyrank doctor"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from common.distributed.environment import DeviceChoice, Placement, read_placement
from common.errors import ExitStatus, ExplainedError, PeerLost, Refusal
from launch.commands.doctor.findings import NETWORK_REMEDY, Finding
from launch.commands.doctor.stages import Examination
from launch.lookup import require_unhidden


def doctor(
    ranks: Annotated[
        bool,
        Option("--ranks", help="Start ranks as a job would: time them, compare bits, kill one."),
    ] = False,
    nproc: Annotated[
        int | None,
        Option(min=1, help="With --ranks: on each node. Default: one per GPU; without any, two."),
    ] = None,
    run_dir: Annotated[Path, Option(help="Where runs will be written.")] = Path("runs"),
    device: DeviceChoice = "auto",
    timeout: Annotated[
        float, Option(min=1, help="Seconds to wait for other ranks, and for each stage.")
    ] = 60,
) -> None:
    """Check this machine; or with --ranks every card of it, or of a Slurm allocation."""
    placement = read_placement(os.environ)
    if ranks and placement.world_size > 1:
        raise Refusal("--ranks starts the ranks itself.", "Type it once, without srun or torchrun.")
    if nproc and not ranks:
        raise Refusal("--nproc is for the ranks that the doctor starts.", "Add --ranks.")
    findings: Iterable[Finding]
    if ranks:
        require_unhidden("common", "launch")
        findings = Examination(run_dir, device, timeout, nproc).findings()
    else:
        findings = _in_this_process(placement, run_dir, device, timeout)
    problems = 0
    for finding in findings:
        print(finding, flush=True)
        problems += finding.remedy is not None
    print(f"{problems} problem(s)." if problems else "No problems.")
    raise typer.Exit(ExitStatus.FAILED if problems else ExitStatus.FINISHED)


def _in_this_process(
    placement: Placement, run_dir: Path, device: DeviceChoice, timeout: float
) -> list[Finding]:
    from common.distributed.bootstrap import bootstrap
    from launch.commands.doctor import checks

    try:
        with bootstrap(
            device, rendezvous_timeout=timeout, collective_timeout=timeout + 60
        ) as world:
            findings = [*checks.of_all_ranks(world, run_dir, timeout), *checks.of_the_sum(world)]
    except ExplainedError as error:
        if error.known_to_all and placement.rank:
            raise typer.Exit(ExitStatus.FINISHED) from None
        return [*checks.of_this_node(), Finding("launch", error.cause, error.remedy)]
    except PeerLost as error:
        return [Finding("all-reduce", f"rank {placement.rank}: {error}", NETWORK_REMEDY)]
    # Only rank 0 reports, so that the launcher does not kill it for another rank's status.
    if placement.rank:
        raise typer.Exit(ExitStatus.FINISHED)
    return findings
