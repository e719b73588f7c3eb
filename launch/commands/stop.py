"""anyrank stop"""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.errors import Failure, Refusal, refusing_os_errors
from common.runs.folder import RunFolder
from common.runs.remote.folder import open_run
from launch.commands.status import runs_among
from launch.lookup import existing_run


def stop(
    run: Annotated[Path, Argument(help="The run folder.")],
    wait: Annotated[float, Option(min=0, help="Seconds to wait for the save; 0 only asks.")] = 600,
) -> None:
    """Have a run finish its step, save and leave, from any node. Its job will not restart it."""
    folder = open_run(run)
    was_alive = _is_alive(folder)
    if not (was_alive or folder.read_status()) and (inner := runs_among([run])) != [run]:
        raise Refusal(
            f"{folder.name} is not one run, but holds {len(inner)}.",
            "Name the one that is running, which also ends `anyrank run --sweep`; or use scancel.",
        )
    if not was_alive and existing_run(run)[1].state == "finished":
        print(f"{folder.name} has already finished.")
        return
    with refusing_os_errors(f"write to {folder.name}", "Send the job SIGTERM."):
        folder.request_stop()
    if not was_alive:
        print(
            f"{folder.name} is not running. If its job restarts or is requeued, it will not train."
        )
        return
    print("Asked the run to save and stop.", flush=True)
    if wait == 0:
        return
    deadline = time.monotonic() + wait
    while _is_alive(folder):
        if time.monotonic() > deadline:
            raise Failure(
                f"{folder.name} is still running after {wait:g} s.",
                "The request stands; see `anyrank status`.",
            )
        time.sleep(0.2)
    saved = open_run(run).checkpoints.steps()
    print(
        f"Stopped at step {saved[-1]}. Its command continues it."
        if saved
        else "Stopped before any save."
    )


def _is_alive(folder: RunFolder) -> bool:
    with refusing_os_errors(f"read {folder.name}", "Try again."):
        claim = folder.claims.current()
    return claim is not None and claim.is_alive()
