"""`python -m anyrank.script SCRIPT [FLAGS] [-- ITS OWN]`, which is how launchers start a script."""

import os
import runpy
import shlex
import sys
from pathlib import Path

from anyrank.adapters.installing import install
from anyrank.adapters.sources import names_used_by
from common.distributed.signals import stop_request
from common.runs.outcome import final_outcome_of_this_launch
from common.settings.flags import FLAGS_VARIABLE


def main(path: str, *words: str) -> None:
    # Importing torch takes seconds, in which a time warning would otherwise kill the process.
    stop_request.listen()
    # torchrun starts a stopped script again, which would first import all its libraries.
    if earlier := final_outcome_of_this_launch():
        sys.exit(earlier.exit_status)
    end = words.index("--") if "--" in words else len(words)
    os.environ[FLAGS_VARIABLE] = f"{os.environ.get(FLAGS_VARIABLE, '')} {shlex.join(words[:end])}"
    sys.argv = [path, *words[end + 1 :]]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    if names_used_by(Path(path)).needs_an_adapter:
        install()
    runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
