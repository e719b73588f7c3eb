"""anyrank report"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.errors import Refusal, refusing_os_errors
from common.files import write_atomically
from launch.status import runs_among


def report(
    runs: Annotated[
        list[Path], Argument(help="Run folders, or folders of runs. They may be live.")
    ],
    out: Annotated[Path, Option(help="The file to write.")] = Path("report.html"),
) -> None:
    """Write curves, samples, restarts and differing settings as one HTML file."""
    from launch.report.page import page
    from launch.report.record import read_record

    if out.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--out is {out}.", "End it in .html.")
    paths = {path.resolve(): path for path in runs_among(runs)}
    names_differ = len({path.name for path in paths}) == len(paths)
    records = [
        read_record(path, whole.name if names_differ else str(path), number)
        for number, (whole, path) in enumerate(paths.items())
    ]
    contents = page(records).encode(errors="backslashreplace")
    with refusing_os_errors(f"write {out}", "Choose another --out."):
        if out.exists() and b" - anyrank</title>" not in out.read_bytes():
            raise Refusal(f"{out} exists, and is not an earlier report.", "Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, contents)
    print(f"Wrote {out} ({len(contents) / 1e6:.1f} MB). It opens in any browser, offline too.")
