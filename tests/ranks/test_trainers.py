"""What the bundled trainers and scores must do on several ranks, beyond conformance."""

import json

import pytest

from common.distributed.network import free_port
from tests.support.commands import anyrank
from tests.support.insgen import MOVING, assert_moved
from tests.support.pictures import write_classes
from tests.support.processes import ANYRANK, TOY
from tests.support.runs import lines_of, saved_steps, tensors_of
from tests.support.takes import write_scenes
from trainers.biggan.trainer import BigGAN

pytestmark = pytest.mark.ranks


def test_heads_queues_and_chain_stay_equal_across_ranks(processes, run_dir):
    """Every save compares the ranks, and would end the run if a tensor differed."""
    flags = ["--preset=smoke", "--run-dir", run_dir, "--steps", 4, "--save-every", 1]
    processes.torchrun(2, "trainers.diffusion_insgen", *flags).finish(0)
    states = [tensors_of(run_dir, step) for step in range(1, 5)]
    assert_moved(states[2], states[3], (*MOVING, "chain.length"))
    # Both ranks' keys arrive: 8 a step, in a queue of 20.
    assert [int(state["real_queue.pointer"]) for state in states] == [8, 16, 4, 12]


def test_all_ranks_stop_early_together(processes, run_dir):
    flags = [
        "--set=errors=9,5,6,4,4,7,9,3",
        "--set=scores.every=1",
        "--set=scores.patience=1",
        "--run-dir",
        run_dir,
    ]
    assert processes.torchrun(2, TOY, *flags).finish(0).count("Finished at step 3 (early stop") == 1
    assert saved_steps(run_dir) == [1, 2, 3]


def test_the_body_model_trains_on_two_ranks_from_the_originals_layout(processes, tmp_path):
    run, scenes = tmp_path / "run", write_scenes(tmp_path / "scenes")
    flags = ["--preset=smoke", "--steps=4", "--data", scenes, "--set=data.part=body"]
    processes.torchrun(2, "trainers.audio2motion", *flags, "--run-dir", run).finish(0)
    assert tensors_of(run)["denoiser.frame_cond_projection.weight"].shape == (8, 104)
    (scores,) = lines_of(run, "scores.jsonl")
    assert scores["method"]["takes"] == ["scene04", "scene05"]


def test_evaluate_on_two_nodes_that_share_no_cache(train, run_dir, processes, tmp_path):
    scoring = "--set=scores={extractor: pixels, size: 2, count: 30, reference_count: 50, batch: 8}"
    data = write_classes(tmp_path / "data", "abcd")
    train("--preset=smoke", "--steps=2", "--batch=2", scoring, "--data", data, trainer=BigGAN)
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [
        processes.start(
            *ANYRANK,
            "evaluate",
            run_dir,
            "--json",
            env=meeting | {"RANK": rank, "ANYRANK_CACHE": str(tmp_path / f"cache-{rank}")},
        )
        for rank in "01"
    ]
    first, second = (node.finish(0) for node in nodes)
    assert json.loads(first[first.index("{\n") :]) == json.loads(
        anyrank("evaluate", run_dir, "--json").stdout
    )
    assert "scores" not in second
    assert len(list(tmp_path.glob("cache-1/*/*/rows.npy"))) == 2
