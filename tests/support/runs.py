"""Reading run folders the way a user's script would."""

import json

from safetensors.torch import load_file

from common.runs.frozen import frozen_files_of
from common.runs.scores import ScoreHistory
from common.settings.run import OF_THE_SAME_RUN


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


def what_a_resume_reads(run, step=None):
    """A checkpoint's files and frozen weights, its manifest, and the scores up to its step."""
    folder = checkpoint(run, step)
    found = {file.name: file.read_bytes() for file in folder.iterdir()}
    found.pop("scores.jsonl", None)
    records = json.loads(found.pop("state.json", "{}")).items()
    found |= {f"state.{part}.{k}": json.dumps(v) for part, of in records for k, v in of.items()}
    found |= {name: (run / name).read_bytes() for name in frozen_files_of(folder)}
    manifest = json.loads(found.pop("manifest.json"))
    found |= {key: manifest[key] for key in ("format_version", "step", "data", "imported")}
    found |= {f"progress.{key}": value for key, value in manifest["progress"].items()}
    found |= {f"config.{key}": value for key, value in _settings_that_count(manifest["config"])}
    history = (e for series in ScoreHistory(run).series() for e in series)
    found["scores"] = [repr(e) for e in history if e.step <= manifest["step"]]
    return found


def _settings_that_count(config, prefix=""):
    """Leaves out those that only say how long, how often and where, and the toy's sleep."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _settings_that_count(value, f"{prefix}{name}.")
        elif not (prefix + name).startswith((*OF_THE_SAME_RUN, "data.path", "pause")):
            yield prefix + name, value


def assert_identical(run, reference, step=None, but=()):
    """A resume reads the same from both runs' newest checkpoints, or from those of `step`.

    `but` has the beginnings of the names that are meant to differ, such as "config.overlap".
    """
    assert checkpoint(run).name == checkpoint(reference, step).name
    assert_same_checkpoint(run, reference, step, but)


def assert_same_checkpoint(run, reference, step, but=()):
    ours, theirs = (what_a_resume_reads(folder, step) for folder in (run, reference))
    assert any(name.endswith(".safetensors") for name in ours)
    names = (name for name in ours | theirs if not name.startswith(tuple(but)))
    differing = sorted(name for name in names if ours.get(name) != theirs.get(name))
    assert not differing, f"{run.name} differs from {reference.name} in {differing}"


def assert_each_step_logged_once(run):
    assert [line["step"] for line in lines_of(run)] == list(range(1, saved_steps(run)[-1] + 1))


def flip_bit(path, position=-1, bit=0):
    raw = bytearray(path.read_bytes())
    raw[position] ^= 1 << bit
    path.write_bytes(raw)
