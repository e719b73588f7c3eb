"""The promise, checked under real torchrun for any trainer."""

import torch

from tests.support.processes import PYTHON, TORCHRUN
from tests.support.runs import assert_identical, losses_of, status_of, tensors_of

STEPS = 8


class Conformance:
    """Stops fall on odd steps, inside the intervals of lazy phases and controllers."""

    def __init__(self, processes, module, *flags):
        self.processes = processes
        self.module = module
        self.flags = flags
        self.done = set()

    def train(self, name, legs, *flags, afresh=False):
        """`legs` lists (processes, step to stop at). A run that exists already is reused."""
        run = self.processes.folder / name
        for ranks, step in () if name in self.done else legs:
            arguments = [*self.flags, *flags, "--device", "cpu", "--run-dir", run, "--steps", step]
            # Every attempt starts from an empty cache.
            cache = {"ANYRANK_CACHE": str(self.processes.folder / f"cache-{name}-{step}")}
            launcher = [
                *TORCHRUN,
                "--standalone",
                "--local-addr=127.0.0.1",
                f"--nproc-per-node={ranks}",
            ]
            command = [*(launcher if ranks > 1 else [PYTHON]), "-m", self.module, *arguments]
            self.processes.start(*command, env=cache, afresh=afresh).finish(0)
        self.done.add(name)
        return run

    def same_on(self, ranks):
        self._same_as_on_one(self.train(f"on-{ranks}", [(ranks, STEPS)], "--deterministic"))

    def same_across_resizing(self, afresh=True):
        """Its ranks, or else the reference's, are new interpreters with their own hash seeds."""
        self.train("on-1", [(1, STEPS)], "--deterministic", afresh=not afresh)
        legs = [(2, 3), (3, 5), (1, STEPS)]
        flags = ["--deterministic", "--set=spot_check_every=1"]
        self._same_as_on_one(run := self.train("resized", legs, *flags, afresh=afresh))
        assert (status_of(run)["checked_step"], status_of(run)["doubts"]) == (5, [])

    def plain_gradients_agree(self):
        """After one step, Adam's first moments are a fixed multiple of the gradients."""
        one, three = (tensors_of(self.train(f"first-{n}", [(n, 1)])) for n in (1, 3))
        assert one.keys() == three.keys()
        optimizers = {key.partition(".")[0] for key in one if key.endswith("/exp_avg")}
        assert optimizers
        for name in optimizers:
            keys = [key for key in one if key.startswith(f"{name}.") and key.endswith("/exp_avg")]
            a, b = (torch.cat([run[key].flatten() for key in keys]) for run in (one, three))
            assert (a - b).abs().max() <= 1e-5 * a.abs().max(), name

    def plain_resume_is_exact(self):
        straight = self.train("straight", [(2, STEPS)])
        resumed = self.train("resumed", [(2, 3), (2, STEPS)])
        assert_identical(resumed, straight)
        assert losses_of(resumed) == losses_of(straight)

    def _same_as_on_one(self, run):
        reference = self.train("on-1", [(1, STEPS)], "--deterministic")
        assert_identical(run, reference)
        assert losses_of(run) == losses_of(reference)
