"""The manual's commands. Each is checked as it is written, then run in a short form."""

import glob
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from torch.distributed.run import parse_args

import launch.commands.run
from anyrank.script import main as start_script
from common.distributed.signals import stop_request
from common.settings.flags import parse_flags
from common.training.command import run
from launch.flag_words import values_of, with_flags, without
from launch.lookup import trainer_class
from launch.sweep import Sweep
from tests.support.biggan import CONFIGS, write_original
from tests.support.commands import anyrank
from tests.support.pictures import write_classes
from tests.support.processes import REPOSITORY
from tests.support.shards import write_tar
from tests.support.snapshots import plain, write_snapshot
from tests.support.takes import write_scenes, write_takes
from trainers import TRAINERS

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
OF_PICTURES = (
    "scores={every: 2, extractor: pixels, size: 2, count: 8, reference_count: 8, patience: 0}"
)
SHORT = {
    "biggan": [OF_PICTURES],
    "icgan": [
        OF_PICTURES,
        "features={extractor: pixels, size: 4}",
        "instances={neighbours: 2, keep: 4}",
    ],
    "stylegan2": [OF_PICTURES, "data.resolution=32"],
    "insgen": [OF_PICTURES],
    "projected_gan": [OF_PICTURES, "data.resolution=32"],
    "audio2motion": ["data={window: 12, shortest: 6}", "scores.repetitions=2"],
    "audio2motion.vq": ["data={window: 12, shortest: 6}"],
    "audio2motion.guide": ["data={window: 12, shortest: 6}"],
}
# A reader would put names of their own in their place.
PLACEHOLDERS = {"DIR": "photos", "CIFAR": "photos", "FIRST": "photos", "UNSEEN": "photos"}
PLACEHOLDERS |= {"SPEECH": "takes", "data.test=1114_2_05": "data.test=take2", "%a": "0"}
PLACEHOLDERS |= {"HOST:29400": "127.0.0.1:29400", "/shared/run": "runs/shared"}


def commands_on(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def write_what_the_manual_assumes(folder):
    for name in ("photos", "few", "faces", "real", "generated"):
        write_classes(folder / name, ["dress", "bag", "coat"], seed=len(name))
    (folder / "pets/data").mkdir(parents=True)
    for name in ("train-0", "train-1", "test-0"):
        with tarfile.open(folder / f"pets/data/{name}.tar", "w") as shard:
            for number, picture in enumerate(sorted(folder.glob("photos/bag/*.png"))):
                shard.add(picture, f"{name}-{number}.png")
    write_scenes(folder / "PXB184")
    write_takes(folder / "takes")
    for name in ("cat.jpg", "dog.jpg"):
        shutil.copy(folder / "photos/bag/0.png", folder / name)
    for name in ("speech.wav", "talk.wav"):
        shutil.copy(folder / "takes/take0.wav", folder / name)
    for name in ("ffhq-res256.pkl", "network-snapshot-005000.pkl"):
        write_snapshot(folder / name, plain())
    write_original(folder / "weights", "class32", ending="_best0")
    write_original(folder / "weights" / "my_experiment", "class32")
    write_lists_and_shards(folder)
    (folder / "theirs.json").write_text(json.dumps(CONFIGS["class32"]))
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    (folder / "site").write_text("partition: gpu")


def write_lists_and_shards(folder):
    for name in ("imagenet", "celeba"):
        write_classes(folder / name, ["a"])
    (folder / "ImageNet_LT_train.txt").write_text("a/0.png 0\na/1.png 0\na/2.png 1\n")
    (folder / "list_attr_celeba.txt").write_text("2\nBald Smiling\n0.png -1 1\n1.png -1 -1\n")
    (folder / "bucket").mkdir()
    picture = (folder / "cat.jpg").read_bytes()
    for number in range(128):
        write_tar(folder / f"bucket/train-{number:03}.tar", [(f"{number}.png", picture)])


class Reader:
    """Ranks and jobs have tests of their own, so here a launcher only has its flags parsed."""

    def __init__(self, capsys):
        self.capsys = capsys
        self.last_run = None

    def follow(self, words):
        if "--out" in words and "DIR" in words:
            words[words.index("DIR")] = "pictures"
        words = [word.replace("s3://BUCKET", f"file://{Path.cwd()}/bucket") for word in words]
        match [PLACEHOLDERS.get(word, word) for word in words]:
            case ["make", *targets]:
                subprocess.run(["make", "-n", *targets], cwd=REPOSITORY, check=True)
            case ["source", path]:
                assert path == ".venv/bin/activate"
            case ["srun", *command] | ["mpirun", "-n", _, *command]:
                self.follow(command)
            case ["torchrun", *rest]:
                parsed = parse_args(rest)
                program = [*["-m"] * parsed.module, parsed.training_script]
                self.follow(["python", *program, *parsed.training_script_args])
            case ["sbatch", *rest]:
                self.follow(["anyrank", "submit", *rest[rest.index("slurm/train.sh") + 1 :]])
            case ["python", "-m", "launch", *rest] | ["anyrank", *rest]:
                self.command(*rest)
            case ["python", "-m", "anyrank.script", *rest]:
                path, *flags = rest[rest[0] == "--" :]
                self.train(path, flags)
            case ["python", "-m", module, *flags] if not module.startswith("benchmarks."):
                self.train(module, flags)
            case ["python", "-m", benchmark, *_]:
                assert (REPOSITORY / benchmark.replace(".", "/")).with_suffix(".py").is_file()
            case ["python", script, *_]:
                assert Path(script).is_file()
            case _:
                pytest.fail(f"Nothing tests {shlex.join(words)}")

    def command(self, name, *words):
        if "RUN" in words and not self.last_run:
            self.train("biggan", ["--data", "photos"])
        words = [self.last_run if word == "RUN" else word for word in words]
        words = [match for word in words for match in (glob.glob(word) if "*" in word else [word])]
        if name == "run" and "--sweep" in words:
            self.train(words[0], words[1:])
        elif name == "run":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(
                    launch.commands.run,
                    "_torchrun",
                    lambda words, _: self.follow(["torchrun", *words]),
                )
                patch.setattr(launch.commands.run.signal, "signal", lambda *_: None)
                patch.setattr(
                    launch.commands.run.os, "environ", dict(launch.commands.run.os.environ)
                )
                anyrank(name, *words)
        elif name == "submit":
            script = anyrank(name, *with_flags(words, "--dry-run")).output
            self.follow(["python", "-m", *shlex.split(script.splitlines()[-1])[4:]])
        elif name == "verify":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("launch.commands.verify.command._RANKS", ())
                assert "Verified" in anyrank(name, *words, "--steps=2", "--unprotected").output
        elif name == "report" and not self.last_run:
            self.train("biggan", [])
            anyrank(name, *words)
        else:
            if name == "import" or words[:1] == ["example"]:
                shutil.rmtree("runs/imported" if name == "import" else "takes", ignore_errors=True)
            short = ["--count", 4] * (name == "sample" and "--audio" not in words)
            short += ["--frames", 2] * ("--orbit" in words or "--interpolation" in words)
            short += ["--steps", 2, "--set=perceptual.network=random"] * (name == "project")
            short += ["--extractor", "pixels"] * ("--images" in words)
            anyrank(name, *words, *short)

    def script(self, path, flags):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setenv("ANYRANK_FLAGS", "--dry-run")
            for name in ("argv", "path"):
                patch.setattr(sys, name, list(getattr(sys, name)))
            patch.setattr(stop_request, "listen", lambda: None)
            start_script(path, *flags)
        assert ending.value.code == 0, self.capsys.readouterr()

    def train(self, module, flags):
        if module.endswith(".py"):
            self.script(module, flags)
            return
        if swept := values_of(flags, "--sweep"):
            for each in Sweep.of(module, without(flags, "--sweep"), swept).runs():
                self.train(module, each)
            return
        trainer, flags = trainer_class(module), [flag for flag in flags if flag != "--"]
        assert run(trainer, [*flags, "--dry-run"]) == 0, self.capsys.readouterr()
        if {"--help", "--list-settings", "--dry-run"} & set(flags):
            return
        request = parse_flags(flags, "", "", {})
        self.last_run = str(
            request.run_dir or f"runs/{trainer.name}-quickstart-{len(glob.glob('runs/*'))}"
        )
        changes = [*SHORT.get(trainer.name, ()), *["data.part=body"] * (request.preset == "body")]
        short = ["--preset=smoke"] * (trainer.name in TRAINERS) + [f"--set={c}" for c in changes]
        short += ["--steps=2", "--batch=4", "--micro-batch=2", f"--run-dir={self.last_run}"]
        assert run(trainer, [*flags, *short]) == 0, self.capsys.readouterr()


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(commands_on, PAGES)), ids=lambda page: page.stem)
def test_the_commands_run(page, own_folder, capsys):
    write_what_the_manual_assumes(own_folder)
    reader = Reader(capsys)
    for words in commands_on(page):
        reader.follow(words)


def test_the_reference_is_that_of_the_code():
    generator = runpy.run_path(str(REPOSITORY / "docs" / "generate.py"))
    assert generator["PAGE"].read_text() == generator["reference"](), "run `make docs`"


def test_every_setting_that_the_manual_names_exists():
    known = set(
        re.findall(r"^\| `([\w.]+)` \|", (REPOSITORY / "docs/reference.md").read_text(), re.M)
    )
    sections = {key.partition(".")[0] for key in known if "." in key}
    for page in PAGES:
        for section, name in re.findall(r"`([a-z_]+)\.([a-z_0-9]+)[`=]", page.read_text()):
            is_file = name in ("json", "jsonl", "py", "onnx", "pt2", "safetensors", "sh", "yaml")
            assert section not in sections or is_file or f"{section}.{name}" in known, (page, name)


def test_links_in_the_docs_lead_somewhere():
    for page in [*PAGES, REPOSITORY / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page, anchor)
