"""Each value of each switch and each list of choices changes what a step computes."""

import hashlib
import pkgutil
from typing import Literal, get_args, get_origin

import pytest
from pydantic import field_validator

from anyrank import RunSettings, Section
from anyrank.pictures import PictureSettings
from common.settings import layers
from common.settings.schema import settings_of
from tests.support.runs import tensors_of
from trainers import TRAINERS
from trainers.biggan.trainer import BigGAN
from trainers.stylegan2.trainer import StyleGAN2

# They need a download, a GPU or a compiler, or have tests of their own.
ELSEWHERE = ("features.network", "features.extractor", "features.kind", "perceptual.", "scores.")
WITH = {
    "discriminator.architecture": "discriminator.width=16",
    "generator.norm": "generator.norm_groups=1",
}
WITH |= {
    "generator.shared_embedding": "generator.hierarchical=false",
    "generator.architecture": "generator.width=16",
}


def choices():
    """A variant tries only what its base lacks."""
    seen = {(s.key, s.info.description) for s in settings_of(RunSettings)}
    for name, path in TRAINERS.items():
        trainer = pkgutil.resolve_name(path)
        smoke = layers.as_layer(layers.validate(trainer.schema, trainer.presets().layer("smoke")))
        for setting in settings_of(trainer.schema):
            kind, identity = setting.info.annotation, (setting.key, setting.info.description)
            values = (
                (True, False) if kind is bool else get_args(kind) * (get_origin(kind) is Literal)
            )
            if identity not in seen and not setting.key.startswith(ELSEWHERE):
                yield from ((name, setting.key, v) for v in values if v != smoke[setting.key])
            seen.add(identity)


# These must change nothing in a first step on the bundled data.
WITHOUT_EFFECT = (
    # They say how files are read, and the bundled data is square, grey and opaque.
    *("data.fit=", "data.filter=", "data.background=", "data.skip_unreadable=", "data.cache="),
    *("data.channels=1", "data.decimal=", "data.reader_version="),
    "classes.fake=",  # Its classes are of one size.
    "growth.fade_discriminator=",  # Nothing has grown yet.
    *("ema.use=", "sampling.", "ppl."),  # They are for sampling and scoring.
)
USUAL = {}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key", "value"), list(choices()))
def test_a_choice_changes_the_state_if_it_is_meant_to(name, key, value, train, tmp_path):
    def state_after(folder, *more):
        trainer = pkgutil.resolve_name(TRAINERS[name])
        train(*flags, *more, trainer=trainer, run_dir=tmp_path / folder)
        tensors = tensors_of(tmp_path / folder).items()
        assert all(tensor.isfinite().all() for _, tensor in tensors)
        return {k: hashlib.sha256(tensor.numpy().tobytes()).digest() for k, tensor in tensors}

    name = "stylegan2" if (key, value) == ("data.channels", 4) else name
    flags = ["--preset=smoke", "--deterministic", "--set=scores.every=0"]
    flags.append("--steps=2" if key.startswith("strength") else "--steps=1")
    if name == "biggan" and key in WITH:
        flags.append(f"--set={WITH[key]}")
    if (name, *flags) not in USUAL:
        USUAL[(name, *flags)] = state_after("usual")
    is_same = state_after("chosen", f"--set={key}={value}") == USUAL[(name, *flags)]
    assert is_same == f"{key}={value}".startswith(WITHOUT_EFFECT)


def test_a_fixed_strength_needs_no_p(train):
    flags = ["--preset=quickstart", "--steps=1", "--batch=4", "--micro-batch=4"]
    trainer = pkgutil.resolve_name(TRAINERS["stylegan2"])
    assert "p 0" in train(*flags, "--set=strength.control=fixed", trainer=trainer)


def test_defaults_are_converted_as_given_values_are_but_never_refused():
    class Own(Section):
        rate: float = 1
        sizes: tuple[float, ...] = (1, 2)
        count: int = None

        @field_validator("count")
        @classmethod
        def _halve(cls, value):
            return value // 2

    assert repr(Own()) == "Own(rate=1.0, sizes=(1.0, 2.0), count=None)"


def test_a_programs_own_settings_may_have_the_names_of_later_ones(train, tmp_path):
    class Data(PictureSettings):
        aspect: float = 1.5
        size: int = 3

    class OfStyle(StyleGAN2.schema):
        data: Data = Data()
        ppl: float = 2.0

    class OfBig(BigGAN.schema):
        exp_name: str = ""
        latent_limit: str = "none"

    (tmp_path / "own.yaml").write_text("exp_name: first")
    scores = "--set=scores={every: 1, extractor: pixels, size: 2, count: 4, reference_count: 4}"
    for base, schema, flags in (
        (StyleGAN2, OfStyle, []),
        (BigGAN, OfBig, ["--config", tmp_path / "own.yaml"]),
    ):
        own = type("Own", (base,), {"schema": schema, "presets": base.presets})
        output = train(
            "--preset=smoke", "--steps=1", scores, *flags, trainer=own, run_dir=tmp_path / base.name
        )
        assert "fd_pixels" in output
