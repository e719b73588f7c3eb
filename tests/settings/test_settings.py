import json

import pytest
import yaml

from common.settings.documents import dump_document, parse_value, read_document
from common.settings.schema import settings_of
from trainers.biggan.trainer import BigGAN


@pytest.fixture
def plan(train):
    return lambda *flags, **options: json.loads(
        train("--dry-run", *flags, trainer=BigGAN, **options)
    )


@pytest.fixture
def refusal(train):
    return lambda *flags: train(*flags, trainer=BigGAN, status=2)


def test_layers_apply_in_order(plan, tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\nsteps: 5\nbatch: 16\ng_optimizer:\n  lr: 2e-4\n")
    flags = ["--seed", 3, "--set", "seed=2", "--set", "steps=6", "--config", tmp_path / "c.yaml"]
    config = plan(*flags, "--preset", "smoke")["config"]
    assert (config["seed"], config["steps"], config["batch"], config["micro_batch"]) == (
        3,
        6,
        16,
        2,
    )
    assert (config["g_optimizer"]["lr"], config["g_optimizer"]["ortho"]) == (2e-4, 1e-4)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2e-4", 2e-4),
        ("1.0e4", 1e4),
        ("1_000", 1000),
        ("12:00:00", "12:00:00"),
        ("no", "no"),
        ("010", "010"),
        ("true", True),
        ("[a, 1]", ["a", 1]),
        ("2024-01-02", "2024-01-02"),
    ],
)
def test_yaml_as_people_type_it(tmp_path, text, value):
    path = tmp_path / "c.yaml"
    for written in (f"key: {text}\n", dump_document({"key": value})):
        path.write_text(written)
        assert read_document(path) == {"key": value}
    assert parse_value(text) == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("data:\r\n  path: café\r\n".encode(encoding))
    assert read_document(tmp_path / "c.yaml") == {"data": {"path": "café"}}


def test_shorthands(plan, tmp_path):
    (tmp_path / "c.yaml").write_text(
        f"data: {tmp_path}\nmicro-batch: 08\nema:\ndeterministic: yes\n"
    )
    config = plan(
        "--config", tmp_path / "c.yaml", "--set", "augment=color,cutout", "--steps", "1e3"
    )["config"]
    assert (config["data"]["path"], config["micro_batch"], config["steps"]) == (
        str(tmp_path),
        8,
        1000,
    )
    assert (config["deterministic"], config["augment"]) == (True, ["color", "cutout"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "ema:\n  decay: 0.5\nseed: 1\nema:\n  start: 1\n",
            "line 4: 'ema' was already set on line 1",
        ),
        ("ema:\n  decay: 0.5\nema.decay: 0.6\n", "sets 'ema.decay' twice"),
        ("ema:\n\tdecay: 0.5\n", "Use spaces instead of tabs"),
        ("- seed\n", "not one set of settings"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1"),
    ],
)
def test_bad_files_are_refused(refusal, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in refusal("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set mirco_batch=4", "Did you mean micro_batch?"),
        ("--set lr=1", "g_optimizer.lr or d_optimizer.lr"),
        ("--set generator.widht=4", "Did you mean generator.width?"),
        ("--set batch", "key=value"),
        ("--set batch=true", "batch is true"),
        ("--set g_optimizer.lr=inf", "finite"),
        ("--set ema.decay=2", "ema.decay is 2"),
        ("--set data.resolution=48", "32, 64, 128 and 256"),
        ("--set generator.attention=64", "use [] for none"),
        ("--set sync_batch_norm=true --deterministic", "cannot be combined"),
        ("--batch 12 --micro-batch 8", "--micro-batch 6 would"),
        ("--steps soon", "5 epochs"),
        ("--steps 0", "more than 0"),
        ("--preset smok", "Did you mean smoke?"),
        ("--config missing.yaml", "Cannot read missing.yaml"),
        ("--data missing", "missing: No such file"),
        ("--device cuda", "sees no GPU"),
        ("--checkpoint 5", "holds no step 5"),
        ("--stepz 5", "--stepz"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(refusal, run_dir, flags, message):
    assert message in refusal(*flags.split())
    assert not run_dir.exists()


def test_a_dry_run_prints_this_ranks_plan_and_writes_nothing(plan, run_dir, monkeypatch):
    env = {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "MASTER_ADDR": "h",
        "MASTER_PORT": "9",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    facts = plan("--preset", "smoke")
    keys = [
        "launcher",
        "rank",
        "world_size",
        "local_rank",
        "master_addr",
        "master_port",
        "backend",
        "device",
    ]
    assert [facts[key] for key in keys] == ["torchrun", 5, 8, 1, "h", 9, "gloo", "cpu"]
    assert "4 of 8 ranks will be IDLE" in facts["warnings"][0]
    assert "--micro-batch 1 would use them" in facts["warnings"][0]
    assert not run_dir.exists()


def test_the_default_folder_depends_only_on_what_a_resume_cannot_change(plan, tmp_path):
    def folder(*flags):
        return plan(*flags, run_dir=None)["run_dir"]

    assert folder() == "runs/biggan-quickstart-44136fa3"
    assert folder("--steps", 7, "--micro-batch", 4, "--set", "g_optimizer.lr=1") == folder()
    others = [folder("--seed", 1), folder("--set", "generator.width=6"), folder("--data", tmp_path)]
    assert len({folder(), *others}) == 4


def test_help_lists_every_preset(train):
    output = train("--help", trainer=BigGAN)
    for name, description in BigGAN.presets().descriptions.items():
        assert f"{name}  " in output
        assert description in output


def test_the_listing_explains_every_setting_and_is_a_valid_config(train, plan, tmp_path):
    listing = train("--list-settings", "--preset", "smoke", trainer=BigGAN)
    assert all(setting.info.description for setting in settings_of(BigGAN.schema))
    assert list(yaml.safe_load(listing)) == [setting.key for setting in settings_of(BigGAN.schema)]
    (tmp_path / "all.yaml").write_text(listing)
    assert plan("--config", tmp_path / "all.yaml")["config"] == plan("--preset", "smoke")["config"]
