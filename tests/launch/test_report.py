import html
import json
import os
import re
import shutil
import subprocess
import tracemalloc

import pytest

from launch.template import MyTrainer
from tests.support.commands import anyrank

HOSTILE = """<img src=x onerror="document.title='run'">&amp;<script>'ü"""

# Runs in a page of its own, which holds the report in a frame.
INSPECTOR = """<iframe src="report.html" width=1200 height=900></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const inside = (line) => {
    const box = line.getBBox(), view = line.ownerSVGElement.viewBox.baseVal;
    return box.width > 100 && box.x >= 0 && box.y >= 0 && box.y + box.height <= view.height;
  };
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    names: all("table")[0].innerText,
    charts: all(".charts figcaption b").map((b) => b.textContent),
    lines: all("polyline").map(inside),
    pictures: all("img").map((img) => img.naturalWidth),
    bars: all("rect").length,
    differences: all("#differences td:first-child").map((td) => td.textContent),
    scripts: page.scripts.length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture
def two_runs(train, tmp_path):
    runs = tmp_path / "runs" / HOSTILE, tmp_path / "runs" / "plain"
    flags = ["--set", "log_every=1", "--set", "preview_every=2"]
    for run, steps, lr in ((runs[0], 3, 0.01), (runs[0], 6, 0.02), (runs[1], 6, 0.03)):
        train(*flags, "--steps", steps, "--set", f"lr={lr}", trainer=MyTrainer, run_dir=run)
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": step, HOSTILE: step}) + "\n" for step in (0, 6))
    return runs


def seen_in_chromium(folder):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (browser or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
    (folder / "inspector.html").write_text(INSPECTOR)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (folder / "inspector.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))


@pytest.mark.slow
def test_a_browser_shows_everything_and_names_stay_text(two_runs, tmp_path):
    anyrank("report", tmp_path / "runs", "--out", tmp_path / "report.html")
    seen = seen_in_chromium(tmp_path)
    assert (seen["title"], seen["scripts"], seen["fetched"]) == ("2 runs - anyrank", 0, 0)
    assert HOSTILE in seen["names"]
    assert seen["charts"] == ["denoise/grad_norm", "denoise/loss", HOSTILE, "samples per second"]
    assert seen["lines"] == [True] * 7
    assert len(seen["pictures"]) == 11 and all(seen["pictures"])
    assert (seen["bars"], seen["differences"], seen["overflows"]) == (3, ["lr"], False)


def test_scores_and_their_best_are_shown(train, run_dir, tmp_path):
    train("--steps", 4, "--set", "scores.every=1", "--set", "errors=3,1,2,4")
    anyrank("report", run_dir, "--out", tmp_path / "a.html")
    assert "error 1 at step 2" in (tmp_path / "a.html").read_text()
    assert (tmp_path / "a.html").read_text().count("<b>error</b>") == 1
    train("--steps", 5, "--set", "lr=0.5", "--set", "errors=3,1,2,4,5")
    anyrank("report", run_dir, "--out", tmp_path / "a.html")
    assert "do not all compare: they differ in lr" in (tmp_path / "a.html").read_text()


def test_a_long_torn_run_makes_a_small_whole_page(train, run_dir, tmp_path):
    train()
    with (run_dir / "metrics.jsonl").open("a") as file:
        for step in range(9, 50_000):
            file.write(json.dumps({"step": step, "a": 1 / step, "b": float("nan"), "c": 0}) + "\n")
        file.write('{"step": "x"}\n{"step": 50000, "a')
    (run_dir / "samples" / "step-00000001.png").write_text("<script>")
    anyrank("report", run_dir, "--out", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert len(page) < 60_000
    assert "<b>a (log scale)</b>" in page
    assert not re.search(r"\bnan\b|<script|<img", page)


def test_a_long_run_is_read_line_by_line(train, run_dir, tmp_path):
    train()
    anyrank("report", run_dir, "--out", tmp_path / "a.html")
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.writelines(f'{{"step": {step}, "loss": 1.5}}\n' for step in range(9, 30_000))
    tracemalloc.start()
    anyrank("report", run_dir, "--by=loss", "--out", tmp_path / "a.html")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6


def test_failures_spikes_and_deviations_are_told(train, run_dir, tmp_path):
    fault = ["--set=fault_rank=0", "--set=fault_steps=7"]
    train("--save-every=4", "--set=fault=nan", *fault)
    status = json.loads((run_dir / "status.json").read_text())
    (run_dir / "status.json").write_text(json.dumps(status | {"state": "running"}))
    shutil.rmtree(run_dir / "checkpoints" / "step-00000008")
    train("--steps=9", "--set=fault_steps=9", "--set=fault=raises", status=1)
    train("--steps=10", "--set=fault=nan", "--set=fault_steps=10")
    with (run_dir / "scores.jsonl").open("a") as file:
        for step in (4, 8):
            file.write(
                json.dumps({"step": step, "scores": {"kid": 1 / step, "kid_std": 0.1}}) + "\n"
            )
    anyrank("report", run_dir, "--out", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert re.search(r"<td>1</td><td>8</td><td>Killed[^<]*</td><td>4</td>", page)
    assert re.search(r"<td>2</td><td>8</td><td>[^<]*the toy broke</td><td>0</td>", page)
    assert re.search(r"spent \d+% of that training", page)
    assert f"anyrank replay {run_dir} --step 10 --trainer MODULE" in page
    assert (page.count("<polygon"), page.count("<b>kid"), page.count("unbiased")) == (1, 1, 1)


def test_nothing_but_a_report_is_overwritten(train, run_dir, tmp_path):
    assert "not a run" in anyrank("report", run_dir, status=2).output
    train()
    (tmp_path / "mine.html").write_text("mine")
    for out in ("mine.html", "report.pdf"):
        anyrank("report", run_dir, "--out", tmp_path / out, status=2)
    assert (tmp_path / "mine.html").read_text() == "mine"
