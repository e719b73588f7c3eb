"""All that varies between attempts, as the loop is given it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from common.engine.hooks import Hook
from common.engine.strategy import Strategy
from common.runs.scores import Evaluation
from common.step.runner import Runner
from common.step.step import ComputeWhole


@dataclass(frozen=True)
class Features:
    strategy: Strategy = field(default_factory=Strategy)
    runner: Runner = field(default_factory=Runner)
    hooks: Sequence[Hook] = ()
    compute_whole: ComputeWhole | None = None
    score: Callable[[], Evaluation] | None = None
    # A rehearsal reports nothing, and saves only where a hook asks for that.
    is_rehearsal: bool = False
