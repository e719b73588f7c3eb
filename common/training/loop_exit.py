"""Telling a `break` out of a script's loop from an exception, which a generator sees alike.

Python tells an iterator nothing, so this looks at the script's frames. `run.finish()` needs none
of it. This file imports nothing of ours, so that its tests can run it on any Python.
"""

import ast
import dis
import gc
import inspect
import linecache
import sys
import traceback
from contextlib import suppress
from enum import Enum, auto
from types import CodeType, FrameType, TracebackType

# The instructions at which a loop lets go of its iterator: at a break or a return, or when a
# wrapper such as islice has run out.
_LETTING_GO = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")
_SUSPENDED = ("YIELD_VALUE", "YIELD_FROM", "RESUME", "LOAD_CONST")


class LoopExit(Enum):
    BREAK = auto()
    # A wrapper has come to its end: islice, or a generator that may have caught an exception.
    RAN_OUT = auto()
    EXCEPTION = auto()
    UNKNOWN = auto()


def loop_exit_kind(own_frames: int) -> LoopExit:
    """Call this while a generator is being closed, `own_frames` calls from it, counting that."""
    frame = sys._getframe(own_frames).f_back
    while frame:
        now, raised_at = _instruction(frame), _where_it_raised(frame)
        if now in _LETTING_GO and frame.f_lasti not in raised_at:
            return LoopExit.RAN_OUT if now == "FOR_ITER" else LoopExit.BREAK
        # A wrapper such as tqdm's is itself being closed, so that it raises only at its yield.
        origins = {_instruction(frame, offset) for offset in raised_at} or {now}
        if not (_is_generator(frame) and origins <= {*_SUSPENDED}):
            return LoopExit.EXCEPTION if raised_at else LoopExit.UNKNOWN
        frame = frame.f_back
    return LoopExit.UNKNOWN


def is_begun_by_a_for() -> bool:
    """Call this from `__iter__`. A call such as enumerate() leaves the iterator to a variable."""
    return _instruction(sys._getframe(2)) == "GET_ITER"


class Consumer:
    """The frame that takes the steps from an iterator which a variable may hold."""

    def __init__(self) -> None:
        frame = sys._getframe(2)
        # Their frames are not kept, since that could keep the iterator open.
        self._generators: list[tuple[CodeType, int]] = []
        while _is_generator(frame) and frame.f_back:
            self._generators.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        self._frame, self._line = frame, frame.f_lineno
        self._is_a_for = _instruction(frame) == "FOR_ITER"

    @property
    def is_behind_generators(self) -> bool:
        return bool(self._generators)

    def has_raised(self) -> bool:
        """Whether an exception from the loop has ended it."""
        if self._is_running() or _instruction(self._frame).startswith("RETURN"):
            return False
        # An exception from the loop passes the lines of a `finally` too.
        has_handlers = any(isinstance(node, ast.Try) for node in self._around_the_loop())
        return has_handlers or not self._is_past_the_loop()

    def has_left_the_loop(self) -> bool:
        return self._is_past_the_loop() or (self._is_a_for and not self._is_running())

    def may_have_caught(self) -> bool:
        """Whether an exception could have left the loop and gone no further."""
        statements = self._around_the_loop()
        is_plain = self._is_a_for and statements and not any(map(_catches, statements))
        return not is_plain or self.has_a_generator_that_catches()

    def has_a_generator_that_catches(self) -> bool:
        return any(_catches(node) for place in self._generators for node in _around(*place))

    def _is_past_the_loop(self) -> bool:
        loops = [node for node in self._around_the_loop() if isinstance(node, ast.For)]
        end = loops[-1].end_lineno if loops and self._is_a_for else None
        return end is not None and (self._frame.f_lineno or 0) > end

    def _is_running(self) -> bool:
        return any(frame is self._frame for frame, _ in traceback.walk_stack(sys._getframe()))

    def _around_the_loop(self) -> list[ast.stmt]:
        return _around(self._frame.f_code, self._line)


def _around(code: CodeType, line: int) -> list[ast.stmt]:
    """The statements that hold this line, outermost first. Empty without the source."""
    nodes: list[ast.AST] = []
    with suppress(SyntaxError):
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))))
    return [
        node
        for node in nodes
        if isinstance(node, ast.stmt)
        and code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0)
    ]


def _catches(statement: ast.stmt) -> bool:
    contexts = statement.items if isinstance(statement, ast.With) else []
    return bool(getattr(statement, "handlers", None)) or "suppress" in str(
        [*map(ast.dump, contexts)]
    )


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _instruction(frame: FrameType, offset: int | None = None) -> str:
    so_far = frame.f_code.co_code[: (frame.f_lasti if offset is None else offset) + 1]
    # The place may be that of a cache entry, which follows its instruction.
    return next((dis.opname[code] for code in reversed(so_far[::2]) if code), "")


def _where_it_raised(frame: FrameType) -> set[int]:
    """An exception that is under way is hidden from a finaliser, but its traceback is not."""
    return {held.tb_lasti for held in gc.get_referrers(frame) if isinstance(held, TracebackType)}
