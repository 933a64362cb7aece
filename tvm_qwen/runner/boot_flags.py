"""What a user may say about any boot."""

import os
from typing import TypedDict


class BootFlags(TypedDict, total=False):
    """The keyword arguments of every function that boots a package."""

    qemu: str | os.PathLike[str] | None
    # Seconds for the boot, and for each request.
    timeout: float | None
    # Prints QEMU's command line and the guest's log on standard error.
    verbose: bool
