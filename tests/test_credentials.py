"""No password, token or signature in an address is written anywhere."""

import http.server
import json
import re
import sys
import threading
from pathlib import Path

import pytest

import anyrank as api
from common.credentials import without_credentials
from common.engine import plan, run_writer
from common.runs import manifest
from tests.support.commands import anyrank
from tests.support.runs import lines_of
from tests.support.scripts import loop
from tests.support.shards import write_shards
from trainers.biggan.trainer import BigGAN

SMOKE = ["--preset=smoke", "--set=scores.every=0"]


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ("http://me:SECRET@host:80/a.tar", "http://host:80/a.tar"),
        ("http:/me:SECRET@host/a.tar", "http:/host/a.tar"),
        ("https://SECRET@host/a@b.tar", "https://host/a@b.tar"),
        ("s3://KEY:SEC/R@ET+@bucket/run", "s3://bucket/run"),
        ("simplecache::sftp://me:SECRET@host/a", "simplecache::sftp://host/a"),
        (
            "https://h/a.tar?X-Amz-Signature=SECRET&X-Amz-Date=1&versionId=7",
            "https://h/a.tar?versionId=7",
        ),
        ("https://h/{0..9}.tar?sv=1&se=2&sig=SECRET%3D", "https://h/{0..9}.tar"),
        ("Cannot read https://h/a.tar?token=S.E.C: gone.", "Cannot read https://h/a.tar: gone."),
        (
            "url='http://a:SECRET@h/x?key=SECRET', --b=ftp://a:SECRET@h",
            "url='http://h/x', --b=ftp://h",
        ),
        ("http://me@x.org:SECRET@host/a.tar", "http://host/a.tar"),
        ("http://host/my data/a.tar?token=SECRET", "http://host/my data/a.tar"),
        ('https://h/a?as=attachment;name="my a.tar"&Signature=SECRET', "https://h/a"),
        ("https://h/a?name*=UTF-8''a.tar&Signature=SECRET", "https://h/a"),
        ("https://h/get?file=a.tar&token=SECRET", "https://h/get?file=a.tar"),
        ("[http://a:SECRET@h/x,http://a:SECRET@h/y]", "[http://h/x,http://h/y]"),
        *((same, same) for same in ("https://h/a.tar?download=true", "http://h:8080/a@b", "a:b@c")),
        *((same, same) for same in ("abfs://box@account/a", "hf://datasets/a@main/b", "/x/y")),
    ],
)
def test_an_address_loses_its_credentials_and_nothing_else(given, clean):
    assert without_credentials({"a": [given, 1]}) == {"a": [clean, 1]}


@pytest.fixture
def server(own_folder, monkeypatch):
    """It serves one shard, to those who give a password or a signature."""
    shard = (write_shards(own_folder / "data", "tar", 60) / "train-000.tar").read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            part = re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            body = shard[int(part[1]) : int(part[2]) + 1] if part else shard
            is_allowed = "Authorization" in self.headers or "sig=SECRET" in self.path
            self.send_response((206 if part else 200) if is_allowed and "/a." in self.path else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setenv("ANYRANK_CACHE", str(own_folder / "cache"))
    monkeypatch.setenv("ANYRANK_OUTCOME_FILE", str(own_folder / "outcome.json"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{served.server_port}"
        served.shutdown()


def leaks_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return [
        file for file in files if b"SECRET" in file.read_bytes() + bytes(file.relative_to(folder))
    ]


@pytest.mark.parametrize(
    "form", ["http://me:SECRET{}@{}/a.tar", "http://{1}/a.tar?se={0}&sig=SECRET{0}"]
)
def test_a_run_keeps_none_and_goes_on_with_a_new_one(form, server, train):
    said = ""
    for steps in (1, 2):
        flags = [*SMOKE, f"--steps={steps}", f"--data={form.format(steps, server)}"]
        said += train(*flags, trainer=BigGAN, run_dir=None)
    (run,) = Path("runs").iterdir()
    assert [attempt["step"] for attempt in lines_of(run, "attempts.jsonl")] == [0, 1]
    assert len(list(Path("cache/shards").iterdir())) == 1
    said += train(*flags, "--dry-run", trainer=BigGAN, run_dir=None)
    said += train(*flags, "--list-settings", trainer=BigGAN, run_dir=None)
    said += train(*flags[:-1], flags[-1].replace("/a.", "/b."), trainer=BigGAN, status=2)
    said += anyrank("data", "check", form.format(3, server)).output
    said += anyrank("export", run, "--out=export").output + anyrank("report", run).output
    assert "give the whole address" in train("--steps=3", trainer=BigGAN, run_dir=run, status=2)
    assert "SECRET" not in said
    assert not leaks_in(".")


def test_a_stored_run_that_has_one_goes_on_and_passes_none_on(server, train, monkeypatch):
    flags = [*SMOKE, f"--data=http://me:SECRET@{server}/a.tar"]
    with monkeypatch.context() as patch:
        for module in (manifest, plan, run_writer):
            patch.setattr(module, "without_credentials", lambda same: same)
        train(*flags, "--steps=1", trainer=BigGAN, run_dir=None)
    (run,) = Path("runs").iterdir()
    assert leaks_in(run)
    anyrank("export", run, "--out=passed-on/export")
    anyrank("report", run, "--out=passed-on/report.html")
    assert not leaks_in("passed-on")
    assert json.loads(Path("passed-on/export/config.json").read_text())["config"]["data"]["path"]
    assert "resuming from step 1" in train(*flags, "--steps=2", trainer=BigGAN, run_dir=None)


def test_one_among_a_scripts_arguments_does_not_name_its_run(own_folder, monkeypatch):
    def folder(password):
        monkeypatch.setattr(sys, "argv", ["train.py", f"--data=https://me:{password}@host/a"])
        with api.Run() as run:
            return run.folder

    assert folder("SECRET1") == folder("SECRET2")


def test_one_in_a_scripts_error_is_not_logged(run_dir, ends):
    def each(*_):
        raise OSError("401 for https://host/a?access_token=SECRET")

    assert "401 for https://host/a" in ends(1, lambda: loop(run_dir, each=each))
    assert not leaks_in(run_dir)
