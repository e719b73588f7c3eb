"""What only several ranks can show of the checks."""

import pytest

from common.runs.folder import RunFolder
from launch.commands.verify.comparing import first_difference
from tests.support.runs import saved_steps

pytestmark = pytest.mark.ranks

SCRIPT = """
import os, torch, anyrank
from torch import nn
run = anyrank.Run(
    run_dir=os.environ["FOLDER"], batch=10, micro_batch=2, steps=5, deterministic=True,
    spot_check_every=2, data={{"workers": 0}},
)
data = torch.randn(30, 3, 6, 6)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.1), nn.Conv2d(4, 4, 4), nn.Flatten())
head, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", 2.0**126, growth_interval=2)
{build}
optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.01)
run.track(model=model, head=head, optimizer=optimizer, scaler=scaler)
def plainly():
    for x in step.micro_batches():
        step.backward(head(model(x)).square().mean())
    optimizer.step()
def evaluate():
    return run.evaluate(data, lambda x: {{"y": model(x)}})
{before}
for step in run.steps(data):
    {body}
    if step.index == 1 and os.environ.get("STOP"):
        (run.folder / "stop-requested").touch()
{after}
"""
SHARD = "model, head = run.shard(model, blocks=[nn.Conv2d]), run.shard(head)"


@pytest.fixture
def train(tmp_path, processes):
    def train(ranks, folder="run", stops=False, body="plainly()", build="", before="", after=""):
        script = tmp_path / "script.py"
        script.write_text(SCRIPT.format(build=build, before=before, body=body, after=after))
        return processes.ranks(ranks, script, env={"FOLDER": folder, "STOP": "1" * stops})

    return train


@pytest.mark.parametrize(
    "code",
    [
        {"build": f"model.to(memory_format=torch.channels_last); {SHARD}"},
        {
            "build": SHARD,
            "body": "step.backward_whole(model, lambda y: head(y).var()); optimizer.step()",
        },
        {
            "body": "[scaler.scale(99 * head(model(x)).square().sum()).backward() "
            "for x in step.micro_batches()]; scaler.step(optimizer); scaler.update()"
        },
    ],
    ids=["channels_last", "backward_whole", "GradScaler"],
)
def test_it_keeps_its_bits_on_other_counts(code, train, tmp_path):
    train(1, "one", **code)
    assert "Stopped and saved at step 2" in train(3, stops=True, **code)
    output = train(2, **code)
    assert "The resume is checked" in output, output
    assert "different results" not in output
    assert saved_steps(tmp_path / "run")[-1] == saved_steps(tmp_path / "one")[-1] == 5
    assert not first_difference(RunFolder(tmp_path / "run"), RunFolder(tmp_path / "one"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"body": "plainly(); run.is_main and evaluate()"}, "called on only some ranks"),
        ({"body": "run.is_main and evaluate(); plainly()"}, "called on only some ranks"),
        ({"before": "run.is_main and evaluate()"}, "called on only some ranks"),
        ({"after": "run.is_main and evaluate()"}, "called on only some ranks"),
        (
            {"body": "[run.world.sum_(x) for x in step.micro_batches()]"},
            "calls torch.distributed.all_reduce",
        ),
        (
            {"build": SHARD, "body": "plainly(); run.is_main and head.bias.data.add_(1)"},
            "Only some ranks have changed head.bias",
        ),
        (
            {"build": f"{SHARD}; head.bias.register_hook(abs)"},
            "head.bias has a gradient hook",
        ),
    ],
)
def test_it_is_stopped_with_its_own_message(code, message, train, tmp_path):
    assert message in (output := train(2, **code)), output
    assert "evaluate" in str(code) or not saved_steps(tmp_path / "run")
