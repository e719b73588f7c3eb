"""Habits of ordinary training code, each as the lines that it adds to a sound script."""

import textwrap
from dataclasses import dataclass

STEPS = 6
SCRIPT = """
import collections, copy, itertools, math, os, random, time
import numpy as np, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedules
import anyrank

STOP = int(os.environ.get("STOP", 0))
run = anyrank.Run(
    run_dir=os.environ["FOLDER"], batch=12, micro_batch=2, steps={steps}, deterministic=True,
    save_every=1, keep_checkpoints=99, data={{"workers": 0}},
)
data = torch.randn(48, 4)
model = nn.ModuleDict({{"net": nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 4))}})
net = model["net"]

def layer(name, forward, **members):
    held = type(name.title(), (nn.Module,), {{"forward": forward}})()
    for key, value in members.items():
        if key.startswith("buffer_") or key.startswith("transient_"):
            held.register_buffer(key.partition("_")[2], value, persistent=key[0] == "b")
        else:
            setattr(held, key, value)
    model[name] = held
    return held

{build}
optimizer = torch.optim.Adam(model.parameters(), 0.01)
run.track(model=model, optimizer=optimizer)
{track}
for step in run.steps(data):
{top}
    for x in step.micro_batches():
{inner}
        step.backward((net(x) - x.flip(1)).square().mean())
    optimizer.step()
{after}
    if step.index + 1 == STOP and run.is_main:
        (run.folder / "stop-requested").touch()
run.close()
"""
_INDENTS = {"build": 0, "track": 0, "top": 4, "inner": 8, "after": 4}


@dataclass(frozen=True)
class Habit:
    """`named` is what a message must say if it stops the script. Without that, none may."""

    named: str | None = None
    build: str = ""
    track: str = ""
    top: str = ""
    inner: str = ""
    after: str = ""


def script_with(*habits):
    def lines(place, indent):
        text = "\n".join(textwrap.dedent(getattr(habit, place)) for habit in habits)
        return textwrap.indent(text, " " * indent)

    return SCRIPT.format(steps=STEPS, **{place: lines(place, n) for place, n in _INDENTS.items()})


def _layer(name, body, members, named=None, build="", **more):
    """A module of that name, through which the data goes."""
    forward = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    made = (
        f"def forward(self, x):\n{forward}\n{name} = layer({name!r}, forward, {members})\n{build}"
    )
    return Habit(named, made, inner=f"x = {name}(x)", **more)


_CENTRE = "y = x - self.c\nself.c = 0.9 * self.c + 0.1 * x.detach().mean(0)\nreturn y"
_CODEBOOK = "y = x + self.c\nself.c.data.lerp_(x.detach().mean(0), 0.1)\nreturn y"
_ZEROS = "torch.zeros(4)"
_QUEUE = "y = x + self.q.mean(0)\nself.q = torch.cat([self.q, x.detach()])[-8:]\nreturn y"
_ROTARY = """
    size = 4 + int(x.detach().abs().max() * 3)
    if size > self.size:
        self.size = size
        self.register_buffer("waves", torch.arange(size).cos(), persistent=False)
    return x * self.waves[:4]
"""
_REDUCED = """
    y, mean = x - self.c, x.detach().mean(0)
    dist.all_reduce(mean)
    self.c.lerp_(mean / dist.get_world_size(), 0.1)
    return y
"""

HABITS = {
    # State that a forward pass changes.
    "a moving centre": _layer("centre", _CENTRE, f"buffer_c={_ZEROS}", "centre.c"),
    "a centre with a mean": _layer(
        "mean", _CENTRE, f"buffer_c={_ZEROS}", build="anyrank.merge_buffers(mean, 'mean')"
    ),
    "a centre in a plain attribute": _layer("plain", _CENTRE, f"c={_ZEROS}", "plain.c"),
    "a plain centre with a mean": _layer(
        "plainer", _CENTRE, f"c={_ZEROS}", build="anyrank.merge_buffers(plainer, 'mean')"
    ),
    "a centre that is not persistent": _layer("fleet", _CENTRE, f"transient_c={_ZEROS}", "fleet.c"),
    "a centre with its own all-reduce": _layer(
        "reduced", _REDUCED, f"buffer_c={_ZEROS}", build="anyrank.merge_buffers(reduced, 'mean')"
    ),
    "a codebook written through .data": _layer("codes", _CODEBOOK, f"buffer_c={_ZEROS}", "codes.c"),
    "such a codebook with a mean": _layer(
        "merged", _CODEBOOK, f"buffer_c={_ZEROS}", build="anyrank.merge_buffers(merged, 'mean')"
    ),
    "a write through .data that begins late": _layer(
        "late",
        "if step.index > 3: self.c.data.add_(x.detach().mean(0))\nreturn x + self.c.clone()",
        f"buffer_c={_ZEROS}",
        "late.c",
    ),
    "a count that begins late": _layer(
        "tardy",
        "if step.index > 3: self.n += 1\nreturn x * self.n.item()",
        "buffer_n=torch.tensor(1)",
    ),
    "a queue": _layer("queue", _QUEUE, "buffer_q=torch.zeros(8, 4)", "queue.q"),
    "a queue of the first micro-batch": _layer(
        "first", _QUEUE, "buffer_q=torch.zeros(8, 4)", build="anyrank.merge_buffers(first, 'first')"
    ),
    "a count of updates in a buffer": _layer(
        "updates", "self.n += 1\nreturn x / self.n.item()", "buffer_n=torch.tensor(0)"
    ),
    "a count of calls in a number": _layer("calls", "self.n += 1\nreturn x / self.n", "n=0"),
    "a number that cools in forward": _layer(
        "cooling", "self._t *= 0.9\nreturn x * self._t", "_t=1.0"
    ),
    "a sum of the data in a number": _layer(
        "summing", "self.s += float(x.detach().sum())\nreturn x", "s=0.0", "summing.s"
    ),
    "the last batch kept for the next": _layer(
        "previous", "y, self.p = x + self.p, x.detach()\nreturn y", "p=0.0", "previous.p"
    ),
    "an initialisation from the first batch": _layer(
        "actnorm",
        "if not self.ready:\n    self.m.copy_(x.detach().mean(0))\n    self.ready = True\n"
        "return x - self.m.clone()",
        f"buffer_m={_ZEROS}, ready=False",
        "actnorm.m",
    ),
    "a list in a module": _layer(
        "listing", "self.all.append(x.detach())\nreturn x + self.all[0]", "all=[]", "listing.all"
    ),
    "an array in a module": _layer(
        "array",
        "self.a += x.detach().numpy().mean(0)\nreturn x + torch.tensor(self.a).float()",
        "a=np.zeros(4)",
        "array.a",
    ),
    "a quantisation observer": Habit(
        "observer.m",
        build="model['observer'] = torch.ao.quantization.MovingAverageMinMaxObserver()",
        inner="model['observer'](x)",
    ),
    "a cache that grows": _layer("rotary", _ROTARY, "size=0"),
    "a cache in a dictionary": _layer(
        "memo", "return x * self.m.setdefault(len(x), torch.arange(4.0).cos())", "m={}"
    ),
    "an activation kept for a look": _layer("peek", "self.last = x.detach()\nreturn x", ""),
    "an auxiliary loss in an attribute": _layer(
        "auxiliary",
        "self.loss = (x * self.w).square().mean()\nreturn x + self.loss",
        "w=nn.Parameter(torch.ones(4))",
    ),
    "a hook added at the first call": _layer(
        "hooking",
        "if not self._done:\n    self._done = True\n"
        "    self.inner.register_forward_hook(lambda m, i, y: 2 * y)\nreturn self.inner(x)",
        "inner=nn.Identity(), _done=False",
    ),
    "torch's stateful layers": Habit(
        build="""
            model["stock"] = nn.Sequential(
                nn.utils.spectral_norm(nn.Linear(4, 4)),
                nn.InstanceNorm1d(1, track_running_stats=True)
            )""",
        inner="x = model['stock'](x[:, None])[:, 0]",
    ),
    # Parameters and counters.
    "weights normalised in forward": _layer(
        "forced",
        "with torch.no_grad(): self.w.copy_(F.normalize(self.w, dim=0))\nreturn x * self.w",
        "w=nn.Parameter(torch.ones(4))",
        "forced.w",
    ),
    "weights masked through .data": _layer(
        "masked",
        "self.w.data *= torch.tensor([1, 1, 1, 0])\nreturn x * self.w",
        "w=nn.Parameter(torch.ones(4))",
        "masked.w",
    ),
    "a momentum encoder in forward": _layer(
        "twin",
        "self.w.data = 0.9 * self.w.data + 0.1 * net[2].bias.data\nreturn x + self.w",
        f"w=nn.Parameter({_ZEROS}, requires_grad=False)",
        "twin.w",
    ),
    "an embedding with max_norm": Habit(
        "rows.weight",
        build="model['rows'] = nn.Embedding(2, 4, max_norm=0.1)",
        inner="x = x + model['rows']((x[:, 0] > 0).long())",
    ),
    "weights clamped after the update": Habit(after="net[0].weight.data.clamp_(-0.4, 0.4)"),
    "a tracked counter in the inner loop": Habit(
        "count['seen']", track="run.track(count=(count := {'seen': 0}))", inner="count['seen'] += 2"
    ),
    "a tracked tensor in the inner loop": Habit(
        "total", track="run.track(total=(total := torch.zeros(())))", inner="total += 1"
    ),
    "a scheduler in the inner loop": Habit(
        "hasty",
        track="run.track(hasty=(hasty := schedules.ExponentialLR(optimizer, 0.99)))",
        inner="hasty.step()",
    ),
    "a running sum for printing": Habit(
        track="running, shown = 0.0, []",
        inner="running += float(x.detach().sum()); shown.append(1)",
    ),
    "an untracked counter in the inner loop": Habit(
        "iteration", track="iteration = 0", inner="iteration += 1; x = x * min(1, iteration / 99)"
    ),
    # Collectives.
    "an all-gather": Habit(
        "torch.distributed",
        inner="dist.all_gather([x.detach().clone() for _ in range(dist.get_world_size())], x)",
    ),
    "an all-reduce for logging": Habit(
        "all_reduce", inner="if dist.is_initialized(): dist.all_reduce(x.detach().sum())"
    ),
    # Noise.
    "an own torch generator": Habit(
        track="own = torch.Generator().manual_seed(1)", inner="x = x + torch.rand(4, generator=own)"
    ),
    "an own NumPy generator": Habit(
        track="rng = np.random.default_rng()", inner="x = x * rng.random()"
    ),
    "a generator in a module": _layer("noisy", "return x * self.g.random()", "g=random.Random(3)"),
    "a tracked generator between steps": Habit(
        track="run.track(dice=(dice := np.random.RandomState(2)))",
        top="factor = dice.rand()",
        inner="x = x * factor",
    ),
    "an untracked generator between steps": Habit(
        track="coin = random.Random(2)", top="shift = coin.random()", inner="x = x + shift"
    ),
    "an untracked generator after the update": Habit(
        track="jitter = np.random.default_rng(0)", after="net[0].bias.data.add_(jitter.normal())"
    ),
    "an untracked weight of a second phase": Habit(
        "gamma",
        track="gamma = 1.0",
        after="""
            for x in step.micro_batches():
                step.backward(gamma * net(x).square().mean())
            optimizer.step()
            gamma += 0.1""",
    ),
    "a buffer that grows between steps": _layer(
        "memory",
        "return x + self.rows.mean(0)",
        "buffer_rows=torch.zeros(1, 4)",
        after="memory.rows = torch.cat([memory.rows, net[0].weight.detach()[:1]])",
    ),
    "a declared minimum that begins at infinity": _layer(
        "lowest",
        "self.low.copy_(torch.minimum(self.low, x.detach().min()))\nreturn x - self.low.item()",
        "buffer_low=torch.tensor(math.inf)",
        build="anyrank.merge_buffers(lowest, 'mean')",
    ),
    # What a resume must restore.
    "weights loaded after track": Habit(
        track="net[0].load_state_dict(nn.Linear(4, 8).state_dict())"
    ),
    "a rate set after track": Habit(
        track="optimizer.param_groups[0]['lr'] = 0.02",
        after="optimizer.param_groups[0]['lr'] *= 0.9",
    ),
    "eval() from some step on": Habit(top="if step.index == 1: net[1].eval()"),
    "train() in the inner loop": Habit(inner="net[1].train()", after="net[1].eval()"),
    "eval() on the first rank only": Habit(after="if run.is_main and step.index == 1: net.eval()"),
    "a dropout rate that rises": Habit(after="net[1].p += 0.05"),
    "a fading attribute": _layer("fading", "return x * self.a", "a=1.0", after="fading.a *= 0.9"),
    "a buffer that is not persistent": _layer(
        "drifting", "return x + self.d", f"transient_d={_ZEROS}", after="drifting.d += 0.1"
    ),
    "a layer frozen later": Habit(top="if step.index == 1: net[0].bias.requires_grad_(False)"),
    "a timer in an attribute": Habit(after="net.stamp = time.time()"),
    "a preview that changes a module": _layer(
        "shown_",
        "return x * self.scale",
        "scale=1.0",
        after="""
            if run.is_main:
                with run.previewing():
                    shown_.scale = 5.0""",
    ),
    "a list of schedulers": Habit(
        track="run.track(both=(both := [schedules.StepLR(optimizer, n, 0.5) for n in (2, 3)]))",
        after="for one in both: one.step()",
    ),
    "a warm-up that holds a scheduler": Habit(
        track="""
            class Warm:
                def __init__(self): self.n, self.then = 0, schedules.StepLR(optimizer, 2, 0.5)
                def state_dict(self): return dict(vars(self))
                def load_state_dict(self, state): vars(self).update(state)
            run.track(warm=(warm := Warm()))""",
        after="warm.n += 1; warm.n > 1 and warm.then.step()",
    ),
    "a tracked pool between steps": Habit(
        track="run.track(kept=(kept := collections.deque(maxlen=2)))",
        inner="x = x + sum(kept)",
        after="kept.append(net[2].bias.detach().clone())",
    ),
    # What is not tracked.
    "an untracked scheduler": Habit(
        "forgotten", track="forgotten = schedules.StepLR(optimizer, 2)", after="forgotten.step()"
    ),
    "an untracked average": Habit(
        "average",
        track="average = torch.optim.swa_utils.AveragedModel(net)",
        after="average.update_parameters(net)",
    ),
    "an untracked loss with a centre": Habit(
        "criterion",
        track="criterion = nn.Module(); criterion.register_buffer('c', torch.zeros(4))",
        inner="criterion.c.lerp_(x.detach().mean(0), 0.1)",
    ),
    "a tracked tensor bound anew": Habit(
        "level", track="run.track(level=(level := torch.zeros(())))", after="level = level + 1"
    ),
    "a Python float in the loss": Habit(
        "beta", track="beta = 1.0", inner="x = x * beta", after="beta *= 0.9"
    ),
    "a second iterator": Habit(
        "others", track="others = itertools.cycle(data.split(2))", inner="x = x + next(others)"
    ),
    "a pool of fakes": Habit(
        "pool", track="pool = []", inner="pool.append(x.detach()); x = x + sum(pool[-3:])"
    ),
    "other data of equal length": Habit(
        "data", build="data += bool(list(run.folder.glob('checkpoints/step-*')))"
    ),
}
