"""Stops a process and its descendants at each call with a path, and gives it the overlay's path.

This needs only ptrace and seccomp, which Linux has had since 4.8 in this form, and no privileges.
Without its tracer a process cannot open anything, so no failure here reaches a real file.
"""

import ctypes
import errno
import os
import platform
import signal
import struct
from contextlib import suppress

from launch.sandbox.overlay import READING, Overlay
from launch.sandbox.syscalls import ABSENT, PROCESSORS, PathUse, Processor, calls_on

_CONT, _SYSCALL, _GETREGSET, _SETREGSET, _SEIZE, _LISTEN = 7, 24, 0x4204, 0x4205, 0x4206, 0x4208
# Mark stops at system calls; follow forks, threads and exec; obey seccomp; kill all at our exit.
_OPTIONS = 0x1F | 0x80 | 0x100000
_EXEC_EVENT, _SECCOMP_EVENT, _STOP_EVENT = 4, 7, 128
_AFTER_A_CALL = signal.SIGTRAP | 0x80
_ALL_CHILDREN, _AT_FDCWD = 0x40000000, -100
_LONGEST_PATH, _RED_ZONE, _BAD_ADDRESS = 4096, 128, 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = _libc.prctl.argtypes = [ctypes.c_long] * 4


def this_processor() -> Processor:
    if platform.machine() not in PROCESSORS:
        raise OSError(errno.ENOSYS, f"{platform.machine()} is not supported")
    return PROCESSORS[platform.machine()]


def attach(pid: int) -> None:
    _checked(_libc.ptrace(_SEIZE, pid, 0, _OPTIONS))


def stop_at_paths() -> None:
    """In the traced process: install the seccomp filter, which its descendants inherit."""

    def load(offset: int) -> bytes:
        return struct.pack("HBBI", 0x20, 0, 0, offset)

    def give(verdict: int) -> bytes:
        return struct.pack("HBBI", 0x06, 0, 0, verdict)

    def give_if(test: int, value: int, verdict: int, holds: bool = True) -> bytes:
        return struct.pack("HBBI", test, not holds, holds, value) + give(verdict)

    processor, equals, reaches = this_processor(), 0x15, 0x35
    trace, absent, allow = 0x7FF00000, 0x50000 | errno.ENOSYS, 0x7FFF0000
    # The calls of 32-bit programs have other numbers.
    rules = [load(4), give_if(equals, processor.audit_id, absent, holds=False)]
    rules += [load(0), give_if(reaches, 1 << 30, absent)]
    rules += [give_if(equals, number, absent) for number in ABSENT]
    rules += [give_if(equals, number, trace) for number in calls_on(processor)]
    code = ctypes.create_string_buffer(b"".join([*rules, give(allow)]))
    program = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(code)))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    _checked(_libc.prctl(no_new_privileges, 1, 0, 0, ctypes.c_long(0)))
    _checked(_libc.prctl(set_seccomp, by_filter, ctypes.addressof(program), 0, ctypes.c_long(0)))


class Tracer:
    """Looking up the path `reset` makes the overlay forget all changes."""

    def __init__(self, overlay: Overlay, reset: str) -> None:
        self.overlay = overlay
        self.reset = reset
        self.processor = this_processor()
        self._calls = calls_on(self.processor)
        self._registers = (ctypes.c_uint64 * self.processor.registers)()
        place = ctypes.addressof(self._registers), ctypes.sizeof(self._registers)
        self._vector = (ctypes.c_size_t * 2)(*place)
        # For each thread that is in a redirected call: the registers that it expects to find again.
        self._replaced: dict[int, dict[int, int]] = {}

    def serve(self, child: int) -> int:
        """Returns the child's exit status, as a shell would give it."""
        while True:
            pid, status = os.waitpid(-1, _ALL_CHILDREN)
            if os.WIFSTOPPED(status):
                with suppress(ProcessLookupError):
                    self._resume(pid, os.WSTOPSIG(status), status >> 16)
            elif pid == child:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code

    def _resume(self, pid: int, number: int, event: int) -> None:
        how, passed_on = _CONT, 0
        if event == _SECCOMP_EVENT:
            how = _SYSCALL if self._redirect(pid) else _CONT
        elif event == _STOP_EVENT and number != signal.SIGTRAP:
            how = _LISTEN  # It has been suspended, as by Ctrl-Z.
        elif event == _EXEC_EVENT:
            self._replaced.pop(pid, None)
        elif number == _AFTER_A_CALL:
            self._transfer(_GETREGSET, pid)
            self._set(pid, self._replaced.pop(pid, {}))
        elif not event:
            passed_on = number
        _checked(_libc.ptrace(how, pid, 0, passed_on))

    def _redirect(self, pid: int) -> bool:
        processor, registers = self.processor, self._registers
        self._transfer(_GETREGSET, pid)
        arguments = [registers[place] for place in processor.arguments]
        uses = self._calls[registers[processor.number]](arguments)
        if self.overlay.is_empty and all(use.use in READING for use in uses):
            return False
        changes, free = {}, registers[processor.stack] - _RED_ZONE
        for use in uses:
            try:
                if path := self._new_path(pid, use, arguments):
                    free -= len(path)
                    _write(pid, free, path)
                    changes[processor.arguments[use.path]] = free
            except (OSError, OverflowError):
                changes[processor.arguments[use.path]] = _BAD_ADDRESS  # The call then fails.
        if changes:
            kept = changes.keys() - {processor.result}
            self._replaced[pid] = {place: registers[place] for place in kept}
            self._set(pid, changes)
        return bool(changes)

    def _new_path(self, pid: int, use: PathUse, arguments: list[int]) -> bytes | None:
        if not (path := arguments[use.path] and _read(pid, arguments[use.path])):
            return None  # The call means an open file.
        if path == self.reset:
            self.overlay.forget()
        if not path.startswith("/"):
            folder = _AT_FDCWD if use.folder is None else ctypes.c_int(arguments[use.folder]).value
            base = os.readlink(f"/proc/{pid}/" + ("cwd" if folder == _AT_FDCWD else f"fd/{folder}"))
            path = f"{base}/{path}"
        new = self.overlay.redirect(path, use.use, use.follows, pid)
        return os.fsencode(new) + b"\0" if new else None

    def _set(self, pid: int, values: dict[int, int]) -> None:
        for place, value in values.items():
            self._registers[place] = value
        self._transfer(_SETREGSET, pid)

    def _transfer(self, request: int, pid: int) -> None:
        _checked(_libc.ptrace(request, pid, 1, ctypes.addressof(self._vector)))


def _read(pid: int, address: int) -> str:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, address).partition(b"\0")[0])


def _write(pid: int, address: int, content: bytes) -> None:
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        if os.pwrite(memory.fileno(), content, address) != len(content):
            raise OSError(errno.EFAULT, "the stack is full")


def _checked(result: int) -> None:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
