"""anyrank report"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.errors import Refusal, refusing_os_errors
from common.files import write_atomically
from launch.commands.status import runs_among
from launch.lookup import existing_run
from launch.ranking import ByOption, rank


def report(
    runs: Annotated[
        list[Path], Argument(help="Run folders, or folders of runs. They may be live.")
    ],
    out: Annotated[Path, Option(help="The file to write.")] = Path("report.html"),
    by: ByOption = None,
) -> None:
    """Write curves, samples, restarts and differing settings as one HTML file."""
    from launch.commands.report.page import page
    from launch.commands.report.record import read_record

    if out.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--out is {out}.", "End it in .html.")
    paths = {path.resolve(): path for path in runs_among(runs)}
    names_differ = len({path.name for path in paths}) == len(paths)
    folders = [existing_run(path, with_samples=True)[0] for path in paths.values()]
    records = [
        read_record(folder, whole.name if names_differ else folder.name, number)
        for number, (whole, folder) in enumerate(zip(paths, folders, strict=True))
    ]
    ranking = rank(folders, by) if len(folders) > 1 or by else None
    contents = page(records, ranking).encode(errors="backslashreplace")
    with refusing_os_errors(f"write {out}", "Choose another --out."):
        if out.exists() and b" - anyrank</title>" not in out.read_bytes():
            raise Refusal(f"{out} exists, and is not an earlier report.", "Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, contents)
    print(f"Wrote {out} ({len(contents) / 1e6:.1f} MB). It opens in any browser, offline too.")
