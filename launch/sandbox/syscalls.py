"""Linux's system calls that take a path, and where each processor keeps their arguments."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from launch.sandbox.overlay import Use

_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400


class Processor(NamedTuple):
    """`number`, `arguments` and `stack` are places among its `registers`."""

    audit_id: int
    registers: int
    number: int
    arguments: tuple[int, ...]
    stack: int
    result: int
    column: int


class PathUse(NamedTuple):
    """`path` and `folder` count the call's arguments. The folder is a descriptor."""

    path: int
    folder: int | None
    use: Use
    follows: bool


PROCESSORS = {
    "x86_64": Processor(0xC000003E, 27, 15, (14, 13, 12, 7, 9, 8), 19, 10, column=0),
    "aarch64": Processor(0xC00000B7, 34, 8, (0, 1, 2, 3, 4, 5), 31, 0, column=1),
}
# io_uring_setup, openat2, setxattrat and removexattrat. Programs do without them on older kernels.
ABSENT = (425, 437, 463, 466)

Uses = Callable[[Sequence[int]], list[PathUse]]


def _plain(*uses: Use, follows: bool = False) -> Uses:
    return lambda _: [PathUse(n, None, use, follows) for n, use in enumerate(uses)]


def _at(use: Use, follows: bool = False, flags: int | None = None) -> Uses:
    return lambda a: [
        PathUse(1, 0, use, follows if flags is None else not a[flags] & _AT_SYMLINK_NOFOLLOW)
    ]


def _opening(path: int, folder: int | None, flags: int) -> list[PathUse]:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return [PathUse(path, folder, Use.CREATE, False)]
    if flags & os.O_DIRECTORY or not flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
        use = Use.LIST
    elif flags & os.O_CREAT:
        use = Use.OVERWRITE if flags & os.O_TRUNC else Use.CHANGE_OR_CREATE
    else:
        use = Use.CHANGE
    return [PathUse(path, folder, use, not flags & os.O_NOFOLLOW)]


def _making_a_folder(path: int, folder: int | None, mode: int) -> list[PathUse]:
    is_private = mode & 0o777 == 0o700
    return [PathUse(path, folder, Use.CREATE_PRIVATE if is_private else Use.CREATE, False)]


def _renaming(keeps_the_target: bool) -> list[PathUse]:
    target = Use.CHANGE_OR_CREATE if keeps_the_target else Use.REMOVE
    return [PathUse(1, 0, Use.MOVE, False), PathUse(3, 2, target, False)]


def _linking(arguments: Sequence[int]) -> list[PathUse]:
    """A hard link would be a way round the copy."""
    follows = bool(arguments[4] & _AT_SYMLINK_FOLLOW)
    return [PathUse(1, 0, Use.CHANGE, follows), PathUse(3, 2, Use.CREATE, False)]


# Each with its numbers on x86_64 and on aarch64.
CALLS: dict[str, tuple[int, int | None, Uses]] = {
    "open": (2, None, lambda a: _opening(0, None, a[1])),
    "openat": (257, 56, lambda a: _opening(1, 0, a[2])),
    "creat": (85, None, _plain(Use.OVERWRITE, follows=True)),
    "truncate": (76, 45, _plain(Use.CHANGE, follows=True)),
    "mkdir": (83, None, lambda a: _making_a_folder(0, None, a[1])),
    "mkdirat": (258, 34, lambda a: _making_a_folder(1, 0, a[2])),
    "mknod": (133, None, _plain(Use.CREATE)),
    "mknodat": (259, 33, _at(Use.CREATE)),
    "symlink": (88, None, lambda _: [PathUse(1, None, Use.CREATE, False)]),
    "symlinkat": (266, 36, lambda _: [PathUse(2, 1, Use.CREATE, False)]),
    "link": (86, None, _plain(Use.CHANGE, Use.CREATE)),
    "linkat": (265, 37, _linking),
    "rename": (82, None, _plain(Use.MOVE, Use.REMOVE)),
    "renameat": (264, 38, lambda _: _renaming(False)),
    "renameat2": (316, 276, lambda a: _renaming(bool(a[4] & 0xFFFF))),
    "unlink": (87, None, _plain(Use.REMOVE)),
    "rmdir": (84, None, _plain(Use.REMOVE)),
    "unlinkat": (263, 35, _at(Use.REMOVE)),
    "chmod": (90, None, _plain(Use.CHANGE, follows=True)),
    "fchmodat": (268, 53, _at(Use.CHANGE, follows=True)),
    "fchmodat2": (452, 452, _at(Use.CHANGE, flags=3)),
    "chown": (92, None, _plain(Use.CHANGE, follows=True)),
    "lchown": (94, None, _plain(Use.CHANGE)),
    "fchownat": (260, 54, _at(Use.CHANGE, flags=4)),
    "utime": (132, None, _plain(Use.CHANGE, follows=True)),
    "utimes": (235, None, _plain(Use.CHANGE, follows=True)),
    "futimesat": (261, None, _at(Use.CHANGE, follows=True)),
    "utimensat": (280, 88, _at(Use.CHANGE, flags=3)),
    "setxattr": (188, 5, _plain(Use.CHANGE, follows=True)),
    "lsetxattr": (189, 6, _plain(Use.CHANGE)),
    "removexattr": (197, 14, _plain(Use.CHANGE, follows=True)),
    "lremovexattr": (198, 15, _plain(Use.CHANGE)),
    "getxattr": (191, 8, _plain(Use.READ, follows=True)),
    "lgetxattr": (192, 9, _plain(Use.READ)),
    "listxattr": (194, 11, _plain(Use.READ, follows=True)),
    "llistxattr": (195, 12, _plain(Use.READ)),
    "stat": (4, None, _plain(Use.READ, follows=True)),
    "lstat": (6, None, _plain(Use.READ)),
    "newfstatat": (262, 79, _at(Use.READ, flags=3)),
    "statx": (332, 291, _at(Use.READ, flags=2)),
    "statfs": (137, 43, _plain(Use.ENTER, follows=True)),
    "access": (21, None, _plain(Use.READ, follows=True)),
    "faccessat": (269, 48, _at(Use.READ, follows=True)),
    "faccessat2": (439, 439, _at(Use.READ, flags=3)),
    "readlink": (89, None, _plain(Use.READ)),
    "readlinkat": (267, 78, _at(Use.READ)),
    "chdir": (80, 49, _plain(Use.ENTER, follows=True)),
    "execve": (59, 221, _plain(Use.READ, follows=True)),
    "execveat": (322, 281, _at(Use.READ, flags=4)),
}


def calls_on(processor: Processor) -> dict[int, Uses]:
    numbered = ((numbers[processor.column], uses) for *numbers, uses in CALLS.values())
    return {number: uses for number, uses in numbered if number is not None}
