"""anyrank doctor"""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from common.distributed.environment import DeviceChoice, read_placement
from common.errors import ExitStatus, ExplainedError


def doctor(
    run_dir: Annotated[Path, Option(help="Where runs will be written.")] = Path("runs"),
    device: DeviceChoice = "auto",
    timeout: Annotated[float, Option(min=1, help="Seconds to wait for other ranks.")] = 60,
) -> None:
    """Check this machine, or all ranks with `torchrun -m launch doctor`, `srun anyrank doctor`."""
    from common.distributed.bootstrap import bootstrap
    from common.errors import PeerLost
    from launch.commands import checks

    placement = read_placement(os.environ)
    try:
        with bootstrap(
            device, rendezvous_timeout=timeout, collective_timeout=timeout + 60
        ) as world:
            findings = checks.of_all_ranks(world, run_dir, timeout)
    except ExplainedError as error:
        if error.known_to_all and placement.rank:
            raise typer.Exit(ExitStatus.FINISHED) from None
        findings = [*checks.of_this_node(), checks.Finding("launch", error.cause, error.remedy)]
    except PeerLost as error:
        findings = [
            checks.Finding("all-reduce", f"rank {placement.rank}: {error}", checks.NETWORK_REMEDY)
        ]
    else:
        # Only rank 0 reports, so that the launcher does not kill it for another rank's status.
        if placement.rank:
            return
    for finding in findings:
        print(f"{'PROBLEM' if finding.remedy else 'ok':8}{finding.topic:12}{finding.text}")
        if finding.remedy:
            print(f"{'':20}{finding.remedy}")
    problems = sum(finding.remedy is not None for finding in findings)
    print(f"{problems} problem(s)." if problems else "No problems.")
    raise typer.Exit(ExitStatus.FAILED if problems else ExitStatus.FINISHED)
