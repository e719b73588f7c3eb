"""`anyrank import`, the originals' JSON configs, and `anyrank export`."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from common.settings.layers import as_layer, parse, validate
from tests.support.biggan import CONFIGS, Case, write_original
from tests.support.commands import anyrank
from tests.support.pictures import pictures_in, write_classes
from tests.support.runs import flip_bit, tensors_of
from trainers import load_generator
from trainers.biggan.generator import Generator
from trainers.biggan.trainer import BigGAN
from trainers.icgan.trainer import ICGAN

PUBLISHED_64 = {
    "resolution": 64,
    "G_attn": "32",
    "D_attn": "32",
    "hier": True,
    "shared_dim": 128,
    "batch_size": 256,
    "num_D_steps": 1,
    "G_lr": 1e-4,
    "D_lr": 1e-4,
    "ema": True,
    "hflips": True,
    "num_epochs": 3000,
    "class_cond": True,
    "ddp_train": True,
    "data_root": "/data",
}


@pytest.mark.parametrize(("prefix", "old_format"), [("", True), ("module.", False)])
@pytest.mark.parametrize("name", CONFIGS)
def test_an_imported_generator_computes_what_the_original_did(
    name, prefix, old_format, run_dir, tmp_path
):
    vector = write_original(tmp_path / "theirs", name, prefix, old_format=old_format)
    assert (
        "G_activation has no meaning here"
        in anyrank("import", tmp_path / "theirs", "--out", run_dir).output
    )
    anyrank("export", run_dir, "--out", tmp_path / "export")
    for path in (run_dir, tmp_path / "export"):
        vector.expect("out.eval.G", load_generator(path)(vector["in.z"], *vector.fake))
    stored = tensors_of(run_dir, 7)
    for key, parameter in vector.D.named_parameters():
        assert torch.equal(stored[f"D_optimizer.D.{key}/exp_avg"], parameter)
    assert (
        "not an empty folder"
        in anyrank("import", tmp_path / "theirs", "--out", run_dir, status=2).output
    )


def test_an_imported_run_goes_on_training_but_only_on_data_that_fits(train, run_dir, tmp_path):
    write_original(tmp_path / "theirs", "class32")
    anyrank("import", tmp_path / "theirs", "--out", run_dir)
    assert "imported" in anyrank("status", run_dir).output
    assert (
        "does not say where its data is"
        in anyrank("evaluate", run_dir, "--extractor=pixels", status=2).output
    )
    assert "bundled: false" in train("--steps=8", trainer=BigGAN, status=2)
    few, ten = write_classes(tmp_path / "few", "ab"), write_classes(tmp_path / "ten", "abcdefghij")
    assert "class_count: 10" in train("--steps=8", "--data", few, trainer=BigGAN, status=2)
    assert "resuming from step 7" in train("--steps=8", "--data", ten, trainer=BigGAN)
    assert tensors_of(run_dir, 8)["G_optimizer.G.linear.weight/step"] == 2
    anyrank("import", tmp_path / "theirs", "--out", tmp_path / "named", "--data", ten)
    anyrank("sample", tmp_path / "named", "--class", "j", "--count", 1, "--out", tmp_path / "out")
    assert list(pictures_in(tmp_path / "out")) == ["9-j/seed0-000000.png"]


def test_an_imported_icgan_follows_features_and_gains_instances_by_training(
    train, run_dir, tmp_path
):
    write_original(tmp_path / "theirs", "instance_class64_attn")
    anyrank("import", tmp_path / "theirs", "--out", run_dir)
    np.save(features := tmp_path / "f.npy", np.random.default_rng(0).normal(size=(21, 2048)))
    sample = ["sample", run_dir, "--out", tmp_path / "out", "--count", 21]
    assert "sample with --like" in anyrank(*sample, status=2).output
    anyrank(*sample, "--like", features, "--class", 3)
    data = write_classes(tmp_path / "data", "abcdefg")
    train("--steps=8", "--data", data, f"--set=features.path={features}", trainer=ICGAN)
    anyrank(*sample)
    assert len(pictures_in(tmp_path / "out")) == 42
    with_data = ["--data", data, f"--set=features.path={features}"]
    anyrank("import", tmp_path / "theirs", "--out", tmp_path / "whole", *with_data)
    scored = anyrank("evaluate", tmp_path / "whole", "--extractor=pixels", "--count=4")
    assert "fd_pixels" in scored.output


def test_the_unused_class_embedding_of_an_icgan_without_classes_is_dropped(run_dir, tmp_path):
    config = CONFIGS["instance_class64_attn"] | {"class_cond": False}
    settings = parse(ICGAN.schema, ICGAN.translate_config(config)[0], "")
    shapes = ICGAN.shapes(settings, {"channels": 3, "feature_size": 2048})
    generator = Generator(settings.generator, shapes).eval()
    torch.save({"shared.weight": torch.ones(1000, 6)} | generator.state_dict(), tmp_path / "G.pth")
    torch.save({"itr": 1, "config": config}, tmp_path / "state_dict.pth")
    anyrank("import", tmp_path, "--out", run_dir)
    inputs = torch.randn(2, 20), None, torch.randn(2, 2048)
    assert torch.equal(load_generator(run_dir)(*inputs), generator(*inputs))


def test_the_furthest_copy_is_taken_unless_a_file_is_named(tmp_path):
    for ending, step in {"_best0": 3, "_copy0": 9, "_copy1": 5}.items():
        write_original(tmp_path / "theirs", "class32", ending=ending, step=step)
    assert "step 9" in anyrank("import", tmp_path / "theirs", "--out", tmp_path / "a").output
    assert (
        "step 3"
        in anyrank("import", tmp_path / "theirs/G_ema_best0.pth", "--out", tmp_path / "b").output
    )


def test_a_lone_generator_needs_its_config(run_dir, tmp_path):
    vector = Case("class32")
    torch.save(vector.G.state_dict(), tmp_path / "G_ema.pth")
    command = ["import", tmp_path, "--out", run_dir]
    assert "Add --config" in anyrank(*command, status=2).output
    (config := tmp_path / "c.json").write_text(json.dumps(CONFIGS["class32"] | {"G_ch": 8}))
    assert (
        "does not fit its config in linear.weight"
        in anyrank(*command, "--config", config, status=2).output
    )
    config.write_text(json.dumps(CONFIGS["class32"]))
    assert "there is no D" in anyrank(*command, "--config", config).output
    vector.expect("out.eval.G", load_generator(run_dir)(vector["in.z"], *vector.fake))


def test_a_constant_label_becomes_an_unconditional_model(train, run_dir, tmp_path):
    vector = write_original(tmp_path / "theirs", "class32", constant_conditioning=True)
    anyrank("import", tmp_path / "theirs", "--out", run_dir)
    inputs = vector["in.z"], torch.zeros(4, dtype=torch.int64)
    assert torch.equal(load_generator(run_dir)(*inputs), vector.G.eval()(*inputs))
    train("--steps=8", "--data", write_classes(tmp_path / "data", "ab"), trainer=BigGAN)


@pytest.mark.parametrize("file", ["state_dict", "G", "G_optim"])
def test_no_code_in_a_checkpoint_is_run(file, run_dir, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    write_original(tmp_path / "theirs", "class32")
    torch.save({"itr": Trap()}, tmp_path / f"theirs/{file}.pth")
    assert (
        f"{file}.pth" in anyrank("import", tmp_path / "theirs", "--out", run_dir, status=2).output
    )
    assert not (tmp_path / "sprung").exists()
    assert not run_dir.exists()


@pytest.mark.parametrize(
    ("trainer", "preset", "extra"),
    [
        (BigGAN, "imagenet-64", {}),
        (
            ICGAN,
            "imagenet-classes-64",
            {
                "instance_cond": True,
                "G_shared_feat": True,
                "shared_dim_feat": 512,
                "feature_augmentation": True,
            },
        ),
    ],
)
def test_a_published_json_config_equals_our_preset(train, trainer, preset, extra, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(PUBLISHED_64 | extra, indent="\t"))
    output = train("--config", config, "--dry-run", trainer=trainer)
    assert "data_root has no meaning here: use --data" in output
    assert "ddp_train has no meaning here." in output
    theirs = as_layer(parse(trainer.schema, json.JSONDecoder().raw_decode(output)[0]["config"], ""))
    ours = as_layer(validate(trainer.schema, trainer.presets().layer(preset)))
    differing = {key for key in ours if ours[key] != theirs[key]}
    assert differing <= {"save_every", "classes.temperature", "features.batch"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instance_cond": True}, "Use trainers.icgan"),
        ({"model": "SAGAN"}, "anyrank lacks"),
        ({"G_ch": "wide"}, "Make it a number"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(train, change, message, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(PUBLISHED_64 | change))
    assert message in train("--config", config, trainer=BigGAN, status=2)


def test_an_export_is_plain_whole_and_private(train, run_dir, tmp_path):
    data, export = write_classes(tmp_path / "secret", "ab"), tmp_path / "export"
    train("--preset=smoke", "--steps=4", "--batch=2", "--data", data, trainer=BigGAN)
    anyrank("export", run_dir, "--out", export)
    assert sorted(path.name for path in export.iterdir()) == [
        "config.json",
        "generator.safetensors",
    ]
    about = json.loads((export / "config.json").read_text())
    assert (about["data"]["classes"], about["step"]) == (["a", "b"], 4)
    assert "secret" not in json.dumps(about)
    weight = load_file(export / "generator.safetensors")["linear.weight"].clone()
    assert torch.equal(weight, tensors_of(run_dir)["G_ema.linear.weight"])
    before, generator = torch.get_rng_state(), load_generator(export)
    assert torch.equal(before, torch.get_rng_state())
    assert generator(torch.randn(2, generator.latent), torch.tensor([0, 1])).shape == (2, 3, 32, 32)
    for source in (run_dir, export):
        anyrank("sample", source, "--count", 2, "--out", tmp_path / f"of-{source.name}")
    np.testing.assert_equal(pictures_in(tmp_path / "of-run"), pictures_in(tmp_path / "of-export"))
    flip_bit(export / "generator.safetensors")
    assert "does not match its checksum" in anyrank("sample", export, status=2).output
    (export / "config.json").write_text(json.dumps(about | {"export_version": 2}))
    assert "Upgrade anyrank" in anyrank("sample", export, status=2).output
