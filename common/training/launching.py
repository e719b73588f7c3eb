"""A Trainer's way through the engine. A script's `Run` makes the same calls."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from common.compile.setup import govern_compiling
from common.data.data_loaders import allow_distributed_samplers, training_data
from common.data.dataset import Dataset
from common.diagnostics.lint import TrainerLint
from common.distributed.activity import long_work, watched_work
from common.engine.attempt import Attempt
from common.engine.features import Features
from common.engine.plan import Plan
from common.engine.program import Definition, Program
from common.engine.run_writer import RunWriter
from common.engine.start import Start
from common.errors import Refusal
from common.extras import import_quickly
from common.nn.kernels import configure_kernels
from common.settings.flags import Request
from common.settings.run import RunSettings
from common.sharding.sharding import Sharding
from common.state.generators import is_generator
from common.state.state import State
from common.step.seeds import reseed, seeded
from common.training import wiring
from common.training.arguments import digests_of_code
from common.training.discovery import module_of
from common.training.fine_tuning import source_for, take_from
from common.training.trainer import AnyTrainer


class _Halt(BaseException):
    """It leaves a step, past any `except Exception` of the trainer's."""


def _halt() -> NoReturn:
    raise _Halt


def launch(kind: type[AnyTrainer], request: Request) -> int:
    attempt = Attempt(wiring.mirrors_for)
    try:
        built = BuiltTrainer(kind, attempt.start(lambda: plan_for(kind, request)))
        loop = attempt.begin(built.session, built.features)
        with suppress(_Halt):
            while step := loop.next_step():
                built.trainer.step(step)
                loop.finish_step()
        outcome = attempt.finish(loop.conclude())
    except (Exception, SystemExit) as error:
        return attempt.end_with(error)
    return attempt.leave_world(outcome)


def plan_for(kind: type[AnyTrainer], request: Request) -> Plan:
    if not (hasattr(kind, "name") and hasattr(kind, "schema")):
        raise Refusal(
            f"{kind.__name__} does not say what it is called, or which settings it has.",
            'Give the class `name = "..."` and `schema = ` a subclass of RunSettings.',
        )
    steps = (kind.translate_config, kind.complete_settings)
    return Plan(Definition(kind.name, kind.schema, kind.presets(), *steps), request)


class BuiltTrainer:
    """Opens a trainer's data, builds it and restores it. Make one on every rank."""

    def __init__(self, kind: type[AnyTrainer], start: Start) -> None:
        self._start, world, settings = start, start.world, start.resolved.given
        self._source = source_for(start, kind.original_weights)
        self._sharding = Sharding(world, start.resolved.settings)
        # Every optimiser imports torch's compiler, which takes a while on a busy file system.
        with long_work("choosing kernels"):
            import_quickly("torch._dynamo")
            govern_compiling(start.resolved.settings)
            configure_kernels(start.resolved.settings, world)
        if settings.scores.every:
            # This comes before the data, whose preparation may take hours.
            with watched_work("looking for what scoring needs"):
                world.on_main(lambda: kind.check_scoring(settings))
        allow_distributed_samplers()
        # Seeded, so that a random split is the same on every rank and after every restart.
        with watched_work("preparing data"), seeded(world.device, settings.seed, "opening data"):
            data = world.together(
                lambda: training_data(kind.open_data(settings, world), settings, world)
            )
        with watched_work("building and loading the networks"):
            self.trainer, state = world.together(lambda: self._build(kind, data))
            origin: Path | None = self._source and self._source.origin.absolute()
            self.session = start.session(_program_of(self.trainer, settings), state, origin)
        self._source = self._score = None
        if settings.scores.every:
            with watched_work("preparing to score"):
                self._score = world.together(lambda: self.trainer.scorer(world))

    def features(self, writer: RunWriter) -> Features:
        trainer, session = self.trainer, self.session
        variant = trainer.trace_variant if trainer.is_traceable() else None
        runner = wiring.runner_for(session, writer, trainer.methods_to_compile, variant)
        scope = vars(sys.modules.get(type(trainer).__module__, sys))
        variables = {"self": trainer} | {k: v for k, v in scope.items() if is_generator(v)}
        features = wiring.features_for(
            session,
            writer,
            self._sharding,
            runner,
            lambda: [TrainerLint(session, trainer)],
            variables,
        )
        return replace(features, score=self._score)

    def _build(self, kind: type[AnyTrainer], data: Dataset) -> tuple[AnyTrainer, State]:
        start, sharding, device = self._start, self._sharding, self._start.world.device
        start.require_usable(data)
        reseed(device, start.resolved.settings.seed, "initial state")
        with sharding.for_trainers():
            trainer = kind(start.resolved.given, data, device)
        save_frozen = start.resolved.settings.save_frozen
        state = State(trainer, trainer.state(), device, save_frozen, sharding.digest_of)
        trainer.check_parts()
        sharding.require_usable(state.names)
        start.restore(state, list(state.parts))
        if self._source:
            source = self._source if sharding.models else self._source.in_memory()
            take_from(state, trainer.fit_weights(source.offered_to(state)), source.origin)
        if not start.checkpoint:
            trainer.begin()
        return trainer, state


def _program_of(trainer: AnyTrainer, settings: RunSettings) -> Program:
    module = module_of(type(trainer))
    flags = "" if module.startswith("trainers.") else f" --trainer {module}"
    return Program(
        *(trainer.name, settings, trainer.data, trainer.state),
        batches_per_step=trainer.batches_per_step,
        autocasts=trainer.autocasts,
        shows_kimg=trainer.shows_kimg,
        preview=trainer.preview,
        code=digests_of_code(),
        halt=_halt,
        flags_to_sample=flags if trainer.can_sample() else None,
    )
