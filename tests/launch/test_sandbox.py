"""verify and replay run a user's code, and change none of their files."""

import ctypes
import json
import os
import struct
import subprocess

import pytest

from tests.support.processes import ANYRANK, PYTHON, python_path

# Each does something to the files, and checks what it then sees.
PROGRAMS = {
    "writes": "write('a', 'new'); write(HERE + '/b', 'new');assert read('a') == read('b') == 'new'",
    "appends": "open('a', 'a').write('+'); open('d/c', 'r+').write('X');assert read('a') == 'old+'",
    "through links": "write('link', 'new'); os.link('b', 'hard'); write('hard', 'new');"
    "os.symlink(HERE + '/d', 'soft'); write('soft/c', 'new');"
    "assert read('a') == read('d/c') == 'new'",
    "deletes": "os.remove('a'); shutil.rmtree('d'); assert sorted(os.listdir()) == ['b', 'link']",
    "builds anew": "shutil.rmtree('d'); os.makedirs('d/e'); write('d/e/f', 'new');"
    "assert glob.glob('d/**', recursive=True) == ['d/', 'd/e', 'd/e/f']; shutil.rmtree('d')",
    "renames": "write('t', 'new'); os.replace('t', 'a'); os.rename('b', 'z'); os.rename('d', 'e');"
    "assert [*map(read, ['a', 'z', 'e/c'])] == ['new', 'old', 'old'] and not os.path.exists('b')",
    "from a temporary folder": "write(t := tempfile.mkdtemp() + '/t', 'new'); shutil.move(t, 'a');"
    "assert read('a') == 'new'",
    "metadata": "os.chmod('a', 0o600); os.utime('b', (0, 0)); os.truncate('d/c', 0);"
    "os.chmod('d', 0o700); assert os.stat('b').st_mtime == 0",
    "children": "subprocess.run('echo new > a; rm -r d; mv b z; sed -i s/old/new/ z', shell=True,"
    " check=True); assert read('z') == 'new'",
    "a new program": "write('p', '#!/bin/sh\\necho new > a'); os.chmod('p', 0o755);"
    "subprocess.run('./p', check=True); assert read('a') == 'new\\n'",
    "other folders": "os.mkdir('e'); os.chdir('e'); write('../a', 'new'); write('f', 'new');"
    "os.chdir(HERE); assert read('a') == read('e/f') == 'new'",
    "a database": "c = sqlite3.connect('db'); c.execute('create table t (x)'); c.commit()",
    "errors": "assert fails(os.mkdir, 'd') and fails(os.rmdir, 'd') and fails(os.remove, 'x')"
    " and fails(write, 'x/y', '') and fails(open, 'a', 'x') and read('a') == 'old'",
    "forgetting": "write('a', 'new'); forget_changes(); assert read('a') == 'old'",
}
HEAD = """
import glob, os, shutil, sqlite3, subprocess, tempfile
from pathlib import Path
HERE = os.getcwd()
def read(name): return Path(name).read_text()
def write(name, text): Path(name).write_text(text)
def forget_changes(): os.path.exists(os.environ["ANYRANK_SANDBOX"])
def fails(work, *arguments):
    try: work(*arguments)
    except OSError: return True
"""


def everything_in(folder):
    facts = {path: path.lstat() for path in folder.rglob("*")}
    return {
        path: (path.is_file() and path.read_bytes(), stat.st_mode, stat.st_mtime_ns, stat.st_nlink)
        for path, stat in facts.items()
    }


def without_calls(*numbers):
    """For preexec_fn: a kernel that lacks these system calls."""

    def install():
        rules = [(0x20, 0, 0, 0)]
        for number in numbers:
            rules += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | 38)]
        rules.append((0x06, 0, 0, 0x7FFF0000))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        assert LIBC.prctl(38, 1, 0, 0, 0) == LIBC.prctl(22, 2, program, 0, 0) == 0

    return install


LIBC = ctypes.CDLL(None)
LANDLOCK, (UNSHARE, PTRACE) = (
    (444, 445, 446),
    {"aarch64": (97, 117)}.get(os.uname().machine, (272, 101)),
)


@pytest.fixture
def sandboxed(tmp_path):
    (home := tmp_path / "home" / "d").mkdir(parents=True)
    for name in ("a", "b", "d/c"):
        (home.parent / name).write_text("old")
    (home.parent / "link").symlink_to("a")

    def sandboxed(code, lacking=(*LANDLOCK, UNSHARE)):
        (tmp_path / "program.py").write_text(HEAD + code)
        before = everything_in(home.parent)
        done = subprocess.run(
            [PYTHON, "-m", "launch.sandbox", json.dumps([]), "program"],
            cwd=home.parent,
            env=os.environ | {"PYTHONPATH": f"{tmp_path}:{python_path()}", "TMPDIR": str(tmp_path)},
            preexec_fn=without_calls(*lacking),
            capture_output=True,
            text=True,
        )
        assert everything_in(home.parent) == before
        assert not list(tmp_path.glob("anyrank-copies-*"))
        return done

    return sandboxed


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_sees_its_changes_and_nobody_else_does(name, sandboxed):
    done = sandboxed(PROGRAMS[name])
    assert (done.returncode, done.stderr) == (0, "")


def test_its_exit_status_is_passed_on(sandboxed):
    assert sandboxed("write('a', 'new'); exit(7)").returncode == 7
    assert sandboxed("write('a', 'new'); os.kill(os.getpid(), 9)").returncode == 137


def test_where_nothing_can_protect_the_files_nothing_runs(sandboxed):
    done = sandboxed("write('a', 'new')", lacking=[PTRACE])
    assert done.returncode == 2 and "--unprotected" in done.stderr


SCRIPT = """
import os, shutil, subprocess, sys, anyrank, safetensors.torch, torch
from tests.support.scripts import X, fit, tracked
out = os.path.abspath(sys.argv[1])
run = anyrank.Run(batch=8, micro_batch=2, steps=12)
model, optimizer = tracked(run)
if run.is_main:
    shutil.rmtree(f"{out}/old", ignore_errors=True)
for step in run.steps(X):
    fit(step, model)
    optimizer.step()
    if step.every(2) and run.is_main:
        torch.save(model.state_dict(), "model.pt")
        safetensors.torch.save_file(model.state_dict(), f"{out}/model.safetensors")
        subprocess.run(["cp", "model.pt", f"{out}/copy.pt"], check=True)
        assert torch.load(f"{out}/copy.pt")["0.bias"].equal(model[0].bias)
"""


@pytest.mark.ranks
def test_verify_and_replay_leave_a_scripts_own_files_alone(processes, tmp_path):
    for folder in (home := tmp_path / "home", out := tmp_path / "out"):
        folder.mkdir()
    (home / "train.py").write_text(SCRIPT)
    processes.start(PYTHON, "train.py", out, cwd=home).finish(0)
    (out / "old").mkdir()
    (out / "old" / "notes.txt").write_text("mine")
    before, (run,) = [*map(everything_in, (home, out))], home.glob("runs/*")
    assert "Verified" in processes.start(
        *ANYRANK, "verify", "train.py", "--", out, cwd=home
    ).finish(0)
    replay = [*ANYRANK, "replay", run, "--step=6", "--script=train.py", "--", out]
    assert "Step 6" in processes.start(*replay, cwd=home).finish(0)
    assert [*map(everything_in, (home, out))] == before
