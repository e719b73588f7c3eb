"""Connects the features to the engine. A new one needs a line here, and none in the core."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from common.checks.hidden_state import HiddenState
from common.checks.inner_loop import InnerLoop
from common.checks.witness import Witnesses
from common.compile.modules import BlockCompiler, Method, ModuleCompiler, forward_methods
from common.compile.setup import GivenUp, govern_compiling, keep_compiled_code
from common.compile.traced_phases import PhaseTracer
from common.diagnostics.banner import introduce
from common.diagnostics.profiling import Profiling
from common.diagnostics.real_pictures import RealPictures
from common.diagnostics.replay import Replay
from common.diagnostics.spot_check import SpotChecks
from common.distributed.world import World
from common.engine.features import Features
from common.engine.hooks import Hook
from common.engine.plan import Plan
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.engine.strategy import Strategy
from common.nn.whole_batch import compute_whole
from common.runs.remote.bucket_mirror import BucketMirror
from common.runs.remote.folder import RemoteFolder
from common.runs.remote.mirror import Mirror
from common.runs.remote.node_mirror import NodeMirror
from common.runs.replay import REPLAY_VARIABLE, ReplayPlan
from common.sharding.sharding import Sharding, blocks_among
from common.step.runner import Runner


def mirrors_for(plan: Plan, world: World) -> list[Mirror]:
    folder, settings, mirrors = plan.folder, plan.settings, list[Mirror]()
    if isinstance(folder, RemoteFolder):
        mirrors.append(BucketMirror(folder, world, settings.disk_patience))
    if world.size > 1:
        mirrors.append(NodeMirror(folder, world, settings.rendezvous_timeout, bool(mirrors)))
    return mirrors


def features_for(
    session: Session,
    writer: RunWriter,
    sharding: Sharding,
    runner: Runner,
    own_hooks: Callable[[], Sequence[Hook]],
    variables: Mapping[str, object],
) -> Features:
    """`own_hooks` are those that only a trainer has, or only a script. So are `variables`."""
    strategy, folder = _strategy_for(session, sharding), writer.folder
    inner_loop = InnerLoop(session, variables)
    if plan_file := os.environ.get(REPLAY_VARIABLE):
        plan = ReplayPlan.model_validate_json(Path(plan_file).read_bytes())
        return Features(
            strategy, runner, [inner_loop, Replay(session, plan)], compute_whole, is_rehearsal=True
        )
    hooks = [
        inner_loop,
        Witnesses(session, writer),
        Profiling(session, folder.profiles),
        SpotChecks(session, writer),
        HiddenState(session),
        *([GivenUp(session)] if session.settings.deterministic else []),
        RealPictures(folder.real_pictures if session.world.is_main else None),
        *own_hooks(),
    ]
    introduce(session, folder.name, strategy.describe())
    return Features(strategy, runner, hooks, compute_whole)


def runner_for(
    session: Session,
    writer: RunWriter,
    methods: Callable[[], list[Method]],
    trace_variant: Callable[[], Hashable] | None = None,
) -> Runner:
    """A program that has a `trace_variant` is traced. Of any other, the `methods` are compiled."""
    settings = session.settings
    govern_compiling(settings)
    if not settings.compile:
        return Runner()
    keep_compiled_code()
    if blocks := blocks_among(session.state.names.modules.values()):
        return BlockCompiler(forward_methods(blocks))
    # Batch norm's collectives cannot be traced.
    if trace_variant and not settings.sync_batch_norm:
        return PhaseTracer(trace_variant, settings.deterministic, writer.folder.checkpoints)
    return ModuleCompiler(methods(), settings.deterministic)


def _strategy_for(session: Session, sharding: Sharding) -> Strategy:
    if not sharding.models:
        return Strategy()
    from common.sharding.strategy import Sharded  # FSDP2 takes a second to import.

    return Sharded(session, sharding.models)
