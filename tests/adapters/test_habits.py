"""What scripts do besides: each habit gives the right result, or is stopped or named."""

import pytest

from tests.adapters.checks import TWO, assert_close, assert_same_runs, warnings_in
from tests.support.processes import PYTHON

pytestmark = [pytest.mark.ranks, pytest.mark.long]

A, T, L = "with_accelerate", "with_trainer", "with_lightning"
LOOP, BACKWARD = "for x, y in loader:", "accelerator.backward(loss)"
TWICE = "for _ in 1, 2: accelerator.backward(loss / 2, retain_graph=True)"
GUARDED = "            if accelerator.sync_gradients:\n                steps += 1"
BREAK = "            if steps == flags.steps:\n                break\n"
# Each is a script, its changes, and words of the message.
STOPPED = {
    "deepspeed": (T, 'report_to=[]', 'deepspeed="a.json"', "DeepSpeed"),
    "fsdp": (T, "report_to=[]", "fsdp=True", "FSDP"),
    "batch-finder": (T, "report_to=[]", "auto_find_batch_size=True", "auto_find_batch_size"),
    "own-checkpoint": (T, "=flags.resume", '="out/checkpoint-3"', "no run of anyrank"),
    "moved": (T, "import toy", "import toy, anyrank.adapters.transformers.trainer as t\n"
              "import transformers.trainer as m; del m.Trainer._run_epoch; t.adapt(m)", "==5.27.*"),
    "plugin": (A, "mixed_precision=flags.precision", "fsdp_plugin=1", "FSDP"),
    "second-optimiser": (A, "    by_epoch = Decay()",
                         "    accelerator.prepare(torch.optim.SGD(model.parameters()))", "second"),
    "past-us": (A, "    by_epoch = Decay()", "    optimizer.optimizer.step()", "outside the loops"),
    "other-loader": (A, LOOP, "for x, y in held_out:", "outside the loop over the training"),
    "by-hand": (A, "optimizer.step()", "pass", "accumulating by hand"),
    "no-backward": (A, LOOP, LOOP + "\n            if y.sum() > 1: continue", "without accel"),
    "rows": (A, "loss.repeat(2)", "model(x)", "backward_whole"),
    "unguarded": (A, "late_sum += loss.item()", "average.step(model)", "average.step()"),
    "counted": (A, LOOP, "for _, (x, y) in zip(range(3), loader):", "fixed number"),
    "manual": (L, "self.outputs = []", "self.automatic_optimization = False", "own-loop.md"),
    "strategy": (L, "log_every_n_steps=1", 'strategy="deepspeed"', "deepspeed"),
    "two-loaders": (L, "fit(module, *loaders", "fit(module, [*loaders]", "several training"),
}  # fmt: skip
# With one batch a step, these scripts need no `sync_gradients`.
RIGHT = {
    "unguarded": (
        *(GUARDED, "            steps += 1"),
        *("    average.step(model)", "average.step(model)"),
        *("    curve.append(step_loss)\n    ", "curve.append(loss.item())\n"),
        *("step_loss += ", "unused = "),
    ),
    "break-first": (BREAK, "", LOOP, f"{LOOP}\n{BREAK}"),
    "held-iterator": (LOOP, "batches = enumerate(loader)\n        for _, (x, y) in batches:"),
    "two-backwards": (BACKWARD, TWICE, "late_sum += loss.item()", "pass"),
    "sum-before-the-update": (BACKWARD, TWICE + "\n                late_sum += 1",
                              "late_sum += loss.item()", "pass"),
    "no-end": ("    accelerator.end_training()\n", ""),
    "average-at-the-end": ("    accelerator.end_training()", "    if accelerator.is_main_process:\n"
                           "        model.load_state_dict(average.state_dict())\n"
                           "    accelerator.end_training()"),
}  # fmt: skip


@pytest.mark.parametrize("habit", STOPPED)
def test_what_cannot_keep_the_promise_is_stopped_by_name(habit, scripts):
    script, old, new, words = STOPPED[habit]
    output = scripts.run(scripts.edited(script, old, new), flags=TWO, status=(1, 2))
    assert words in output and ("Refused: " in output or "Failed: " in output)
    assert "Traceback" not in output


@pytest.mark.parametrize("habit", RIGHT)
def test_a_habit_of_an_accelerate_script(habit, scripts):
    script, own = scripts.edited(A, *RIGHT[habit]), ["--plain", "--samples=12", "--steps=5"]
    scripts.stock(A if habit == "unguarded" else script, *own, "--accumulate=2", cwd="stock")
    first = scripts.run(script, *own, "--accumulate=1", flags=TWO, FAULT="stop:2", status=75)
    assert not warnings_in(first + scripts.run(script, *own, "--accumulate=1"))
    ours = scripts.result()
    ours["sums"] = [2 * total for total in ours["sums"]]
    assert_close(ours, scripts.result("stock"))


def test_a_sum_that_cannot_be_made_right_is_named_at_the_start(scripts):
    script = scripts.edited(A, "late_sum += loss.item()", "late_sum += x.sum().item()")
    output = scripts.run(script, "--steps=1")
    assert "late_sum" in warnings_in(output.partition("step 1/")[0])[0]


def test_a_step_that_is_left_out_still_counts(scripts):
    for script in (A, T, L):
        scripts.run(script, flags=[*TWO, "--set=skip_steps=2"], cwd=script)
        assert scripts.result(script)["steps"] == 9


CALLBACK = """
class Main({base}):
    def __init__(self):
        self.history, self.count = [], 0

    def {hook}(self, first, second, *_, **__):
        if {is_main}:
            self.history.append(self.count)
            self.count += 1
            pathlib.Path("kept").write_text(str(self.history))

flags = toy.flags()"""
OF_RANK_0 = {
    A: (
        *("    by_epoch = Decay()", "    by_epoch, history, best = Decay(), [], 0.0"),
        "                step_loss = 0.0\n",
        "                step_loss = 0.0\n"
        "                if accelerator.is_main_process: best = torch.tensor(1.0) + best\n",
        "            both = ",
        "            history.append(int(best) // 3 - 1)\n"
        "            pathlib.Path('kept').write_text(str(history))\n            both = ",
    ),
    T: (
        *("callbacks=[", "callbacks=[Main(), ", "flags = toy.flags()"),
        CALLBACK.format(base="Base", hook="on_evaluate", is_main="second.is_world_process_zero"),
        *("import Early", "import TrainerCallback as Base, Early"),
    ),
    L: (
        *("callbacks=[", "callbacks=[Main(), ", "flags = toy.flags()"),
        CALLBACK.format(
            base="lightning.Callback", hook="on_train_epoch_end", is_main="first.is_global_zero"
        ),
    ),
}


@pytest.mark.parametrize("script", OF_RANK_0)
def test_what_only_rank_0_keeps_outlives_it(script, scripts):
    script = scripts.edited(script, "import toy\n", "import toy, pathlib\n", *OF_RANK_0[script])
    said = scripts.run(script, ranks=2, FAULT="kill:4,kill:8")
    assert said.count("The other ranks finished") == 2
    assert (scripts.folder / "kept").read_text() == "[0, 1, 2]"


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_an_epoch_s_end_that_rank_0_does_not_survive_is_done_again(ending, scripts):
    export = "if accelerator.is_main_process:"
    script = scripts.edited(
        *(A, "import copy", "import copy, os, pathlib"),
        *("    by_epoch = Decay()", "    by_epoch, model.heat = Decay(), 1.0"),
        *("* by_epoch.weight", "* model.heat"),
        *("by_epoch.step()", "vars(model).update(heat=0.9 * model.heat)", export),
        f"""{export}
            if epoch == 2 and os.environ.get("ONCE") and not os.path.exists("died"):
                pathlib.Path("died").touch(), {ending}
            pathlib.Path(f"epoch-{{epoch}}").write_text(str(model.heat))""",
    )
    scripts.run(script, "--epochs=5", flags=TWO, cwd="one")
    said = scripts.run(script, "--epochs=5", flags=TWO, ranks=2, cwd="two", ONCE="1", status=(0, 1))
    assert "resuming from step 9" in said + scripts.run(script, "--epochs=5", cwd="two")
    assert_same_runs(scripts, "one", "two")
    heats = [float(file.read_text()) for file in sorted(scripts.folder.glob("two/epoch-*"))]
    assert heats == pytest.approx([0.9**n for n in range(1, 6)])


def test_an_error_in_an_evaluation_costs_no_step(scripts):
    broken = "assert trainer.state.global_step != 6\n    labels = found"
    script = scripts.edited(T, "labels = found", broken)
    assert "resumes from step 6" in scripts.run(script, status=1, cwd="broken")
    scripts.run(T, cwd="broken")
    scripts.run(T, cwd="whole")
    assert_same_runs(scripts, "whole", "broken")


@pytest.mark.parametrize(
    ("script", "old"),
    [(A, "rows = cross"), (T, 'return {"input_ids"'), (L, "self.val_accuracy.update")],
)
def test_the_ranks_share_an_evaluation(script, old, scripts):
    note = "import os; open('ranks', 'a').write(os.environ['RANK']); "
    changes = (old, note + old)
    if script == T:
        step = "def noted(*a, **k):\n    " + note + "return stock(*a, **k)\n"
        step += "stock, trainer.prediction_step = trainer.prediction_step, noted\n"
        changes = ("output = trainer", step + "output = trainer")
    own = ["--epochs=1", "--samples=8"]
    scripts.run(scripts.edited(script, *changes), *own, ranks=2)
    # Lightning's ranks each compute the first batch, of its sanity check too.
    assert len((scripts.folder / "ranks").read_text()) == (8 if script == L else 4)


def test_a_library_is_adapted_when_the_script_imports_it(processes, tmp_path):
    (tmp_path / "late.py").write_text(
        "import sys, anyrank.adapt\n"
        "assert not {'torch', 'accelerate'} & sys.modules.keys()\n"
        "from accelerate import Accelerator\n"
        "print('believes in', Accelerator().num_processes, 'transformers' in sys.modules)\n"
    )
    flags = {"ANYRANK_FLAGS": "--set nominal_processes=7"}
    started = processes.start(PYTHON, "late.py", env=flags, afresh=True)
    assert "believes in 7 False" in started.finish(0)


def test_a_prepared_scheduler_is_refused_in_a_loop_of_ones_own(scripts):
    (own := scripts.folder / "own.py").write_text(
        "import accelerate, anyrank, torch\n"
        "run, net = anyrank.Run(), torch.nn.Linear(1, 1)\n"
        "sgd = torch.optim.SGD(net.parameters())\n"
        "steps = torch.optim.lr_scheduler.StepLR(sgd, 1)\n"
        "run.track(net=net, steps=accelerate.Accelerator().prepare(sgd, steps)[1])\n"
    )
    assert "Accelerate's prepare()" in scripts.run(own, status=2)


SET_UP = """import toy, torch, types, tqdm
from accelerate import Accelerator
flags, accelerator = toy.flags(), Accelerator(gradient_accumulation_steps=2)
model = toy.network(False)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.Adam(model.parameters(), 0.05),
    torch.utils.data.DataLoader(toy.pairs(22), 2, shuffle=True),
)
state, kept = types.SimpleNamespace(steps=0, best=9.0), []

def learn(x, y):
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return loss
"""
COUNTING = """if accelerator.sync_gradients:
                state.steps += 1
                state.best = min(state.best, loss.item())
                kept.append(loss.item())"""
SHAPES = {
    "a-function-for-each-epoch": f"""
def one_epoch():
        for index, batch in enumerate(tqdm.tqdm(loader)):
            loss = learn(*batch)
            {COUNTING}
for _ in range(3):
    one_epoch()
""",
    "an-endless-generator": f"""
def endless():
    while True:
        yield from loader
batches = endless()
while state.steps < 8:
            loss = learn(*next(batches))
            {COUNTING}
""",
    "its-own-way-to-resume": f"""
if flags.resume:
    accelerator.load_state(flags.resume)
while state.steps < 8:
        for index, batch in enumerate(loader):
            if flags.resume and index < 2 and not kept:
                continue
            loss = learn(*batch)
            {COUNTING}
            if state.steps == 8:
                break
""",
}
ENDING = """
if accelerator.is_main_process:
    toy.write_result(model, kept=kept, **vars(state))
"""


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_of_an_accelerate_loop(shape, scripts):
    script = scripts.edited(A)
    script.write_text(SET_UP + SHAPES[shape] + ENDING)
    scripts.run(script, flags=TWO, cwd="whole")
    scripts.run(script, flags=TWO, FAULT="stop:3", status=75, cwd="stopped")
    scripts.run(script, "--resume=out/step_2", FAULT="stop:5", status=75, cwd="stopped")
    scripts.run(script, cwd="stopped")
    assert_same_runs(scripts, "whole", "stopped")
    assert len(scripts.result("whole")["kept"]) >= 8


def test_a_script_that_trains_twice_resumes_in_its_second_run(scripts):
    second = (
        "trainer.train(); trainer.optimizer = None; toy.os.environ['FAULT'] = flags.resume or ''"
    )
    script = scripts.edited(T, "output = ", f"{second}\noutput = ", "=flags.resume)", "=None)")
    scripts.run(script, "--epochs=1", "--resume=", cwd="whole")
    scripts.run(script, "--epochs=1", "--resume=stop:2", status=75, cwd="stopped")
    assert "resuming from step 2" in scripts.run(
        script, "--epochs=1", "--resume=stop:2", cwd="stopped"
    )
    assert_same_runs(scripts, "whole", "stopped")


def test_lightning_under_its_other_name(scripts):
    changes = ("import lightning", "import pytorch_lightning as lightning")
    changes += (
        "from lightning.pytorch",
        "from pytorch_lightning",
        "lightning.pytorch.",
        "lightning.",
    )
    scripts.run(scripts.edited(L, *changes), "--epochs=1", cwd="other")
    scripts.run(L, "--epochs=1", cwd="usual")
    assert_same_runs(scripts, "other", "usual")
