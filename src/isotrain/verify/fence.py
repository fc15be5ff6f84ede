"""Have Linux refuse this process, and all that it starts, any write outside some folders."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

# From linux/landlock.h and linux/prctl.h. The calls have these numbers on x86 and Arm alike.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# Writing to a file, removing one or a folder, and making one of any kind.
_WRITES = 1 << 1 | sum(1 << bit for bit in range(4, 13))
_REFER, _TRUNCATE = 1 << 13, 1 << 14


def fence(folders: Iterable[Path]) -> bool:
    """Returns whether the kernel has Landlock. It binds this thread and those that it starts."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        wide = (ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)
        return int(libc.syscall(*wide))

    # The first version forbids all moves between folders, which honest code needs.
    if (version := call(_CREATE_RULESET, None, 0, _ASK_VERSION)) < 2:
        return False
    rights = _WRITES | _REFER | (_TRUNCATE if version >= 3 else 0)
    if (ruleset := call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    try:
        for folder in filter(Path.is_dir, folders):
            handle = os.open(folder, os.O_PATH)
            refused = call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
            if refused:
                return False
        flags = map(ctypes.c_ulong, (1, 0, 0, 0))
        return libc.prctl(_NO_NEW_PRIVILEGES, *flags) == 0 and call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)
