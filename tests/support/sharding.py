"""The checks of sharding that the CPU and the GPU suites share."""

import json

from common.runs.folder import RunFolder
from launch.commands.verify.comparing import first_difference
from tests.support.processes import REPOSITORY
from tests.support.runs import saved_steps

SCRIPT = REPOSITORY / "tests" / "support" / "sharded.py"
FLOW = REPOSITORY / "examples" / "flow_matching.py"


class Launcher:
    def __init__(self, processes, *flags):
        self.processes = processes
        self.flags = ["--deterministic", *flags]

    def __call__(self, ranks, run, *flags, own=(), script=SCRIPT, status=0, restarts=0, **env):
        """On several ranks the script shards its model."""
        words = [
            script,
            f"--run-dir={run}",
            *self.flags,
            *flags,
            "--",
            *["--shard"] * (ranks > 1),
            *own,
        ]
        env = {name: json.dumps(value) for name, value in env.items()} | {"LEDGER": f"{run}.ledger"}
        options = [f"--max-restarts={restarts}"]
        job = self.processes.torchrun(
            ranks, "tests.support.watched", "anyrank.script", *words, env=env, options=options
        )
        return job.finish(status)


def assert_same(run, reference):
    """Every checkpoint that both have, with its metrics, and every preview."""
    assert saved_steps(run)[-1] == saved_steps(reference)[-1]
    assert first_difference(RunFolder(run), RunFolder(reference)) is None
    for preview in run.glob("preview-*"):
        assert preview.read_text() == (reference / preview.name).read_text(), preview.name


def flow_matching_through_it_all(launcher, folder):
    """On 2, 3 and 4 ranks and then 1, with a kill inside a save and a takeover on the way."""
    run, calm = folder / "flow", folder / "calm"
    flags = ["--batch=20", "--micro-batch=4", "--steps=14", "--save-every=2", "--set=save_share=0"]
    flags += ["--set=log_every=1", "--set=keep_checkpoints=20"]

    def launch(ranks, *more, run=run, **options):
        own = ["--width=20", "--samples=10"]
        return launcher(ranks, run, *flags, *more, own=own, script=FLOW, **options)

    output = launch(2, status=1, SAVE_FAULT=[1, [2], "dies"])
    assert "falls back on its last save" in output and saved_steps(run) == [2]
    launch(3, status=1, SAVE_FAULT=[0, [3], "dies"])
    assert saved_steps(run) == [2, 4, 6]
    output = launch(4, "--set=shard_group=2", status=1, SABOTAGE=[[[1, 0, 300]]])
    assert "and saved it." in output and 6 < saved_steps(run)[-1] < 14
    launch(1)
    launch(1, run=calm)
    assert_same(run, calm)
    for picture in run.glob("generated/*/*.png"):
        assert picture.read_bytes() == (calm / picture.relative_to(run)).read_bytes()
