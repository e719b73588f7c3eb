"""The settings that every trainer has."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from common.distributed.environment import DeviceChoice
from common.settings.schema import FIXED, PATH, Section, Span, parse_span

# Settings that say how long, how often and where. Changing one goes on with the same run.
OF_THE_SAME_RUN = (
    *("steps", "device", "cuda.", "profile.", "data.workers", "data.stage_to", "scores."),
    *("save_", "keep_checkpoints", "disk_patience", "log_every", "preview_every", "tensorboard"),
    *("trackers", "max_skips", "takeover", "hang_timeout", "rendezvous_timeout"),
    *("unused_parameters", "spot_check_every", "skip_steps", "shard_group", "repaired"),
    "accept_difference",
)
# The `steps` of a run that only its program can end. Its status has a total of 0.
OPEN_LENGTH = 10**12
_MOST_MICRO_BATCHES = 1_000_000


def _without_last_slash(path: str | None) -> str | None:
    """A shell adds it when it completes a folder's name."""
    return path and (path.rstrip("/") or path)


def steps_in(text: str) -> range:
    """Of "120" or "300-310"."""
    found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError("give steps from 1 on, or ranges of them, such as 120,300-310")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def is_among(step: int, texts: Iterable[str]) -> bool:
    return any(step in steps_in(text) for text in texts)


def _naming_steps(text: str) -> str:
    steps_in(text)
    return text


def largest_divisor(number: int, at_most: int) -> int | None:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return max((n for s in small for n in (s, number // s) if n <= at_most), default=None)


class DataSettings(Section):
    path: Annotated[str | None, PATH] = None
    """Training data; without it, the bundled set. It may move, but not change."""
    workers: NonNegativeInt = 1
    """Threads per rank that read ahead; processes, for a torch Dataset. 0 reads in the step."""
    stage_to: str | None = None
    """A node-local folder to copy the decoded data to, once per node. $VARIABLES expand there."""


class ScoreSettings(Section):
    every: Span = 0
    """Interval between evaluations, each of which follows a save; 0 for none."""
    patience: NonNegativeInt = 0
    """Finish after this many evaluations in a row without a new best score; 0 never does."""
    stop_on_divergence: bool = False
    """Finish when the Inception Score, or without one the distance, is twice as bad as its best."""

    @model_validator(mode="after")
    def _check_scores(self) -> Self:
        if (self.patience or self.stop_on_divergence) and not self.every:
            raise ValueError("patience and stop_on_divergence need scores.every")
        return self


class CudaSettings(Section):
    tf32: Literal["none", "convolutions", "all"] = "convolutions"
    """Which fp32 operations may round their inputs to TF32; all includes matrix products."""
    autotune: bool = True
    """Have cuDNN time its algorithms for each new shape. Always off with deterministic."""
    share: bool = False
    """Let ranks share a card, and sum over gloo. For tests; a resume does not inherit this."""


class ProfileSettings(Section):
    steps: tuple[PositiveInt, ...] = ()
    """Steps of which to write a trace into profiles/. The first of an attempt includes warm-up."""
    ranks: tuple[NonNegativeInt, ...] = (0,)
    """The ranks that record them."""


class RunSettings(Section):
    steps: Span = 1000
    """Total length of the run: steps, 'N epochs' or 'N kimg'. It can be raised later."""
    seed: Annotated[int, Field(ge=0), FIXED] = 0
    """Decides the initial weights, the sample order and all noise."""
    batch: Annotated[int, Field(gt=0, le=10**9)] = 64
    """Samples per update, over all processes together."""
    micro_batch: PositiveInt = 16
    """Samples per forward pass, and so what batch norm sees. It must divide the batch."""
    deterministic: bool = False
    """Bit-identical results on any number of processes, at some cost in speed."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Arithmetic of forward passes. Weights and gradient sums stay in fp32."""
    sync_batch_norm: bool = False
    """Batch norm spans one micro-batch of each rank. Results then depend on the rank count."""
    device: DeviceChoice = "auto"
    """auto takes a GPU per rank where there is one. A resume does not inherit this."""
    cuda: CudaSettings = CudaSettings()
    compile: bool = False
    """Compile a traceable trainer's phases whole, and otherwise the networks."""
    shard_group: NonNegativeInt = 0
    """For a model given to shard(): the ranks that hold one copy between them; 0 is all."""
    overlap: bool = True
    """Sum gradients while the last backward pass is still running. It changes no result."""
    profile: ProfileSettings = ProfileSettings()
    init_from: Annotated[str | None, FIXED, AfterValidator(_without_last_slash)] = None
    """A run, checkpoint or snapshot to take the weights that fit from. Counters start afresh."""
    data: DataSettings = DataSettings()
    save_every: Span = 5000
    """Interval between checkpoints; 0 leaves saving to the clock."""
    save_minutes: PositiveFloat = 10
    """Longest time between checkpoints."""
    save_share: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Share of the time to spend on interim checkpoints, of which only the newest is kept."""
    keep_checkpoints: PositiveInt = 5
    """Newest checkpoints to keep, besides the best. With 1, damage may leave no fallback."""
    save_frozen: bool = True
    """Store weights that never change, once a run. Without it, the program must load them."""
    disk_patience: Annotated[float, Field(ge=0)] = 60
    """Seconds for which the last save is tried again, if the disk is full or a bucket is away."""
    log_every: Span = 50
    """Interval between lines of metrics.jsonl; 0 writes only the last."""
    preview_every: Span = 1000
    """Interval between previews in samples/; 0 writes only the last."""
    scores: ScoreSettings = ScoreSettings()
    tensorboard: bool = False
    """Also write metrics and previews for TensorBoard (needs the tensorboard extra)."""
    trackers: tuple[str, ...] = ()
    """Experiment trackers, as module:Class. A checkpoint names no code, so give them each time."""
    unused_parameters: tuple[str, ...] = ()
    """Optimised parameters that may never get a gradient, as patterns such as model.pooler.*"""
    max_skips: PositiveInt = 10
    """The run fails once a phase has not been finite this many times in a row."""
    skip_steps: tuple[Annotated[str, AfterValidator(_naming_steps)], ...] = ()
    """Steps whose data is left out, such as 120,300-310. They count, but learn nothing."""
    spot_check_every: NonNegativeInt = 199
    """Steps between closer checks, in which deterministic ranks also check each other; 0: none."""
    repaired: tuple[str, ...] = ()
    """Hosts or cards that a spot check found faulty, and that may be used again. Give it once."""
    accept_difference: NonNegativeInt = 0
    """A step from which to resume although data, noise or model are not as they were there."""
    takeover: bool = True
    """When ranks are lost, the others finish the step and save it."""
    hang_timeout: Annotated[float, Field(ge=1)] = 300
    """Seconds without progress on any rank after which the attempt is reported and ended."""
    rendezvous_timeout: Annotated[float, Field(ge=1)] = 300
    """Seconds to wait for all ranks to arrive."""

    @property
    def micro_batches(self) -> int:
        return self.batch // self.micro_batch

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.batch % self.micro_batch:
            raise ValueError(
                f"micro_batch {self.micro_batch} does not divide batch {self.batch}; "
                f"--micro-batch {largest_divisor(self.batch, self.micro_batch)} would"
            )
        if self.micro_batches > _MOST_MICRO_BATCHES:
            raise ValueError(
                f"batch {self.batch} is over {_MOST_MICRO_BATCHES:,} micro-batches of "
                f"{self.micro_batch}; lower --batch or raise --micro-batch"
            )
        if parse_span(self.steps)[0] == 0:
            raise ValueError("steps must be more than 0")
        if self.deterministic and self.sync_batch_norm:
            raise ValueError(
                "sync_batch_norm makes results depend on the number of processes, "
                "so it cannot be combined with deterministic"
            )
        return self


# Only these can clash: trainers were free to use the names before RunSettings did.
_ONCE_FREE = (
    *("cuda", "compile", "overlap", "profile", "trackers", "save_frozen", "unused_parameters"),
    *("skip_steps", "spot_check_every", "shard_group", "repaired"),
)


def clashing_names(schema: type[RunSettings]) -> list[str]:
    """A trainer's own settings that have the name of one of ours, and another type."""
    found = []
    for name in _ONCE_FREE:
        ours, theirs = (kind.model_fields[name].annotation for kind in (RunSettings, schema))
        if ours != theirs and ours not in getattr(theirs, "__mro__", ()):
            found.append(name)
    return found


def without_clashing_names(settings: RunSettings) -> RunSettings:
    """The settings as anyrank acts on them: its defaults replace a trainer's clashing ones."""
    defaults = {
        name: RunSettings.model_fields[name].default for name in clashing_names(type(settings))
    }
    return settings.model_copy(update=defaults) if defaults else settings
