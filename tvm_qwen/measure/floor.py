"""The FMA floor: what one `fmadd.s` costs. It is a unit of speed, and other code can be faster."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tvm_qwen.measure.c_package import c_package
from tvm_qwen.package.program import Call, Entry, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.target.board import load_board
from tvm_qwen.target.toolchain import Toolchain

CHAINS = 16
# A run is short enough to fit between two of the host's preemptions, and a sample is the best of
# a few: time spent waiting for a core would make the floor look slow, and flatter every ratio.
ROUNDS = 4096
_RUNS_PER_SAMPLE = 5
_SECONDS_BETWEEN_SAMPLES = 0.5

_VALUES = Tensor("values", "float32", (CHAINS + 2,), "io", 0)
_ENTRY = Entry("fma_loop", ROUNDS, (_VALUES,), (), (Call("fma_loop", "the FMA floor"),))
_BODY = "\n  ".join(
    [
        "float *values = (float *)memory->io;",
        f"float a = values[{CHAINS}], b = values[{CHAINS + 1}];",
        *(f"float s{n} = values[{n}];" for n in range(CHAINS)),
        "for (; rows > 0; rows--) {",
        *(f"  s{n} = __builtin_fmaf(a, b, s{n});" for n in range(CHAINS)),
        "}",
        *(f"values[{n}] = s{n};" for n in range(CHAINS)),
    ]
)


class FmaFloor:
    """Samples of the floor, in nanoseconds for one multiply-accumulate on one hart."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.samples: list[float] = []
        # Ordinary values: zeros, subnormals and exact results take other paths through QEMU.
        guest.write(_VALUES, [0.1 + n / 7 for n in range(CHAINS + 2)])

    def sample(self) -> float:
        runs = (self.guest.call(_ENTRY.name, ROUNDS).seconds for _ in range(_RUNS_PER_SAMPLE))
        self.samples.append(min(runs) * 1e9 / (ROUNDS * CHAINS))
        return self.samples[-1]

    @property
    def nanoseconds(self) -> float:
        """The fastest sample. A busy host can slow this loop more than the work beside it, and
        then an average would flatter the ratio."""
        return min(self.samples)

    def speedup(self, macs: float, seconds: float) -> float:
        """How many times faster than the floor it is to do `macs` in `seconds`."""
        return macs * self.nanoseconds * 1e-9 / seconds

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Forgets earlier samples, and takes new ones for as long as the block runs."""
        self.samples, done = [], threading.Event()

        def keep_sampling() -> None:
            while not done.wait(_SECONDS_BETWEEN_SAMPLES):
                self.sample()

        self.sample()
        with ThreadPoolExecutor(1) as pool:
            sampler = pool.submit(keep_sampling)
            try:
                yield
            finally:
                done.set()
        sampler.result()
        self.sample()


@contextlib.contextmanager
def fma_floor(
    toolchain: Toolchain | None = None,
    qemu: str | os.PathLike[str] | None = None,
    machine: str | None = None,
) -> Iterator[FmaFloor]:
    """Boots the floor's image, which sleeps between samples."""
    toolchain = toolchain or Toolchain(load_board("qemu-virt"))
    with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
        package = c_package(Path(folder) / "floor", toolchain, 1, [(_ENTRY, _BODY)], {})
        with Guest(package, qemu=qemu, machine=machine, timeout=60) as guest:
            yield FmaFloor(guest)
