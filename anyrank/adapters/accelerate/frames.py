"""Where a script stands in its loops, and its variables there.

An unchanged script can tell anyrank nothing, so its frames are read, and written as pdb does.
"""

import ast
import builtins
import ctypes
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from anyrank.adapters.accelerate import reading
from anyrank.adapters.accelerate.reading import Loop
from anyrank.adapters.keeping import is_number

_NOT_THE_SCRIPTS = ("anyrank", "accelerate", "tqdm", "contextlib", "torch")
_BELOW_THE_SCRIPT = ("runpy", "multiprocessing")


class Frame:
    """One of the script's, with the loops in it that began after `prepare`."""

    def __init__(self, frame: FrameType, loops: list[Loop]) -> None:
        self._frame, self.loops, self.line = frame, loops, frame.f_lineno
        self.name = _name_of(frame)

    def key_of(self, loop: ast.For) -> tuple[str, str]:
        return self.name, reading.label_of(self._frame.f_code, loop)

    def read(self, expressions: Iterable[str]) -> dict[str, Any]:
        found = {}
        with self._locals() as scope:
            for text in expressions:
                with suppress(Exception):  # It may not be set yet.
                    found[text] = eval(_compiled(text, "eval"), self._frame.f_globals, scope)
        return found

    def write(self, values: Mapping[str, Any]) -> None:
        frame, code = self._frame, self._frame.f_code
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        with self._locals() as scope:
            for text, value in values.items():
                if text.isidentifier():
                    (scope if text in own else frame.f_globals)[text] = value
                    continue
                with suppress(Exception):  # What holds it may not be made yet.
                    exec(
                        _compiled(f"{text} = __new", "exec"),
                        frame.f_globals,
                        {**scope, "__new": value},
                    )
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def variables(self) -> dict[str, Any]:
        with self._locals() as scope:
            return {**scope, **{k: v for k, v in self._frame.f_globals.items() if k not in scope}}

    @contextmanager
    def _locals(self) -> Iterator[Any]:
        scope = self._frame.f_locals
        yield scope
        if sys.version_info < (3, 13) and self._frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            scope.clear()  # This copy would keep the last pass's tensors alive.


def scripts_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (package := _package_of(frame)) not in _BELOW_THE_SCRIPT:
        if package not in _NOT_THE_SCRIPTS:
            yield frame
        frame = frame.f_back


def loops_now() -> set[Loop]:
    return {loop for f in scripts_frames() for loop in reading.loops_around(f.f_code, f.f_lineno)}


class Place:
    """Of a call for a batch. Loops round `prepare`, as over folds, are no part of the run."""

    def __init__(self, around_prepare: set[Loop]) -> None:
        self.frames: list[Frame] = []
        is_wrapped = False
        for frame in scripts_frames():
            loops = reading.loops_around(frame.f_code, frame.f_lineno)
            loops = [loop for loop in loops if loop not in around_prepare]
            if self.frames or (loops and not frame.f_code.co_flags & inspect.CO_GENERATOR):
                self.frames.append(Frame(frame, loops))
            else:
                is_wrapped = True
        self.loop = self.frames[0].loops[-1] if self.frames else None
        self.is_a_for = bool(self.loop and reading.is_in_the_header(self.loop, self.frames[0].line))
        self.outer = [(f, o) for f in self.frames for o in reversed(f.loops) if o is not self.loop]
        # Whether the script has code of its own for the loader's end.
        self.has_epochs = bool(self.outer) or (self.is_a_for and not is_wrapped)
        self.epochs = {
            frame.key_of(loop): frame.read([target]).get(target)
            for frame, loop in self.outer
            if isinstance(loop, ast.For) and (target := ast.unparse(loop.target))
        }

    def live(self) -> dict[tuple[str, str], Any]:
        """The plain ones among all variables that the loops change, by frame and name."""
        found = {}
        for frame in (frame for frame in self.frames if frame.loops):
            counters = {label.rstrip("'") for name, label in self.epochs if name == frame.name}
            for text, value in frame.read(_changed_in(frame.loops[0])).items():
                if hasattr(type(value), "format_meter"):
                    found[frame.name, f"{text}.n"] = value.n  # A progress bar.
                elif _is_plain(value) and text not in counters:
                    found[frame.name, text] = value
        return found

    def values(self) -> dict[tuple[str, str], Any]:
        return {key: copied(value) for key, value in self.live().items()}

    def restore(self, values: Mapping[tuple[str, str], Any]) -> None:
        for frame in self.frames:
            frame.write({text: copied(v) for (of, text), v in values.items() if of == frame.name})

    def may_be_last(self) -> bool:
        """False only if another epoch surely follows this one."""
        if not (self.outer and self.loop):
            return True
        frame, loop = self.outer[0]
        if reading.may_be_left_early(loop, self.loop):
            return True
        if isinstance(loop, ast.While):
            late = {*_changed_in(loop)} - {*_changed_in(self.loop)}
            test = ast.unparse(loop.test)
            return bool(reading.names_in(loop.test) & late) or not frame.read([test]).get(test)
        for text in map(ast.unparse, reading.calls_in([loop.iter], "range")):
            if isinstance(numbers := frame.read([text]).get(text), range):
                return self.epochs[frame.key_of(loop)] not in numbers[:-1]
        return True


class EpochRanges:
    """Until it is closed, the range() of each loop over epochs begins at the saved one."""

    def __init__(self, epochs: Mapping[tuple[str, str], Any]) -> None:
        self._epochs = epochs
        modules = {name.partition(":")[0] for name, _ in epochs} & sys.modules.keys()
        self._scopes = [s for name in modules if "range" not in (s := vars(sys.modules[name]))]
        for scope in self._scopes:
            scope["range"] = self._range

    def close(self) -> None:
        while self._scopes:
            del self._scopes.pop()["range"]

    def _range(self, *bounds: int) -> range:
        frame, numbers = sys._getframe(1), builtins.range(*bounds)
        for loop in reading.loops_around(frame.f_code, frame.f_lineno)[-1:]:
            if isinstance(loop, ast.For) and reading.is_in_the_header(loop, frame.f_lineno):
                saved = self._epochs.get(Frame(frame, []).key_of(loop))
                if isinstance(saved, int):
                    # Also if the script's own checkpoint is past it: that epoch's end may be due.
                    return builtins.range(saved, numbers.stop, numbers.step)
        return numbers


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return all(type(item) is not list and _is_plain(item) for item in value)
    return (
        is_number(value) or type(value) in (bool, str) or (type(value) is Tensor and not value.ndim)
    )


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_changed_in = cache(reading.variables_changed_in)


@cache
def _compiled(text: str, mode: str) -> CodeType:
    return compile(text, "<anyrank>", mode)
