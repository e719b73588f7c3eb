"""The flags of `anyrank sample` that trainers declare for themselves."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from common.errors import Refusal
from common.settings.schema import Section
from common.training.requests import OutputFile, flag_of, meaningless, parse_declared
from launch.lookup import trainer_classes
from launch.refusing import require_local_paths
from trainers.audio2motion.flags import MotionFlags
from trainers.stylenerf.flags import ViewFlags

# These need no --trainer, and are known without importing torch.
_BUNDLED: tuple[type[Section], ...] = (MotionFlags, ViewFlags)


def call_with_declared(command: Callable[..., None], words: Sequence[str]) -> None:
    """Parse `words` for the command's own options, and pass declared flags as further keywords."""
    *general, _ = inspect.signature(command).parameters.values()
    taken = {parameter.name for parameter in general} | {"class", "set", "trainer", "help"}
    modules = [
        b for a, b in pairwise(w for word in words for w in word.split("=", 1)) if a == "--trainer"
    ]
    sections = [*_BUNDLED, *(t.sample_flags for module in modules for t in trainer_classes(module))]
    declared = {name: info for section in sections for name, info in section.model_fields.items()}
    if clashing := sorted(taken & declared.keys()):
        raise Refusal(
            f"The trainer declares {flag_of(clashing[0])}, which `anyrank sample` has already.",
            "Rename it in sample_flags; the request holds the general flags.",
        )

    def call(**values: Any) -> None:
        require_local_paths(values)
        command(**{k: v for k, v in values.items() if k not in declared or v is not None})

    parameters = list(general)
    for name, info in declared.items():
        is_switch, flag = info.annotation is bool, flag_of(name)
        spelling = f"{flag}/--no-{flag[2:]}" if is_switch and info.default else flag
        option = typer.Option(spelling, help=info.description, show_default=False)
        kind = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        )
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command(help=command.__doc__)(call)
    app(list(words), prog_name="anyrank sample")


def require_declared(own: type[Section], given: Mapping[str, Any]) -> None:
    if unknown := given.keys() - own.model_fields.keys():
        raise meaningless(min(unknown))


def output_files(
    own: type[Section], given: Mapping[str, Any]
) -> Iterator[tuple[str, Path | None, Sequence[str]]]:
    """Each one's flag and path, and the endings that it may have."""
    parsed = parse_declared(own, given)
    require_local_paths(dict(parsed))
    for name, info in own.model_fields.items():
        marks = (mark for mark in info.metadata if isinstance(mark, OutputFile))
        yield from ((flag_of(name), getattr(parsed, name), mark.endings) for mark in marks)
