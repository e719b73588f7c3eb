"""What a replay has found, in words."""

import math
from collections.abc import Iterator

from common.runs.folder import RunFolder
from common.runs.replay import Findings, PhaseResult
from common.text import printable, some_of

_ROUNDING = 1e-3
_NAMES_IN_A_ROW = 8


def worst_phase(findings: Findings) -> int | None:
    judged = [n for n, phase in enumerate(findings.phases) if phase.worst_first]
    return max(judged, key=lambda n: findings.phases[n].worst_first[0].excess, default=None)


def tables(findings: Findings, step: int) -> Iterator[str]:
    """The phase with the worst micro-batch comes first."""
    judged = [phase for phase in findings.phases if phase.worst_first]
    for phase in sorted(judged, key=lambda phase: -phase.worst_first[0].excess):
        yield f"Step {step}{_of(phase, ', ')}, worst first:"
        yield f"  {'micro-batch':>11} {'loss':>11} {'grad norm':>11}  samples"
        for place, result in enumerate(phase.worst_first):
            names, loss = phase.samples[result.index], result.loss
            shown = some_of(names, _NAMES_IN_A_ROW if place else len(names))
            number = "-" if loss is None else f"{loss:.5g}"
            yield f"  {result.index:11} {number:>11} {result.norm:11.5g}  {shown}"
        yield ""


def culprit(phase: PhaseResult) -> str:
    worst = phase.worst_first[0]
    how = f"{worst.excess:.3g} times the median" if math.isfinite(worst.excess) else "not finite"
    return f"The worst is micro-batch {worst.index}{_of(phase, ' of ')}: its loss or norm is {how}."


def unfinished(phase: PhaseResult, index: int) -> str:
    names = ", ".join(map(printable, phase.samples[index]))
    return f"Micro-batch {index}{_of(phase, ' of ')} did not finish. Its samples: {names}"


def comparison(findings: Findings, folder: RunFolder, step: int, deterministic: bool) -> str:
    pairs: list[tuple[int, str, float | None, float | None]] = [
        (line["step"], name, value, line[name])
        for line in folder.metrics
        for name, value in findings.lines.get(line["step"], {}).items()
        if name in line
    ]
    pairs += [
        (spike["step"], spike["name"], found[spike["name"]], spike.get("value"))
        for spike in folder.spikes
        if spike.get("name") in (found := findings.spikes.get(spike["step"], {}))
    ]
    if not pairs:
        return "The run logged nothing of these steps to compare with."
    gaps = [(at, _gap(now, then), name, now, then) for at, name, now, then in pairs]
    last, largest = max(at for at, *_ in gaps), max(gap for _, gap, *_ in gaps)
    logged = f"what the run logged, up to step {last}"
    logged += f"; it logged nothing of step {step}" * (last < step)
    if not largest:
        return f"The result equals {logged}."
    if largest <= _ROUNDING and not deterministic:
        return f"The result equals {logged}, but for rounding (by {largest:.1g} at most)."
    at, _, name, now, then = min(g for g in gaps if g[1] > _ROUNDING * (not deterministic))
    causes = "the code, the data or the kind of hardware has changed, or a card was faulty"
    causes = (
        causes if deterministic else f"rounding has grown, without --deterministic; or {causes}"
    )
    return (
        f"The result DIFFERS from what the run logged: at step {at}, {printable(name)} is {now}, "
        f"but was {then}. Either {causes}."
    )


def _gap(now: float | None, then: float | None) -> float:
    """The run's files have null for what is not finite."""
    if now is None or not math.isfinite(now) or then is None:
        return 0 if then is None and (now is None or not math.isfinite(now)) else math.inf
    return 0 if now == then else abs(now - then) / max(abs(now), abs(then), _ROUNDING)


def _of(phase: PhaseResult, joint: str) -> str:
    return f"{joint}phase {printable(phase.name)}" if phase.name else ""
