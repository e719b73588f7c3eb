"""What holds for all of torch.compile in a run, be it our call or the program's own.

Left alone, what it makes of a call depends on the calls that the process has seen before: a second
shape brings code for all shapes, tuned to that one, and a ninth is not compiled at all. With
--deterministic each shape gets code of its own, so it is the same on any rank and after a restart.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType
from typing import Any
from unittest import mock

from torch import Tensor

from common.data.cache.cache import cache_root
from common.distributed.activity import long_work
from common.engine.hooks import Hook
from common.engine.session import Session
from common.errors import Refusal
from common.settings.run import RunSettings
from common.torch_internals import has_default_compile_cache

# Of one function. The layers of one class count together.
_MOST_GRAPHS = 256
_BY_THE_COUNT_OF_CALLS = ("eager_then_compile", "aot_eager_then_compile", "eager_on_recompile")


class _Rules:
    """torch calls `begin` and `end` round each compilation."""

    def __init__(self) -> None:
        self.is_exact = False
        self._overruled: dict[str, object] = {}
        self._around = ExitStack()
        # The functions that have been compiled, by the compiler's number, and those since given up.
        self._compiled: dict[str, str] = {}
        self.given_up: set[str] = set()

    def adopt(self, is_exact: bool) -> None:
        from torch._dynamo import callback_handler, config, eval_frame

        self.is_exact = is_exact
        while self._overruled:
            setattr(config, *self._overruled.popitem())
        if is_exact and (stance := eval_frame._stance.stance) in _BY_THE_COUNT_OF_CALLS:
            raise Refusal(
                f'torch.compiler.set_stance("{stance}") cannot be combined with deterministic: '
                "what runs compiled would depend on what that process has run before.",
                "Leave one of them out.",
            )
        if self.begin not in callback_handler.start_callbacks:
            self._compiled, self.given_up = {}, set()
            callback_handler.register_start_callback(self.begin)
            callback_handler.register_end_callback(self.end)

    def begin(self, occasion: Any) -> None:
        keep_compiled_code()
        self._around.enter_context(long_work("compiling"))
        if self.is_exact:
            self._forbid_history()
            if occasion.callback_trigger.name == "DYNAMO":
                self._around.enter_context(self._watching(occasion.compile_id.rpartition("/")[0]))

    def end(self, *_: object) -> None:
        self._around.close()

    @contextmanager
    def _watching(self, number: str) -> Iterator[None]:
        """A function that one call's path makes torch give up runs eagerly for all calls after."""
        from torch._dynamo.convert_frame import register_bytecode_hook

        made: list[CodeType] = []
        with register_bytecode_hook(lambda code, _compiled: made.append(code)):
            yield
        if made:
            self._compiled[number] = f"{made[0].co_name}() in {made[0].co_filename}"
        elif number in self._compiled:
            self.given_up.add(self._compiled[number])

    def _forbid_history(self) -> None:
        """Each time anew, since the program, and `dynamic=True`, set these too."""
        from torch._dynamo import config
        from torch._dynamo.variables import builder
        from torch._inductor import config as inductor

        # torch reads these between compilations, so they stay.
        lasting = {
            "recompile_limit": max(config.recompile_limit, _MOST_GRAPHS),
            "accumulated_recompile_limit": max(
                config.recompile_limit, config.accumulated_recompile_limit, _MOST_GRAPHS
            ),
            "fail_on_recompile_limit_hit": True,
            "suppress_errors": False,
        }
        for name, value in lasting.items():
            self._overruled.setdefault(name, getattr(config, name))
            setattr(config, name, value)
        usual = builder.tensor_always_has_static_shape

        def is_static(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            """No setting overrules mark_dynamic()."""
            found, reason = usual(tensor, *args, **kwargs)
            return found or (isinstance(tensor, Tensor) and not tensor.is_nested), reason

        # Either keeps Inductor from choosing among kernels that round differently by timing them.
        untimed = {"deterministic": True} if hasattr(inductor, "deterministic") else _UNTUNED
        for patch in (
            config.patch(automatic_dynamic_shapes=False, assume_static_by_default=True),
            mock.patch.object(builder, "tensor_always_has_static_shape", is_static),
            inductor.patch(untimed),
        ):
            self._around.enter_context(patch)


_UNTUNED = dict.fromkeys(["max_autotune", "coordinate_descent_tuning", "shape_padding"], False)
_rules = _Rules()


class GivenUp(Hook):
    """Reports the one way left in which a process's past decides what runs compiled."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def before_report(self, is_last: bool) -> None:
        while _rules.given_up:
            self.session.note_omissions(
                f"torch.compile has given up on {_rules.given_up.pop()}, which ran compiled "
                "before, so its last bits depend on the number of processes and on restarts. "
                "Compile only the layers that it calls."
            )


def govern_compiling(settings: RunSettings) -> None:
    """Call this before the program's set-up, and again after: torch.compiler.reset() undoes it."""
    _rules.adopt(settings.deterministic)


def keep_compiled_code() -> None:
    """torch keeps it in a node's temporary folder, which a requeued job seldom sees again."""
    if has_default_compile_cache():
        with suppress(OSError):  # A program must still compile where the cache cannot be written.
            (folder := cache_root() / "compiled").mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                # Triton's cache would follow, but nodes that fill it at once crash on NFS.
                local = os.path.join(tempfile.gettempdir(), f"triton-{os.getuid()}")
                os.environ.setdefault("TRITON_CACHE_DIR", local)
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
