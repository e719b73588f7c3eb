"""How a command that runs a user's code moves into the sandbox."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from common.data.cache.cache import cache_root
from launch.lookup import require_unhidden

RESET_VARIABLE = "ANYRANK_SANDBOX"
Unprotected = Annotated[
    bool, Option("--unprotected", help="Let your own code really write and delete files.")
]


def continue_in_sandbox(context: typer.Context, *outputs: Path) -> None:
    """Returns only inside it. Elsewhere, it runs the whole command again there, and exits."""
    if RESET_VARIABLE in os.environ:
        return
    require_unhidden("launch", "common")
    paths = [Path(os.path.abspath(path)) for path in outputs]
    paths += [parent for path in paths for parent in path.parents if not parent.exists()]
    free = json.dumps(list(map(str, [*paths, *_caches()])))
    words = ["launch.sandbox", free, "launch", str(context.info_name), *context.meta["words"]]
    sys.stdout.flush()
    # A caller in Python may have redirected the output.
    relay = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
    command, errors = [sys.executable, "-m", *words], relay and subprocess.STDOUT
    with subprocess.Popen(command, stdout=relay, stderr=errors, text=True) as sandbox:
        sys.stdout.writelines(sandbox.stdout or ())
        raise typer.Exit(sandbox.wait())


def forget_changes() -> None:
    """The next program finds the user's files as they really are."""
    os.path.exists(os.environ.get(RESET_VARIABLE, ""))


def _caches() -> list[Path]:
    """What is downloaded or compiled should last, unless the user works in such a folder."""
    usual = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    hugging_face = Path(os.environ.get("HF_HOME") or Path(usual, "huggingface"))
    caches = [
        Path(os.environ.get("HF_HUB_CACHE") or hugging_face / "hub"),
        *(hugging_face / name for name in ("datasets", "xet")),
        Path(os.environ.get("TORCH_HOME") or Path(usual, "torch"), "hub"),
    ]
    usable = map(Path.resolve, [cache_root(), *(c for c in caches if c.parent.exists())])
    return [cache for cache in usable if not Path.cwd().is_relative_to(cache)]
