"""Importing and fine-tuning the StyleGAN2 family's .pkl files."""

import os
import pkgutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml

from common.training.fine_tuning import weights_to_start_from
from tests.support.commands import anyrank
from tests.support.pictures import pictures_in, write_classes
from tests.support.runs import checkpoint, lines_of, tensors_of
from tests.support.snapshots import (
    PLAIN,
    Identity,
    Persistent,
    TensorFlowNetwork,
    plain,
    write_snapshot,
)
from tests.support.threads import on_ranks
from tests.support.vectors import Vector
from trainers import TRAINERS, load_generator
from trainers.insgen.heads import Head

FAMILY = ["stylegan2", "insgen", "diffusion_gan", "diffusion_insgen"]
LIKE_PLAIN = [
    *("--preset", "smoke", "--set", "conditional=false", "--set", "data.channels=3"),
    "--set=generator={channel_base: 256, channel_max: 24, latent: 24, w_width: 32}",
    *("--set", "generator.mapping_layers=8"),
    "--set=discriminator={channel_base: 256, channel_max: 24}",
]


def with_heads(contents, wrap=lambda head: head):
    weights = Vector("stylegan2/insgen_head").under("Head.")
    head = Head(24)
    head.load_state_dict(weights, strict=False)
    queue = {key: weights[key] for key in ("queue", "queue_ptr")}
    stored = wrap(Persistent(queue, modules=dict(head.named_children())))
    return contents | {"D_ema": contents["D"], "DHead": stored, "GHead": stored}


def with_diffusion(contents, entry="diffusion"):
    arguments = {"t_min": 10, "t_max": 300, "ts_dist": "uniform", "noise_std": 0.04, "aug": "no"}
    chain = Persistent({}, arguments, modules={"aug": Identity()}, t_epl=np.zeros(64, int), p=0.0)
    D = Persistent(Vector("stylegan2/diffusion_D").under("D."), contents["D"].state["_init_kwargs"])
    counters = {"cur_nimg": torch.LongTensor([6400]), "cur_p": torch.FloatTensor([0.5])}
    progress = counters | {"pl_mean": torch.tensor(0.125), "best_fid": np.float64(9.5)}
    rest = {key: value for key, value in contents.items() if key != "augment_pipe"}
    return rest | {"D": D, entry: chain, "progress": progress}


def in_ddp(head):
    """The state of a real wrapper, whose private classes differ between torch's releases."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        state = wrapper.__getstate__() | {"_modules": {"module": head}}
    finally:
        dist.destroy_process_group()

    class Wrapped:
        def __reduce__(self):
            return type(wrapper), (), state

    return Wrapped()


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def imported(tmp_path, contents, name="network-snapshot-000064.pkl", status=0):
    path = write_snapshot(tmp_path / "theirs" / name, contents)
    return anyrank("import", path, "--out", tmp_path / "run", status=status).output


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_an_imported_generator_gives_the_originals_pictures(tmp_path, run_dir):
    assert "step 1000 as a stylegan2 run" in imported(tmp_path, plain())
    PLAIN.expect("out.img", load_generator(run_dir)(PLAIN["in.z"]))
    assert config_of(run_dir)["augment"] == "bg"
    assert tensors_of(run_dir)["strength.p"] == 0.25
    anyrank("export", run_dir, "--out", tmp_path / "export")
    PLAIN.expect("out.img", load_generator(tmp_path / "export")(PLAIN["in.z"]))


def test_a_seed_gives_the_originals_latent(tmp_path, run_dir):
    imported(tmp_path, plain())
    anyrank("sample", run_dir, "--seed", 84, "--count", 2, "--out", tmp_path / "out")
    z = torch.from_numpy(np.random.RandomState(85).randn(1, 24)).float()
    theirs = (load_generator(run_dir)(z)[0] * 127.5 + 128).clamp(0, 255).byte()
    ours = pictures_in(tmp_path / "out")["seed0085.png"]
    assert np.abs(ours.astype(int) - theirs.permute(1, 2, 0).numpy()).max() <= 1


def test_a_conditional_snapshot_from_its_folder(tmp_path, run_dir):
    vector, widths = Vector("stylegan2/cond32_cifar"), {"channel_base": 384, "channel_max": 20}
    write_snapshot(tmp_path / "theirs/network-snapshot-000000.pkl", plain())
    newest = plain(vector, 10, 2, widths, architecture="orig")
    write_snapshot(tmp_path / "theirs/network-snapshot-000200.pkl", newest)
    anyrank("import", tmp_path / "theirs", "--out", run_dir)
    vector.expect("out.img", load_generator(run_dir)(vector["in.z"], vector["in.c"].argmax(1)))


@pytest.mark.parametrize("name", FAMILY)
def test_each_projects_snapshot_continues_training(name, tmp_path, run_dir, train):
    contents = {
        "stylegan2": plain,
        "insgen": lambda: with_heads(plain()),
        "diffusion_gan": lambda: with_diffusion(plain()),
        "diffusion_insgen": lambda: with_heads(with_diffusion(plain(), "augment_pipe"), in_ddp),
    }[name]()
    assert f"as a {name} run" in imported(tmp_path, contents)
    state, step = tensors_of(run_dir), int(checkpoint(run_dir).name[5:])
    if "insgen" in name:
        head = Vector("stylegan2/insgen_head")
        head.expect("Head.queue", state["fake_queue.keys"])
        head.expect("Head.momentum_mlp.2.bias", state["DHead.momentum_mlp.2.bias"])
    if "diffusion" in name:
        assert (step, state["chain.length"], state["path_length.mean"]) == (100, 155, 0.125)
        assert config_of(run_dir)["chain"]["noise"] == 0.04
    data = write_classes(tmp_path / "data", ["all"])
    flags = ["--data", data, "--steps", step + 1, "--batch", 4, "--micro-batch", 4]
    train(*flags, trainer=pkgutil.resolve_name(TRAINERS[name]))
    assert lines_of(run_dir)[-1]["p"] == (0.5 if "diffusion" in name else 0.25)


@pytest.mark.parametrize("name", FAMILY)
def test_every_variant_starts_from_a_plain_snapshot(name, tmp_path, run_dir, train):
    path = write_snapshot(tmp_path / "ffhq.pkl", plain())
    still = "--set=g_optimizer.lr=1e-9", "--set=d_optimizer.lr=1e-9"
    flags = [*LIKE_PLAIN, *still, "--init-from", path, "--steps", 1]
    output = train(*flags, trainer=pkgutil.resolve_name(TRAINERS[name]))
    state = tensors_of(run_dir)
    for part in ("G", "G_ema"):
        PLAIN.expect("G.synthesis.b8.conv0.weight", state[f"{part}.synthesis.b8.conv0.weight"])
    for part in ("D", "D_ema")[: 1 + ("insgen" in name)]:
        PLAIN.expect("D.b16.conv1.weight", state[f"{part}.b16.conv1.weight"])
    assert state["strength.p"] == 0.4
    assert ("D.b4.out.weight ([1, 24] -> [24, 24])" in output) == ("diffusion" in name)
    assert "Only" not in output


def test_a_mapping_of_another_depth_gets_a_warning(tmp_path, train):
    path, trainer = (
        write_snapshot(tmp_path / "a.pkl", plain()),
        pkgutil.resolve_name(TRAINERS["stylegan2"]),
    )
    flags = [*LIKE_PLAIN, "--set=generator.mapping_layers=2", "--init-from", path, "--steps=1"]
    assert "--set generator.mapping_layers=8 keeps it" in train(*flags, trainer=trainer)


def test_a_file_converted_from_tensorflow_is_imported(tmp_path):
    unused = {"num_layers": 0, "lr_multiplier": 0.1}
    contents = plain(mapping_kwargs=unused, epilogue_kwargs={"mbstd_group_size": None})
    assert "as a stylegan2 run" in imported(tmp_path, contents | {"augment_pipe": None})


def test_a_snapshot_that_only_rank_0_sees_reaches_the_others(tmp_path):
    path, trainer = (
        write_snapshot(tmp_path / "0.pkl", plain()),
        pkgutil.resolve_name(TRAINERS["stylegan2"]),
    )

    def start(world):
        source = weights_to_start_from(
            trainer.original_weights, path.with_stem(str(world.rank)), world
        )
        torch.testing.assert_close(source.tensors, trainer.original_weights(path), rtol=0, atol=0)

    on_ranks(2, start)


def test_a_snapshot_that_hardly_fits_gets_a_warning(tmp_path, train):
    path = write_snapshot(tmp_path / "ffhq.pkl", plain())
    trainer = pkgutil.resolve_name(TRAINERS["stylegan2"])
    assert "Is this the preset" in train("--init-from", path, "--steps", 1, trainer=trainer)


def test_any_other_global_is_refused_by_name_and_not_called(tmp_path, run_dir):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "posix.mkdir" in imported(tmp_path, plain() | {"extra": MakesAFolder()}, status=2)
    assert not (tmp_path / "made").exists()
    assert not run_dir.exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: (TensorFlowNetwork(),) * 3, "legacy.py"),
        (lambda: [1, 2, 3], "not laid out like a network snapshot"),
        (lambda: {"G": Persistent({})}, "not laid out like a network snapshot"),
        (lambda: plain(block_kwargs={"activation": "relu"}), "D's activation is relu"),
        (lambda: plain(architecture="orig"), "skip.weight is extra"),
    ],
)
def test_what_cannot_be_imported_is_explained(tmp_path, contents, message):
    assert message in imported(tmp_path, contents(), status=2)


def test_a_cut_off_snapshot_is_refused(tmp_path, run_dir):
    path = write_snapshot(tmp_path / "cut.pkl", plain())
    path.write_bytes(path.read_bytes()[:50_000])
    assert "Check that it is whole" in anyrank("import", path, "--out", run_dir, status=2).output
