"""A cluster's profile, and the sbatch script that it makes of a command."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, StrictBool

from common.errors import Refusal
from common.settings import layers
from common.settings.documents import read_document
from common.settings.schema import Section
from launch.slurm.rank_command import (
    PREFIX_VARIABLE,
    RANK_PYTHON_VARIABLE,
    SRUN_OPTIONS_VARIABLE,
    words_of,
)


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


# sbatch's own parser would end a line, or a quoted value, at any of these.
Word = Annotated[str, _matching(r'[^\x00-\x1f\x7f"\\]+', "one line without quotes or backslashes")]
Time = Annotated[
    str, _matching(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED", "a time such as 12:00:00 or 2-00:00:00")
]
Nodes = Annotated[str, _matching(r"[1-9]\d*(-[1-9]\d*)?", "a number, or a range such as 1-4")]
Name = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of a variable")]
OptionName = Annotated[str, _matching(r"(--)?[a-z][a-z_-]+", "the long name of an sbatch option")]


class Profile(Section):
    """Up to `array`, each is the sbatch option of that name."""

    job_name: Word = "anyrank"
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    time: Time | None = None
    nodes: Nodes | None = None
    ntasks_per_node: PositiveInt | None = None
    gpus_per_node: Word | None = None
    gres: Word | None = None
    cpus_per_task: PositiveInt | None = None
    cpus_per_gpu: PositiveInt | None = None
    mem: Word | None = None
    mem_per_gpu: Word | None = None
    output: Word | None = None
    array: Word | None = None
    warning_seconds: PositiveInt = 60
    max_requeues: NonNegativeInt | None = None
    python: str | None = None
    srun: list[str] | str = Field(default_factory=list)
    prefix: list[str] | str = Field(default_factory=list)
    rank_python: str | None = None
    sbatch: dict[OptionName, StrictBool | Word] = Field(default_factory=dict)
    env: dict[Name, str] = Field(default_factory=dict)
    setup: list[str] | str = Field(default_factory=list)


_OF_THE_RANKS = {
    "srun": SRUN_OPTIONS_VARIABLE,
    "prefix": PREFIX_VARIABLE,
    "rank_python": RANK_PYTHON_VARIABLE,
}
_NOT_OPTIONS = {"warning_seconds", "max_requeues", "python", "sbatch", "env", "setup"}
_NOT_OPTIONS |= {*_OF_THE_RANKS}
# Slurm's own default is one CPU a task. Each with the options that take its place.
_FOR_EACH_GPU = {
    "cpus-per-gpu": (4, {"cpus-per-task", "exclusive"}),
    "mem-per-gpu": ("32G", {"mem", "mem-per-cpu", "exclusive"}),
}
_EXCLUDE_EACH_OTHER = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"cpus-per-task", "cpus-per-gpu"})
_HINT = "docs/slurm.md lists a profile's keys; other sbatch options go under `sbatch:`."


def load_profile(name: str | None, overrides: dict[str, Any]) -> Profile:
    """`name` is a file, or stands for ~/.config/anyrank/profiles/NAME.yaml."""
    try:
        values = {}
        if name:
            named = Path.home() / ".config" / "anyrank" / "profiles" / f"{name}.yaml"
            path = named if named.is_file() and not Path(name).is_file() else Path(name)
            values = layers.flatten(Profile, read_document(path), str(path))
        values = {key: value for key, value in values.items() if value is not None}
        given = {key: value for key, value in overrides.items() if value is not None}
        profile = layers.validate(Profile, values)
        return layers.validate(Profile, _without_rivals(profile, given) | given)
    except Refusal as refusal:
        remedy = refusal.remedy.replace(layers.LISTING_HINT, _HINT)
        raise Refusal(refusal.cause, remedy) from None


def _without_rivals(profile: Profile, flags: Iterable[str]) -> dict[str, Any]:
    """Less what the flags replace, under whichever key the profile has it."""
    names = set(map(_option_name, flags))
    names = names.union(*(rivals for rivals in _EXCLUDE_EACH_OTHER if rivals & names))

    def others(options: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in options.items() if _option_name(key) not in names}

    values = others(profile.model_dump(exclude_unset=True))
    return values | {"sbatch": others(profile.sbatch)}


def with_array_of(count: int, profile: Profile) -> Profile:
    """Of a given array, only a limit such as %4 can stay."""
    given = {_option_name(key): value for key, value in profile.sbatch.items()}.get("array")
    limit = str(given or profile.array or "")
    if limit and not limit.startswith("%"):
        raise Refusal("A sweep is an array already.", "Leave out --array, or give only %N.")
    values = _without_rivals(profile, ["array"]) | {"array": f"0-{count - 1}{limit}"}
    return layers.validate(Profile, values)


def _option_name(key: str) -> str:
    return key.removeprefix("--").replace("_", "-")


def render(profile: Profile, python: str, command: Sequence[str]) -> str:
    """Everything is quoted but the profile's `setup`, which is shell code by definition."""
    options = {
        **profile.model_dump(exclude=_NOT_OPTIONS, exclude_none=True),
        "signal": f"TERM@{profile.warning_seconds}",
        "requeue": True,
        "no_kill": True,
        "open_mode": "append",
    }
    options = {_option_name(key): value for key, value in (options | profile.sbatch).items()}
    options |= _defaults_for_gpus(options)
    if profile.python and _is_command(profile.python):
        # The job's own script needs srun and scontrol, which a container lacks.
        profile = profile.model_copy(update={"rank_python": profile.python, "python": None})
    elif profile.rank_python and not _is_command(profile.rank_python):
        profile = profile.model_copy(update={"rank_python": shlex.quote(profile.rank_python)})
    variables = dict(profile.env)
    for key, name in _OF_THE_RANKS.items():
        if given := getattr(profile, key):
            variables[name] = shlex.join(words_of(given, key) if isinstance(given, str) else given)
    if profile.max_requeues is not None:
        variables["ANYRANK_MAX_REQUEUES"] = str(profile.max_requeues)
    lines = [
        "#!/usr/bin/env bash",
        *(_directive(name, value) for name, value in options.items() if value is not False),
        "set -e",
        *([profile.setup.rstrip()] if isinstance(profile.setup, str) else profile.setup),
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        shlex.join(["exec", profile.python or python, "-m", "launch.job", *command]),
    ]
    return "\n".join(lines) + "\n"


def _defaults_for_gpus(options: dict[str, Any]) -> dict[str, object]:
    asked = {name for name, value in options.items() if value is not False}
    gpus = [value for name, value in options.items() if name in asked and name.startswith("gpus")]
    gpus += [request for request in str(options.get("gres")).split(",") if "gpu" in request]
    if all(str(request).rpartition(":")[2] == "0" for request in gpus):
        return {}
    return {
        name: value
        for name, (value, rivals) in _FOR_EACH_GPU.items()
        if name not in options and not rivals & asked
    }


def _is_command(python: str) -> bool:
    """Rather than a path with a space in it."""
    is_path = re.fullmatch(r"[\w~.-]*/\S*( [^\s/.-]\S*)* [^\s/.-]\S*/[^\s/]+", python.strip())
    first, *rest = python.split() or [""]
    return bool(rest) and not Path(python).is_file() and (not is_path or Path(first).is_file())


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    return f"#SBATCH --{name}=" + (text if shlex.quote(text) == text else f'"{text}"')
