"""Nodes that share no folder: each has a current folder and a cache of its own."""

import shutil

from common.distributed.network import free_port


class Nodes:
    def __init__(self, processes, env=None):
        self.processes = processes
        self.env = env or {}

    def disk(self, name):
        (disk := self.processes.folder / name).mkdir(exist_ok=True)
        return disk

    def start(self, layout, module, *flags):
        """`layout` gives each node's number of ranks. The first node has rank 0."""
        meeting = [
            f"--nnodes={len(layout)}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        return [
            self.processes.torchrun(
                ranks,
                module,
                *flags,
                options=[*meeting, f"--node-rank={number}"],
                env=self.env | {"ANYRANK_CACHE": str(self.disk(name) / "cache")},
                cwd=self.disk(name),
            )
            for number, (name, ranks) in enumerate(layout.items())
        ]

    def train(self, layout, module, *flags, status=0):
        return "".join(job.finish(status) for job in self.start(layout, module, *flags))

    def lose_everything(self, *names):
        # Stopped first, so that none survives another for long enough to save.
        doomed = self.processes.alive()
        for process in doomed:
            process.suspend()
        self.processes.kill_all()
        for name in names:
            shutil.rmtree(self.disk(name))
