"""What the `compile` setting does for a trainer, and where the compiled code is kept."""

import os

from common.compile.modules import Compiler
from common.compile.traced_phases import PhaseTracer
from common.data.cache.cache import cache_root
from common.errors import Refusal
from common.settings.run import RunSettings
from common.training.trainer import AnyTrainer


def require_repeatable(trainer: type[AnyTrainer], settings: RunSettings) -> None:
    if settings.compile and settings.deterministic and not trainer.is_traceable():
        raise Refusal(
            "compile cannot be combined with deterministic here: what torch.compile makes of a "
            "network depends on what that process has run before.",
            "Leave one of them out. A trainer that sets `traceable = True` may have both.",
        )


def compilers_for(
    trainer: AnyTrainer, settings: RunSettings
) -> tuple[Compiler | None, PhaseTracer | None]:
    """A script's networks are compiled as it tracks them."""
    if not settings.compile:
        return None, None
    keep_compiled_code()
    # Batch norm's collectives cannot be traced.
    if trainer.is_traceable() and not settings.sync_batch_norm:
        return None, PhaseTracer(trainer.trace_variant, settings.deterministic)
    return None if trainer.is_script else Compiler(trainer.methods_to_compile()), None


def keep_compiled_code() -> None:
    """torch keeps it in a node's temporary folder, which a requeued job seldom sees again."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "compiled")
