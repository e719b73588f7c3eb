"""Each recipe of the manual, as it stands there."""

import re
import runpy

import pytest
import torch

from common.training.run import Run
from tests.support.processes import REPOSITORY
from tests.support.runs import assert_identical, lines_of, tensors_of

PAGE = (REPOSITORY / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.M | re.S))
GIVEN = """
import os, torch, torch.distributed as dist, torch.nn.functional as F, anyrank
from torch import nn
width = 6
def Net(): return nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))
images = torch.randn(48, width, generator=torch.Generator().manual_seed(0))
small_images, pairs = images[:20] / 2, list(zip(images, images.flip(1) + 0.1))
"""
RUN = """
run = anyrank.Run(batch=16, micro_batch=4, steps=5, log_every=1)
image_net, text_net, student, encoder, decoder, query_net = (Net() for _ in range(6))
"""
# At the end of the loop's body, and once only.
KILL = """
{indent}if (run.folder.name, step.index) == (os.environ.get("KILL_IN"), 2): os._exit(9)
"""
FLAGS = "--deterministic --save-every=1 --set=data.workers=0"


def script_of(name, folder):
    code = RECIPES[name]
    *_, update = re.finditer(r"^( +)optimizer.step\(\)\n", code, re.M)
    code = code[: update.end()] + KILL.format(indent=update[1]) + code[update.end() :]
    (script := folder / "recipe.py").write_text(GIVEN + RUN * ("anyrank.Run(" not in code) + code)
    return script


@pytest.fixture
def follow(tmp_path, monkeypatch):
    def follow(name, folder, flags=""):
        monkeypatch.setenv("ANYRANK_FLAGS", f"{FLAGS} --run-dir={tmp_path / folder} {flags}")
        variables = runpy.run_path(str(script_of(name, tmp_path)))
        Run._current.close()
        return variables

    return follow


def test_the_page_has_its_recipes():
    assert len(RECIPES) == 7


@pytest.mark.parametrize("name", list(RECIPES)[:5])
def test_micro_batches_give_the_result_of_one_whole_batch(name, follow, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.sin)  # Noise is drawn for each micro-batch.
    follow(name, "split")
    follow(name, "whole", "--micro-batch=16")
    split, whole = (tensors_of(tmp_path / folder) for folder in ("split", "whole"))
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-5)
    assert not lines_of(tmp_path / "split")[-1]["skipped_updates"]


@pytest.mark.ranks
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_its_bits_through_a_kill_and_other_counts(name, follow, tmp_path, processes):
    follow(name, "one")
    last = {"Stages": ".run-2", "Folds": ".run-3"}.get(name, "")
    env = {"ANYRANK_FLAGS": f"{FLAGS} --run-dir={tmp_path / 'moved'}"}
    processes.ranks(3, tmp_path / "recipe.py", env=env | {"KILL_IN": f"moved{last}"})
    output = processes.ranks(2, tmp_path / "recipe.py", env=env)
    assert re.search(rf"moved{last} \(resuming from step [12]\)", output), output
    assert_identical(tmp_path / f"moved{last}", tmp_path / f"one{last}")
