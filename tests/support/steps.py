"""Single steps in this process, without a run around them."""

import torch

from common.distributed.world import World
from common.state.names import StateNames
from common.state.progress import Progress
from common.step.context import StepContext
from common.step.step import Step


class Stepper:
    def __init__(self, settings, parts, world=None):
        self.progress = Progress()
        self.world = world or World()
        self.context = StepContext(self.world, settings, StateNames(self, parts), self.progress)

    def step(self, batches=None):
        share = self.world.share(self.context.settings.micro_batches)
        return Step(self.context, batches or [dict.fromkeys(share)])

    def gradients(self, loss, network, **options):
        found = {}

        def capture():
            found.update({name: p.grad for name, p in network.named_parameters()})

        frozen = torch.optim.SGD(network.parameters(), lr=0)
        assert self.step().optimize("test", loss, frozen, before_update=capture, **options)
        return found
