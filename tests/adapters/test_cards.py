"""Half precision, and how often an adapter makes the host wait for its card."""

import json

import pytest

from tests.adapters.checks import LIBRARIES, TWO, assert_same_runs
from tests.support.runs import lines_of

pytestmark = [pytest.mark.cards, pytest.mark.ranks]

COUNTING = """import toy, json, os, torch, warnings
from tests.support.processes import REPOSITORY
ours, waits = tuple(str(REPOSITORY / name) for name in ("anyrank", "common")), [[]]
def note(message, kind, file, line, *_):
    if "synchronizing" in str(message) and file.startswith(ours):
        waits[-1].append(f"{file}:{line}")
def next_step(*_):
    warnings.simplefilter("always")
    warnings.showwarning = note
    torch.cuda.set_sync_debug_mode(1)
    waits.append([])
    open(f"waits-{os.environ['RANK']}.json", "w").write(json.dumps(waits))
toy.register_optimizer_step_post_hook(next_step)
"""


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("script", LIBRARIES)
def test_half_precision_has_the_same_bits_on_any_number_of_cards(script, precision, scripts):
    own, flags = [f"--precision={precision}", "--epochs=2"], [*TWO, "--set=log_every=1"]
    assert f"; {precision}" in scripts.run(script, *own, flags=flags, cwd="one")
    scripts.run(script, *own, flags=flags, ranks=3, FAULT="stop:2", status=75, cwd="many")
    scripts.run(script, *own, cwd="many")
    assert_same_runs(scripts, "one", "many")
    for name, more in {"half": own, "full": []}.items():
        scripts.run(script, "--plain", *more, "--epochs=1", flags=flags, cwd=name)
    half, full = (lines_of(scripts.folder / name / "run")[0] for name in ("half", "full"))
    # The gradient is not left scaled, and the arithmetic is not that of fp32.
    assert half["grad_norm"] == pytest.approx(full["grad_norm"], rel=0.1)
    assert half["loss"] != full["loss"] and ("loss_scale" in half) == (precision == "fp16")


@pytest.mark.parametrize("script", LIBRARIES)
def test_a_step_waits_for_the_card_once_on_our_account(script, scripts):
    counting = scripts.edited(script, "import toy\n", COUNTING)
    assert "Failed" not in scripts.run(counting, "--samples=72", "--epochs=1", ranks=2)
    for rank in (0, 1):
        waits = json.loads((scripts.folder / f"waits-{rank}.json").read_text())
        # Steps 1, 2, 4 and 8 have further checks.
        assert [len(step) for step in waits[4:7]] == [1, 1, 1], waits[4:7]
