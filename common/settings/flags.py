"""The flags that every trainer takes. torchrun mistakes none of them for its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

# How the flags reach a script, whose command line is its own.
FLAGS_VARIABLE = "ANYRANK_FLAGS"


@dataclass(frozen=True)
class Request:
    preset: str | None = None
    config: Path | None = None
    assignments: Sequence[str] = ()
    flags: dict[str, Any] = field(default_factory=dict)
    run_dir: Path | None = None
    checkpoint: str = "latest"
    dry_run: bool = False
    list_settings: bool = False


def _option(name: str, metavar: str, meaning: str) -> Any:
    return Option(name, metavar=metavar, help=meaning, show_default=False)


def parse_flags(
    arguments: Sequence[str], program: str, about: str, presets: Mapping[str, str]
) -> Request:
    """Raises SystemExit after --help or a usage error, both of which typer has shown."""
    requests: list[Request] = []
    width = max(map(len, presets), default=0)
    listing = "\n".join(f"{name:{width}}  {meaning}" for name, meaning in presets.items())
    app = typer.Typer(add_completion=False, rich_markup_mode=None)

    @app.command(help=about, epilog=f"\b\nPresets:\n{listing}" if presets else None)
    def train(
        preset: Annotated[
            str | None, _option("--preset", "NAME", "Settings to start from; see below.")
        ] = None,
        config: Annotated[
            Path | None, _option("--config", "FILE", "YAML settings, applied over the preset.")
        ] = None,
        assignments: Annotated[
            list[str] | None, _option("--set", "KEY=VALUE", "One setting, over both. Repeatable.")
        ] = None,
        data: Annotated[
            str | None, _option("--data", "PATH", "Training data; without it, the bundled set.")
        ] = None,
        run_dir: Annotated[
            Path | None,
            _option("--run-dir", "DIR", "Default: under runs/, the same for the same command."),
        ] = None,
        steps: Annotated[
            str | None, _option("--steps", "N", "Total steps of the run, 'N epochs' or 'N kimg'.")
        ] = None,
        checkpoint: Annotated[
            str, _option("--checkpoint", "latest|best|STEP", "Which checkpoint to resume.")
        ] = "latest",
        seed: Annotated[int | None, _option("--seed", "N", "Decides every random draw.")] = None,
        batch: Annotated[
            int | None, _option("--batch", "N", "Samples per update, over all processes.")
        ] = None,
        micro_batch: Annotated[
            int | None, _option("--micro-batch", "N", "Samples per forward pass.")
        ] = None,
        save_every: Annotated[
            str | None, _option("--save-every", "N", "Steps between checkpoints.")
        ] = None,
        deterministic: Annotated[
            bool | None,
            Option(help="Bit-identical on any number of processes.", show_default=False),
        ] = None,
        device: Annotated[
            str | None, _option("--device", "auto|cpu|cuda", "Default: a GPU if there is one.")
        ] = None,
        init_from: Annotated[
            str | None, _option("--init-from", "PATH", "Fine-tune from a run or checkpoint.")
        ] = None,
        dry_run: Annotated[
            bool, Option("--dry-run", help="Validate, and print this process's plan as JSON.")
        ] = False,
        list_settings: Annotated[
            bool, Option("--list-settings", help="Print every setting with its meaning.")
        ] = False,
        # torch.distributed.launch and DeepSpeed pass it, and also set LOCAL_RANK.
        _local_rank: Annotated[int, Option("--local-rank", "--local_rank", hidden=True)] = 0,
    ) -> None:
        given = {
            "data.path": data,
            "steps": steps,
            "seed": seed,
            "batch": batch,
            "micro_batch": micro_batch,
            "save_every": save_every,
            "deterministic": deterministic,
            "device": device,
            "init_from": init_from,
        }
        flags = {key: value for key, value in given.items() if value is not None}
        folder = run_dir and run_dir.expanduser()
        requests.append(
            Request(
                preset, config, assignments or (), flags, folder, checkpoint, dry_run, list_settings
            )
        )

    try:
        app(list(arguments), prog_name=program)
    except SystemExit:
        if not requests:
            raise
    return requests[0]
