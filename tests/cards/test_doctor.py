"""`anyrank doctor --ranks` on simulated cards, some of which are made slow, wrong or hung."""

import re

import pytest

from tests.support.processes import PYTHON

pytestmark = [pytest.mark.cards, pytest.mark.ranks]

# The doctor's ranks are forks of this script, and so inherit what it has changed.
PLANTED = """
import io, os, sys, time, torch
from common.distributed.world import World
from launch.app import main
from tests import simulated_cuda

def planted(a, b, usual=torch.matmul):
    product = usual(a, b)
    if a.device == torch.device("cuda", 1):
        {in_a_product}
    return product

class Unseekable(io.FileIO):
    def seekable(self):
        return False  # In a fork it is a pipe.

sys.stdout = io.TextIOWrapper(Unseekable(1, "w", closefd=False), line_buffering=True)
torch.matmul = planted
{besides}
main()
"""


@pytest.fixture
def doctor(processes, tmp_path):
    def doctor(*flags, in_a_product="pass", besides="", env=None):
        script = tmp_path / "planted.py"
        script.write_text(PLANTED.format(in_a_product=in_a_product, besides=besides))
        env = {"CUDA_VISIBLE_DEVICES": "1,2,3", **(env or {})}
        output = processes.start(PYTHON, script, "doctor", "--ranks", *flags, env=env).finish(1)
        assert not processes.alive()
        assert not list(tmp_path.glob(".anyrank-*"))
        return output

    return doctor


def problems_in(output, topic):
    return re.findall(rf"^PROBLEM {topic} +(.*)", output, re.MULTILINE)


def names_the_planted_card(text):
    return re.match(r"cuda:1 \(card 2\) on \S+ \(UUID simulated-2\) ", text)


def test_a_slow_card_is_named_and_the_takeover_is_tried(doctor):
    env = {"NCCL_IB_HCA": "mlx5", "NCCL_PLUGIN_TOKEN": "hidden", "AWS_SECRET_ACCESS_KEY": "hidden"}
    env["NCCL_TOPO_FILE"] = "https://me:hidden@127.0.0.1/topo.xml"
    output = doctor(in_a_product="time.sleep(0.1 + 3e-10 * len(a) ** 3)", env=env)
    assert any(map(names_the_planted_card, problems_in(output, "speed"))), output
    assert "3 x Simulated card give the same bits" in output
    assert re.search(r"over all: [\d.]+ GB/s \(3 ranks", output)
    assert re.search(r"^ok +takeover +rank 2 was killed in step 3", output, re.MULTILINE), output
    for wanted in ("anyrank ", "torch 2.", "driver ", "NCCL ", "outside Slurm", "NCCL_IB_HCA=mlx5"):
        assert wanted in output
    assert "hidden" not in output
    assert output.isascii()
    assert "\x1b" not in output


def test_a_card_that_is_one_bit_off_is_named(doctor):
    output = doctor(in_a_product="product.view(torch.uint8)[5, 0] ^= 1")
    (problem,) = problems_in(output, "bits")
    assert names_the_planted_card(problem)
    assert problem.endswith("differs from 2 others in fp32 products, fp16 products")
    assert "skipped takeover" in output


def test_a_hung_card_is_named_at_the_deadline(doctor):
    output = doctor("--timeout=15", "--nproc=2", in_a_product="simulated_cuda.hang()")
    (problem,) = problems_in(output, "speed")
    assert names_the_planted_card(problem)
    assert problem.endswith("did not finish a first piece of work in 15 s")


def test_a_takeover_that_fails_gets_its_remedy(doctor):
    output = doctor("--nproc=2", besides="World.shrink = lambda *_: os._exit(1)")
    assert problems_in(output, "takeover") == [
        "rank 1 was killed in step 3, and the others did not save it"
    ]
    assert "NCCL_NVLS_ENABLE=0" in output
