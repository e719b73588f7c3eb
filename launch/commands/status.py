"""anyrank status"""

import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from common.errors import refusing_os_errors
from common.pacing import duration
from common.runs.folder import FailedCheck, RunFolder, Status
from common.runs.outcome import Culprit
from common.runs.remote.bucket import Bucket
from common.runs.remote.folder import remote_address
from launch.lookup import existing_run
from launch.ranking import ByOption, Ranking, rank


def status(
    runs: Annotated[
        list[Path] | None, Argument(help="Run folders, or folders of runs. Default: runs/.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a list of objects.")] = False,
    by: ByOption = None,
) -> None:
    """Show progress, speed, restarts and errors, and whether each run is really alive."""
    paths = runs_among(runs) if runs else _runs_in(Path("runs"))
    folders = [existing_run(path)[0] for path in paths]
    reports = [report_on(folder) for folder in folders]
    ranking = rank(folders, by) if len(folders) > 1 or by else Ranking([], "")
    table = []
    for place, number, (name, value, step, *_) in ranking.places:
        reports[number] |= {"rank": place, "result": {"name": name, "value": value, "step": step}}
        table.append(f"{place:4}. {value:<11.5g} at step {step:<9,} {folders[number].name}")
    if as_json:
        print(json.dumps(reports, indent=1))
    else:
        parts = [*map(_as_text, reports), "\n".join([ranking.note, *table])]
        print("\n\n".join(filter(None, parts)) or "There are no runs under runs/.")


def report_on(path: Path | RunFolder) -> dict[str, Any]:
    """The status file, corrected by the lease: a killed run cannot say that it was killed."""
    folder = existing_run(path)[0] if isinstance(path, Path) else path
    recorded = folder.read_status() or Status()
    with refusing_os_errors(f"read {folder.name}", "Try again."):
        claim = folder.claims.current()
        alive = claim is not None and claim.is_alive()
    report = {"run": folder.name, **recorded.model_dump(), "alive": alive}
    report["restarts"] = max(0, recorded.attempt - 1)
    report["saved_step"] = max(folder.checkpoints.steps(), default=None)
    report["stop_requested"] = folder.stop_file.exists()
    if recorded.state == "running" and not alive:
        report |= {"state": "dead", "reason": "killed or frozen; the same command resumes it"}
    elif recorded.state != "running" and alive and claim and not claim.leaving:
        report |= {"state": "starting", "reason": None}
    return report


def runs_among(paths: list[Path]) -> list[Path]:
    """A folder of runs stands for all of them."""
    return [run for path in paths for run in _runs_in(path) or [path]]


def _runs_in(folder: Path) -> list[Path]:
    """With those of a sweep, which lie one level deeper."""
    if address := remote_address(folder):
        with (bucket := Bucket(address)).refusing("read"):
            files = [Path(name) for name in bucket.sizes() if Path(name).name == "status.json"]
    else:
        patterns = ("status.json", "*/status.json", "*/*=*/status.json")
        files = [file.relative_to(folder) for p in patterns for file in folder.glob(p)]
    return sorted(folder / file.parent for file in files if not str(file).startswith("."))


def _as_text(report: dict[str, Any]) -> str:
    step, total = report["step"], report["total_steps"]
    progress = f"step {step:,}" + (f" of {total:,} ({step / total:.0%})" if total else "")
    saved = (
        "nothing saved yet"
        if report["saved_step"] is None
        else f"saved at {report['saved_step']:,}"
    )
    reason = f" ({report['reason']})" if report["reason"] else ""
    lines = [f"{report['run']}: {report['state']}{reason}", f"{progress}, {saved}"]
    if report["state"] == "running" and report["samples_per_second"]:
        lines.append(
            f"{report['samples_per_second']:,.1f} samples/s on {report['world_size']} rank(s)"
            + (f", {duration(report['seconds_left'])} left" if total else "")
            + (", stopping" if report["stop_requested"] else "")
        )
    if total := sum(report["step_seconds"].values()):
        parts = report["step_seconds"].items()
        shares = (
            f"{seconds / total:.0%} {part}" for part, seconds in parts if seconds >= total / 200
        )
        lines.append(f"{total:.3g} s a step: {', '.join(shares)}")
    if report["checked_step"]:
        lines.append(f"spot checks last passed at step {report['checked_step']:,}")
    age = duration(time.time() - report["updated"])
    lines.append(f"{report['restarts']} restart(s), last word {age} ago")
    if report["last_error"] and report["last_error"] != report["reason"]:
        lines.append(f"last error: {report['last_error']}")
    lines += [f"warning: {warning}" for warning in warnings_in(report)]
    return "\n  ".join(lines)


def warnings_in(report: dict[str, Any]) -> list[str]:
    doubts = (
        f"{doubt.cause} {doubt.consequence}"
        for doubt in map(FailedCheck.model_validate, report["doubts"])
    )
    faulty = (f"{Culprit(**fields)} is faulty, and kept out." for fields in report["faulty"])
    return [*doubts, *faulty, *filter(None, [report["slow_rank"]]), *report["omissions"]]
