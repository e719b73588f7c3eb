import json
import math
import pkgutil
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import simulated_cuda
from tests.support.commands import anyrank
from tests.support.processes import ANYRANK, REPOSITORY
from tests.support.runs import assert_identical, lines_of, losses_of, tensors_of
from tests.support.scripts import X, network, start
from trainers import TRAINERS

FAMILIES = ["biggan", "diffusion_insgen", "stylenerf", "audio2motion", "audio2motion.guide"]


@pytest.fixture
def smoke(train, device):
    def smoke(name, *flags, on=device, **options):
        trainer = pkgutil.resolve_name(TRAINERS[name])
        return train("--preset", "smoke", "--device", on, *flags, trainer=trainer, **options)

    return smoke


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", TRAINERS)
def test_every_trainer_in_every_precision(name, precision, smoke, device, run_dir):
    smoke(name, "--steps", 8, "--set", f"precision={precision}")
    lines = lines_of(run_dir)
    assert all(math.isfinite(value) for line in lines for value in line.values())
    assert all(tensor.isfinite().all() for tensor in tensors_of(run_dir).values())
    # fp16 may overflow while its scale settles, but must have stopped doing so.
    assert lines[-1]["skipped_updates"] == (
        lines[-2]["skipped_updates"] if precision == "fp16" else 0
    )


@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_moves_between_cpu_and_gpu(name, smoke, device, run_dir, tmp_path):
    for steps, where in ((3, "cpu"), (5, device), (7, "cpu")):
        smoke(name, "--steps", steps, on=where)
    assert [line["step"] for line in lines_of(run_dir)] == list(range(1, 8))
    if not name.startswith("audio2motion"):
        anyrank("sample", run_dir, "--device", device, "--count", 2, "--out", tmp_path / "out")
        assert len(list((tmp_path / "out").rglob("*.png"))) == 2


def test_an_overflow_in_fp16_is_skipped_and_lowers_the_scale(smoke, run_dir, monkeypatch):
    trainer = pkgutil.resolve_name(TRAINERS["biggan"])
    usual = trainer.g_loss
    monkeypatch.setattr(trainer, "g_loss", lambda self, micro: usual(self, micro) * 1e30)
    smoke("biggan", "--steps", 2, "--set", "precision=fp16")
    assert lines_of(run_dir)[-1]["skipped_updates"] >= 2
    assert lines_of(run_dir)[-1]["loss_scale"] <= 2**12
    assert all(tensor.isfinite().all() for tensor in tensors_of(run_dir).values())


@pytest.mark.parametrize(("name", "phases"), [("biggan", 3), ("insgen", 2), ("audio2motion", 1)])
def test_the_host_waits_once_a_phase(name, phases, smoke, cards, monkeypatch):
    trainer = pkgutil.resolve_name(TRAINERS[name])
    take_step, waits = trainer.step, []

    def counted(self, step):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            take_step(self, step)
            torch.cuda.set_sync_debug_mode("default")
        waits[:] = [
            f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA" in str(w.message)
        ]

    monkeypatch.setattr(trainer, "step", counted)
    smoke(name, "--steps", 4)
    assert len(waits) == phases, waits


@pytest.mark.skipif(simulated_cuda.is_on(), reason="the profiler needs a real card")
def test_a_trace_shows_kernels(smoke, cards, run_dir):
    smoke("biggan", "--steps", 2, "--set", "profile.steps=2")
    (trace,) = (run_dir / "profiles").iterdir()
    assert any(e.get("cat") == "kernel" for e in json.loads(trace.read_text())["traceEvents"])


@pytest.mark.skipif(simulated_cuda.is_on(), reason="Triton needs a real card")
def test_compiled_kernels_train(smoke, tmp_path):
    for switch in ("false", "true"):
        flags = ["--steps", 3, "--set", f"compile={switch}", "--set", "cuda.tf32=none"]
        smoke("audio2motion.vq", *flags, run_dir=tmp_path / switch)
    assert losses_of(tmp_path / "true")[-1] == pytest.approx(
        losses_of(tmp_path / "false")[-1], 0.02
    )


def test_nccl_starts_and_sums(cards):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        host_group = dist.new_group(backend="gloo")
        on_card, on_host = torch.ones(4, device="cuda"), torch.ones(4)
        dist.all_reduce(on_card)
        dist.all_reduce(on_host, group=host_group)
        assert on_card.tolist() == on_host.tolist() == [1] * 4
    finally:
        dist.destroy_process_group()


def assert_same_bits(processes, name, device, ranks, *flags):
    common = ["--preset", "smoke", "--steps", 8, "--deterministic", "--device", device, *flags]
    runs = {count: processes.folder / f"on-{count}" for count in (1, ranks)}
    jobs = [
        processes.torchrun(
            n,
            f"trainers.{name}",
            *common,
            "--run-dir",
            runs[n],
            options=["--standalone", "--local-addr=127.0.0.1"],
        )
        for n in runs
    ]
    outputs = [job.finish(0) for job in jobs]
    assert_identical(runs[ranks], runs[1])
    return outputs[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_two_processes_on_one_card_give_the_bits_of_one(name, processes, device):
    output = assert_same_bits(processes, name, device, 2, "--set", "cuda.share=true")
    assert "2 ranks over gloo" in output


def test_an_own_loop_is_verified(device, processes):
    script = REPOSITORY / "tests" / "support" / "own_loop.py"
    flags = ["--device", device, "--set", "cuda.share=true"]
    assert (
        processes.start(*ANYRANK, "verify", script, *flags).finish(0, 600).count("identical") == 3
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(reentrant, device, tmp_path):
    """On a GPU, the forward pass is repeated on another thread."""
    for name in ("plain", "checkpointed"):
        with start(tmp_path / name, device=device, deterministic=True) as run:
            layers = nn.Sequential(network(), nn.BatchNorm1d(4), nn.Dropout()).to(run.device)
            optimizer = torch.optim.Adam(layers.parameters())
            run.track(layers=layers, optimizer=optimizer)
            forward = partial(checkpoint, layers, use_reentrant=reentrant)
            for step in run.steps(X):
                for x in step.micro_batches():
                    y = (layers if name == "plain" else forward)(x.requires_grad_())
                    step.backward((y - 1).square().mean())
                optimizer.step()
    assert_identical(tmp_path / "checkpointed", tmp_path / "plain")


@pytest.mark.parametrize("name", ["biggan", "diffusion_insgen"])
def test_several_cards_give_the_bits_of_one(name, processes, cards):
    if cards < 2:
        pytest.skip("there is one GPU")
    assert "over nccl" in assert_same_bits(processes, name, "cuda", min(cards, 3))


def test_no_rank_touches_another_card(processes, smoke, cards, run_dir, tmp_path):
    if cards < 2:
        pytest.skip("there is one GPU")
    smoke("icgan", "--steps", 3)
    (tmp_path / "watched.py").write_text("""
import os, sys, torch
from common.training.command import run
from trainers.icgan.trainer import ICGAN

assert run(ICGAN, sys.argv[1:]) == 0
touched = [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]
assert touched == [int(os.environ["LOCAL_RANK"])], touched
""")
    output = processes.torchrun(2, "watched", "--run-dir", run_dir, "--steps", 6).finish(0)
    assert "resuming from step 3" in output
