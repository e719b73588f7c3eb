"""The srun command that starts a job's ranks, perhaps in containers."""

import shlex
import sys
from collections.abc import Mapping, Sequence

from common.errors import Refusal
from common.identity import RELAUNCH_VARIABLE
from launch.slurm.containers import with_lasting_folders

SRUN_OPTIONS_VARIABLE = "ANYRANK_SRUN_OPTIONS"
PREFIX_VARIABLE = "ANYRANK_PREFIX"
RANK_PYTHON_VARIABLE = "ANYRANK_RANK_PYTHON"


def srun_command(
    module: str, flags: list[str], env: Mapping[str, str], layout: Sequence[str] = ()
) -> list[str]:
    """Each task is a rank. `layout` has the options that say how many there are, and where."""
    # The survivors of a rank or a node must be left to finish the step.
    srun = ["srun", "--kill-on-bad-exit=0", "--no-kill", "--wait=0"]
    if RELAUNCH_VARIABLE in env:
        # What is left of the last step may still count as using these nodes.
        srun += ["--overlap", f"--nodelist={env['SLURM_JOB_NODELIST']}"]
    options, prefix, python = (
        words_of(env.get(name, ""), name)
        for name in (SRUN_OPTIONS_VARIABLE, PREFIX_VARIABLE, RANK_PYTHON_VARIABLE)
    )
    options, variable = with_lasting_folders(options, flags, env)
    srun.append(",".join(filter(None, ["--export=ALL", variable])))
    interpreter = python or [sys.executable]
    return [*srun, *layout, *options, *prefix, *interpreter, "-u", "-m", module, *flags]


def words_of(text: str, origin: str) -> list[str]:
    """Split as a shell would, but with nothing expanded or run."""
    try:
        # A command that is copied from a web page may have no-break spaces.
        return shlex.split(text.replace("\\\n", "").replace("\xa0", " "))
    except ValueError as error:
        raise Refusal(
            f"{origin} cannot be split into words: {error}.", "Check its quotes."
        ) from None
