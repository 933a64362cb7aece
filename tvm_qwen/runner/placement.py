"""Keeps a guest's harts on different cores of the host.

Linux often wakes a sleeping hart on the core of the one that rang it, and takes tens of
milliseconds to move it, which is as long as a whole kernel.
"""

import contextlib
import os
import re
from pathlib import Path

# QEMU 11.2 always names its threads, and rejects the option. Its early builds say 11.1.50.
_FIRST_QEMU_WITHOUT_DEBUG_THREADS = (11, 1, 50)


def naming_arguments(version: tuple[int, ...]) -> list[str]:
    """Makes QEMU name its threads, so that the harts' can be found."""
    must_ask = () < version < _FIRST_QEMU_WITHOUT_DEBUG_THREADS
    return ["-name", "tvm-qwen,debug-threads=on" if must_ask else "tvm-qwen"]


def spread_harts(pid: int, first_hart: int, harts: int, *, one_each: bool = False) -> None:
    """Deals the allowed cores out among the harts, where there are enough and the system can.

    With `one_each`, guests that take turns run on the very same cores, and so meet the same noise.
    """
    if not hasattr(os, "sched_setaffinity") or (harts == 1 and not one_each):
        return
    with contextlib.suppress(OSError):
        cores = sorted(os.sched_getaffinity(pid))
        if harts > len(cores):
            return
        if one_each:
            cores = cores[-harts:]
        for thread in Path(f"/proc/{pid}/task").iterdir():
            if named := re.match(r"CPU (\d+)/", (thread / "comm").read_text()):
                hart = int(named[1]) - first_hart
                if 0 <= hart < harts:
                    os.sched_setaffinity(int(thread.name), cores[hart::harts])
