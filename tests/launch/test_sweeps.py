import json
import shlex

import pytest

from launch.flag_words import values_of
from launch.sweep import Sweep
from launch.template import MyTrainer
from tests.support.commands import anyrank
from trainers.biggan.trainer import BigGAN


def folders_of(*options, flags=()):
    runs = Sweep.of("trainers.biggan", list(flags), options).runs()
    return [values_of(run, "--run-dir")[0] for run in runs]


def test_each_combination_gets_its_flags_and_a_folder():
    sweep = Sweep.of("m", ["--run-dir=s3://b/x/"], ["lr=1e-4, 2e-4", "betas=[0,0.9],[0.5,0.9]"])
    assert len(sweep.runs()) == 4
    assert sweep.runs()[1][2:] == ["--set=lr=1e-4", "--set=betas=[0.5,0.9]"]
    assert sweep.runs()[1][1].startswith("s3://b/x/lr=1e-4,betas=_0.5,0.9_-")


def test_awkward_values_stay_apart_and_inside_the_folder():
    folders = folders_of("data.path=../a/b,../a b,%a,größe,grüße," + "x" * 300)
    assert len(set(folders)) == 6
    assert all(folder.count("/") == 2 and len(folder) < 255 for folder in folders)


def test_more_values_or_steps_go_on_with_the_sweep_but_other_flags_do_not():
    (first,) = folders_of("seed=1")
    assert first in folders_of("seed=0,1", flags=["--steps", "5"])
    assert first not in folders_of("seed=1", flags=["--set", "g_optimizer.lr=1"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep=seed"], "KEY=A,B,C"),
        (["--sweep=seed=1,,2"], "no empty value"),
        (["--sweep=seed=1,1"], "twice"),
        (["--sweep=seed=1", "--sweep=seed=2"], "twice"),
        (["--sweep=seed=1,2", "--seed=3"], "--seed would override"),
        (["--sweep=seed=1,2", "--array=0-1"], "an array already"),
        ([f"--sweep={key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghij"], "Keep it to 1,000"),
    ],
)
def test_bad_sweeps_are_refused(words, message):
    assert message in anyrank("submit", "--dry-run", *words, status=2).output


def test_submit_makes_an_array():
    words = ["--sweep=seed=1,2", "--sweep=x=$a,b c", "--array=%2"]
    script = anyrank("submit", "--dry-run", *words).output
    assert "#SBATCH --array=0-3%2\n" in script
    assert shlex.split(script.splitlines()[-1])[-2:] == words[:2]


def test_runs_are_ranked_by_their_best_score_if_those_compare(train, tmp_path):
    runs = tmp_path / "runs"
    for name, errors in {"a": "[3,2]", "b": "[1,9]", "c": "[4,4]"}.items():
        train("--steps=2", "--set=scores.every=1", f"--set=errors={errors}", run_dir=runs / name)

    def ranks(*words):
        reports = json.loads(anyrank("status", runs, "--json", *words).output)
        return [report.get("rank") for report in reports]

    assert (ranks(), ranks("--by=max:error")) == ([2, 1, 3], [3, 1, 2])
    anyrank("report", runs, "--out", tmp_path / "r.html")
    table = (tmp_path / "r.html").read_text().partition("Ranked by error")[2]
    assert table.index(">b<") < table.index(">a<") < table.index(">c<")
    assert "Choose from" in anyrank("status", runs, "--by=eror", status=2).output
    # The toy names its rate as the method of its score.
    train("--steps=1", "--set=scores.every=1", "--set=errors=[0]", "--set=lr=1", run_dir=runs / "d")
    assert ranks() == [None] * 4
    assert "scored in different ways" in anyrank("status", runs).output


def test_a_gans_losses_rank_nothing(train, tmp_path):
    for seed in "12":
        train(
            "--preset=smoke", "--steps=1", "--seed", seed, trainer=BigGAN, run_dir=tmp_path / seed
        )
    assert "Not ranked: they have no score" in anyrank("status", tmp_path).output


def test_a_run_that_has_diverged_does_not_win_by_its_last_finite_loss(train, tmp_path):
    for rate in ("0.01", "1e30"):
        flags = ["--steps=6", "--set=log_every=6", f"--set=lr={rate}"]
        train(*flags, trainer=MyTrainer, run_dir=tmp_path / rate)
    reports = json.loads(anyrank("status", tmp_path, "--json").output)
    assert [report.get("rank") for report in reports] == [1, None]
    assert "holds 2" in anyrank("stop", tmp_path, status=2).output


def test_a_run_is_not_hidden_by_those_inside_it(train, run_dir):
    for folder in (run_dir, run_dir / "seed=1"):
        train("--steps=1", run_dir=folder)
    assert len(json.loads(anyrank("status", run_dir, "--json").output)) == 2
