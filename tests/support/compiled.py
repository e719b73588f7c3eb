"""A script whose model is compiled, with all that could make a process's past matter.

Its batches have three lengths, it draws noise, and it has fewer micro-batches than three ranks.
"""

import sys

import torch
from torch import nn
from torch._dynamo.utils import counters

from common.compile import modules
from tests.support.scripts import start

LENGTHS = [5, 9, 9, 20, 20, 5, 9, 5]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + nn.functional.dropout(self.linear(x).tanh(), 0.2, self.training)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


def marking(graph, inputs):
    """A backend that shows in the bits: what each graph gives depends on how it was made."""
    examples = [n.meta.get("example_value") for n in graph.graph.find_nodes(op="placeholder")]
    is_general = any(isinstance(example, torch.SymInt | torch.SymFloat) for example in examples)
    factor = 1 + 1e-4 * len(graph.graph.nodes) + 1e-2 * is_general
    compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return lambda *given: [factor * x if x.requires_grad else x for x in compiled(*given)]


def train(folder, how, backend=marking, steps=4, shards=False, **settings):
    settings = {"batch": 4, "deterministic": True, "save_every": 1} | settings
    with start(folder, steps, compile=how == "setting", **settings) as run:
        modules.BACKEND, model = backend, Net().to(run.device)
        if how == "wrapped first":
            model = torch.compile(model, backend=backend)
        if shards:
            model = run.shard(model, blocks=[Block])
        if how in ("wrapped", "dynamic"):
            model = torch.compile(model, backend=backend, dynamic=how == "dynamic" or None)
        for module in {"in place": [model], "blocks": model.blocks, "marked": [model]}.get(how, ()):
            module.compile(backend=backend)
        run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters(), 0.01)))
        data = torch.randn(16, 20, 8, generator=torch.Generator().manual_seed(0))
        for step in run.steps(data):
            for x in step.micro_batches():
                x = x[:, : LENGTHS[(2 * step.index + step.micro.index) % 8]].clone()
                if how == "marked":
                    torch._dynamo.mark_dynamic(x, 1)
                step.backward(model(x))
            optimizer.step()


if __name__ == "__main__":
    train(*sys.argv[1:3], **eval(sys.argv[3]))
    print("Inductor:", dict(counters["inductor"]))
