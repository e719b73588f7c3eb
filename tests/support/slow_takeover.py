"""The toy, whose survivors take `fault_seconds` over the dead rank's last micro-batch."""

import os
import time

from common.distributed.environment import read_placement
from common.training.command import main
from tests.support.toy import Toy


class SlowTakeover(Toy):
    def loss(self, micro):
        settings = self.settings
        is_last = micro.index == settings.micro_batches - 1
        is_survivor = read_placement(os.environ).rank != settings.fault_rank
        if is_last and is_survivor and self.index + 1 in settings.fault_steps:
            print("Taking over, slowly.", flush=True)
            time.sleep(settings.fault_seconds)
        return super().loss(micro)


def flags_for(ranks, seconds):
    """The last rank dies in step 3."""
    settings = {"fault": "dies", "fault_rank": ranks - 1, "fault_seconds": seconds}
    return [__name__, "--deterministic", *(f"--set={k}={v}" for k, v in settings.items())]


if __name__ == "__main__":
    main(SlowTakeover)
