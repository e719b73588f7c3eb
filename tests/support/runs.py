"""Reading run folders the way a user's script would."""

import json

from safetensors.torch import load_file


def status_of(run):
    path = run / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def lines_of(run, name="metrics.jsonl"):
    path = run / name
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def last_step(run):
    return max((line["step"] for line in lines_of(run)), default=0)


def is_training(run, attempt=1, world_size=None):
    """Whether that attempt, or a later one, has completed a step of its own."""
    attempts = lines_of(run, "attempts.jsonl")
    if len(attempts) < attempt or world_size not in (None, attempts[-1]["world_size"]):
        return False
    return last_step(run) > attempts[-1]["step"]


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def checkpoint(run, step=None):
    return run / "checkpoints" / f"step-{step or saved_steps(run)[-1]:08d}"


def tensors_of(run, step=None):
    folder = checkpoint(run, step)
    files = [(file.stem, file) for file in sorted(folder.glob("*.safetensors"))]
    for state in folder.glob("state.json"):
        sums = {name: r.get("frozen_sha256") for name, r in json.loads(state.read_text()).items()}
        files += [(n, folder.parents[1] / f"frozen/{s}.safetensors") for n, s in sums.items() if s]
    return {f"{n}.{key}": value.clone() for n, f in files for key, value in load_file(f).items()}


def losses_of(run):
    return [{k: v for k, v in line.items() if k != "samples_per_second"} for line in lines_of(run)]


def assert_identical(run, reference, step=None):
    """The run's newest tensor files equal the reference's newest, or those of `step`."""
    assert checkpoint(run).name == checkpoint(reference, step).name
    ours, theirs = (
        {file.name: file.read_bytes() for file in checkpoint(folder, step).glob("*.safetensors")}
        for folder in (run, reference)
    )
    assert ours
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    assert not differing, f"{run.name} differs from {reference.name} in {differing}"


def assert_each_step_logged_once(run):
    assert [line["step"] for line in lines_of(run)] == list(range(1, saved_steps(run)[-1] + 1))


def flip_bit(path, position=-1, bit=0):
    raw = bytearray(path.read_bytes())
    raw[position] ^= 1 << bit
    path.write_bytes(raw)
