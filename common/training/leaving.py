"""Telling a `break` out of a loop from an exception, which a generator sees alike."""

import dis
import gc
import inspect
import sys
from types import FrameType, TracebackType

# The instructions at which a loop lets go of its iterator: at a break or a return, or when a
# wrapper such as islice has run out.
_LETTING_GO = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")


def loop_was_left_on_purpose() -> bool:
    """Call this while a generator is being closed. In any doubt it is False."""
    frame: FrameType | None = sys._getframe(1)
    # Past the generator itself, and wrappers such as tqdm's.
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    if frame is None:
        return False
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    if instruction != "FOR_ITER":
        return instruction in _LETTING_GO
    # Of those, only this one can also raise.
    tracebacks = (held for held in gc.get_referrers(frame) if isinstance(held, TracebackType))
    return all(traceback.tb_lasti != frame.f_lasti for traceback in tracebacks)
