"""What the `compile` setting allows, and where the compiled code is kept."""

import os
import tempfile

from common.data.cache.cache import cache_root
from common.errors import Refusal
from common.settings.run import RunSettings
from common.torch_internals import has_default_compile_cache


def require_repeatable(is_traceable: bool, settings: RunSettings) -> None:
    if settings.compile and settings.deterministic and not is_traceable:
        raise Refusal(
            "compile cannot be combined with deterministic here: what torch.compile makes of a "
            "network depends on what that process has run before.",
            "Leave one of them out. A trainer that sets `traceable = True` may have both.",
        )


def keep_compiled_code() -> None:
    """torch keeps it in a node's temporary folder, which a requeued job seldom sees again."""
    if has_default_compile_cache():
        # Triton's cache would follow, but nodes that fill it at once crash on NFS.
        local = os.path.join(tempfile.gettempdir(), f"triton-{os.getuid()}")
        os.environ.setdefault("TRITON_CACHE_DIR", local)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "compiled")
