"""What scripts do only on CUDA."""

import os

import pytest
import torch

from tests.support import scripts
from tests.support.runs import lines_of
from tests.support.sharding import assert_same

pytestmark = pytest.mark.cards

ON_THE_CARD_BY_DEFAULT = """
import sys, torch, anyrank
from common.step import sums

sums._SMALLEST_PIECE = 12
run = anyrank.Run(run_dir=sys.argv[1], steps=int(sys.argv[2]), batch=8, micro_batch=2,
                  deterministic=True, spot_check_every=2, log_every=1)
data = torch.randn(32, 4)
torch.set_default_device(run.device)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 4))
model = run.shard(model) if sys.argv[3] == "sharded" else model
whole = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW([*model.parameters(), *whole.parameters()])
run.track(model=model, whole=whole, optimizer=optimizer, notes={"best": torch.zeros(2)})
for step in run.steps(data):
    for x in step.micro_batches():
        step.backward((whole(model(x)) - torch.randn(2, 4)).square().mean(), weight=3)
        step.log("one", 1.0)
    step.clip_grad_norm(1)
    optimizer.step()
    if step.every(2):
        run.evaluate(data[:6], lambda x: {"gap": (model(x) - x).abs()}, best="gap")
run.restore("latest")
"""


@pytest.mark.ranks
@pytest.mark.parametrize("kind", ["whole", "sharded"])
def test_a_default_device_and_one_optimiser_for_all_weights(kind, processes, tmp_path):
    (tmp_path / "default.py").write_text(ON_THE_CARD_BY_DEFAULT)
    for ranks, folder, steps in ((2, "two", 5), (2, "two", 7), (1, "one", 7)):
        output = processes.ranks(ranks, "default.py", folder, steps, kind)
        assert f"Finished at step {steps}" in output and "Traceback" not in output
    assert_same(tmp_path / "two", tmp_path / "one")


def test_a_grad_scaler_backs_off_after_an_overflow(run_dir):
    with scripts.start(run_dir, steps=6) as run:
        model, scaler = scripts.network(), torch.GradScaler(init_scale=2.0**21)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(scripts.X):
            for x in step.micro_batches():
                with torch.autocast("cuda", torch.float16):
                    loss = (model(x) - x).square().mean()
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    skipped = lines_of(run_dir)[-1]["skipped_updates"]
    assert 0 < skipped < 6 and scaler.get_scale() == 2.0 ** (21 - skipped)
    assert optimizer.state[model[0].bias]["step"] == 6 - skipped


def test_an_operation_without_a_deterministic_kernel_is_named(run_dir, ends):
    def train():
        with scripts.start(run_dir, deterministic=True) as run:
            model, _ = scripts.tracked(run)
            for step in run.steps(scripts.X):
                scripts.fit(step, lambda x: model(x).cumsum(1))

    output = ends(1, train)
    assert "cumsum has no deterministic kernel" in output and "Traceback" not in output


def test_torchs_own_watchdog_is_off(run_dir, monkeypatch):
    names = ["ASYNC_ERROR_HANDLING", "RETHROW_CUDA_ERRORS", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT"]
    for name in names:
        monkeypatch.setenv(f"TORCH_NCCL_{name}", "1")
    scripts.loop(run_dir, 1)
    assert {os.environ[f"TORCH_NCCL_{name}"] for name in names} == {"0"}
