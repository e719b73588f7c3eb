"""A script for each library, unchanged, on any number of processes and through any ending."""

import pytest

from tests.adapters.checks import LIBRARIES, TWO, assert_close, assert_same_runs, warnings_in
from tests.support.processes import ANYRANK, TORCHRUN
from tests.support.runs import status_of

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("script", LIBRARIES)
def test_it_follows_the_stock_library_also_through_a_stop(script, scripts):
    own = ["--plain", "--accumulate=4"]
    scripts.stock(script, *own, cwd="stock")
    first = scripts.run(script, *own, FAULT="stop:4", status=75)
    assert "Adapted" in first and "a global batch of 8" in first
    # Scripts for clusters pass their own option for that at every start.
    second = scripts.run(script, *own, "--resume=out/anything")
    assert "The resume is checked" in second and not warnings_in(first + second)
    assert scripts.result()["steps"] == 9
    assert_close(scripts.result(), scripts.result("stock"))


@pytest.mark.long
@pytest.mark.parametrize("script", LIBRARIES)
def test_ranks_stops_and_kills_change_no_bit_and_no_number(script, scripts):
    scripts.run(script, flags=TWO, cwd="one")
    # Five ranks for four micro-batches, until an epoch's end.
    many = [*TWO, "--set=spot_check_every=2"]
    assert "IDLE" in scripts.run(script, flags=many, ranks=5, FAULT="stop:3", status=75, cwd="many")
    output = scripts.run(script, ranks=3, FAULT="kill:5,stop:7", status=75, cwd="many")
    assert "The other ranks finished step 5" in output
    # Rank 0 dies before it has written the result.
    output = scripts.run(script, ranks=2, FAULT="kill:9", cwd="many")
    assert "The other ranks finished step 9" in output
    assert_same_runs(scripts, "one", "many")


@pytest.mark.long
@pytest.mark.parametrize("script", LIBRARIES)
def test_nominal_processes_are_as_many_real_ones(script, scripts):
    own = ["--plain", "--samples=24"]
    scripts.stock(script, *own, "--accumulate=4", cwd="stock")
    scripts.run(script, *own, flags=TWO)
    ours, theirs = scripts.result(), scripts.result("stock")
    if "sums" in ours:  # A process of two has half as many batches.
        ours["sums"] = [2 * total for total in ours["sums"]]
    assert_close(ours, theirs)


@pytest.mark.long
@pytest.mark.parametrize("script", LIBRARIES)
def test_a_finished_run_stays_so_until_the_script_makes_it_longer(script, scripts):
    scripts.run(script, "--steps=6", flags=TWO, cwd="longer")
    first = scripts.result("longer")
    (scripts.folder / "longer/out/result.json").unlink()
    assert "Already finished at step 6" in scripts.run(script, "--steps=6", cwd="longer")
    assert scripts.result("longer") == first
    status = 1 if script == "with_accelerate" else 2
    other = scripts.run(script, "--steps=6", "--epochs=4", status=status, cwd="longer")
    assert "the script's arguments" in other
    scripts.run(script, "--steps=8", cwd="longer")
    scripts.run(script, "--steps=8", flags=TWO, cwd="straight")
    assert_same_runs(scripts, "straight", "longer")


@pytest.mark.long
@pytest.mark.parametrize("script", LIBRARIES)
def test_a_stream_without_a_length(script, scripts):
    own = ["--stream", "--samples=24", "--steps=8"]
    scripts.run(script, *own, flags=TWO, cwd="one")
    scripts.run(script, *own, flags=TWO, FAULT="stop:4", status=75, cwd="two")
    scripts.run(script, *own, ranks=2, cwd="two")
    assert_same_runs(scripts, "one", "two")
    # A pass over it is an epoch. The Trainer has none.
    epochs = scripts.result("one").get("scores") or scripts.result("one").get("val")
    assert len(epochs or "...") == 3


@pytest.mark.long
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_trl_counts_the_tokens_of_all_ranks(method, scripts):
    own, env = ["--plain", "--accumulate=4", "--epochs=2"], {"METHOD": method}
    scripts.stock("with_trl", *own, cwd="stock", **env)
    scripts.run("with_trl", *own, cwd="one", **env)
    assert_close(scripts.result("one"), scripts.result("stock"))
    flags = ["--set=nominal_processes=1"]
    scripts.run("with_trl", *own, flags=flags, ranks=3, FAULT="kill:2", cwd="three", **env)
    assert_same_runs(scripts, "one", "three")


@pytest.mark.long
@pytest.mark.parametrize("script", LIBRARIES)
def test_verify_replay_status_and_report(script, scripts):
    path = scripts.path_of(script)
    said = scripts.call(*ANYRANK, "verify", path, "--steps=3", "--unprotected", cwd="verified")
    assert "Verified" in said
    scripts.run(script, flags=[*TWO, "--set=log_every=1"])
    said = scripts.call(*ANYRANK, "replay", "run", "--step=5", "--script", path, "--unprotected")
    assert "item " in said and "equals what the run logged" in said
    assert "finished" in (said := scripts.call(*ANYRANK, "status", "run")) and "step 9" in said
    scripts.call(*ANYRANK, "report", "run", "--out=report.html")
    assert "loss" in (scripts.folder / "report.html").read_text()


@pytest.mark.long
def test_one_import_is_enough_under_torchrun(scripts):
    script = scripts.edited("with_accelerate", "import copy", "import copy, anyrank.adapt")
    flags = "--run-dir=run --deterministic"
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    scripts.call(*launcher, script, cwd="two", ANYRANK_FLAGS=flags)
    assert status_of(scripts.folder / "two/run")["world_size"] == 2
    scripts.run("with_accelerate", flags=TWO, cwd="one")
    assert_same_runs(scripts, "one", "two")
