"""Device bugs that are planted in anyrank as a file is imported. None shows on a CPU."""

import json

import pytest

from tests.support.runs import lines_of, losses_of

pytestmark = [pytest.mark.cards, pytest.mark.ranks]

PLANTER = """
import json, os, sys, torch
from importlib.machinery import SourceFileLoader

file, right, wrong = json.loads(os.environ["BUG"])
usual = SourceFileLoader.get_code

def get_code(loader, name):
    if not (file and loader.path.endswith(file)):
        return usual(loader, name)
    source = open(loader.path).read()
    assert right in source
    print("Planted.")
    return compile(source.replace(right, wrong), loader.path, "exec")

SourceFileLoader.get_code = get_code
for name in [name for name in sys.modules if name.startswith("common.")] + ["common"]:
    del sys.modules[name]
from common.step import sums
from common.training.command import run
from tests.support.toy import Toy

sums._SMALLEST_PIECE = 12
status = run(Toy, sys.argv[1:])
if int(os.environ.get("RANK", 0)) and torch._C._cuda_hasPrimaryContext(0):
    print("A context on card 0.")
os._exit(status)
"""
SENDER = "distributed/sender.py"
BUGS = {
    "none": (("", "", ""), None),
    "no wait for the summing stream": (
        (SENDER, "torch.cuda.current_stream(self._device).wait_stream(self._stream)", "pass"),
        "race: ",
    ),
    "no wait for a bucket to be filled": (
        (SENDER, "self._stream.wait_event(filled)", "pass"),
        "race: ",
    ),
    "the card's generator is not seeded": (
        ("step/seeds.py", "torch.cuda.manual_seed(seed)", "pass"),
        "Other losses than one rank",
    ),
    "a host tensor goes to NCCL": (
        ("distributed/world.py", 'if tensor.device.type == "cpu" else None', "if 0 else None"),
        "No backend type associated",
    ),
    "a copy to the host is read too early": (
        ("step/summary.py", ".cpu()", '.to("cpu", non_blocking=True)'),
        "Not finite",
    ),
    "the batch stays on the host": (
        ("step/batches.py", "tensor.to(device, non_blocking=True)", "tensor"),
        "on the same device",
    ),
    "the loader pins on card 0": (
        ("data/loader.py", "with torch.cuda.device(self.device):", "if True:"),
        "A context on card 0.",
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_shows(name, processes, run_dir, races):
    bug, sign = BUGS[name]
    (processes.folder / "planter.py").write_text(PLANTER)

    def train(ranks, folder):
        flags = ["--deterministic", f"--run-dir={folder}"]
        return processes.ranks(ranks, "planter.py", *flags, env={"BUG": json.dumps(bug)})

    output, alone = train(2, run_dir), processes.folder / "alone"
    if "Finished" in output and "Finished" in train(1, alone):
        output += "Other losses than one rank" * (losses_of(run_dir) != losses_of(alone))
    if sign:
        assert "Planted." in output and sign in output + races.read_text()
        races.write_text("")
    else:
        assert not [sign for _, sign in BUGS.values() if sign and sign in output]
        assert len(lines_of(run_dir)) == 8
