"""Brings a guest's weights up to date, whatever its RAM held. The guest says which chunks to send.

Nothing is remembered between runs: a load that was cut short goes on because its chunks are sound.
"""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from tvm_qwen.package.chunks import Chunks
from tvm_qwen.package.package import Package
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.runner.link import Link
from tvm_qwen.runner.protocol import CHECK_REQUEST, Frame, FrameKind, ProtocolError
from tvm_qwen.system.errors import InputError, reading
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.text import size_text
from tvm_qwen.target.board import RAM, Region

_CHECKING, _SENDING = "Checking weights", "Sending weights"
_CHECKED_AT_ONCE = 64


def load_weights(link: Link, package: Package, progress: Progress) -> int:
    """Returns the bytes that it had to send."""
    try:
        chunks = Chunks.of(package.memory_map)
    except ValueError as error:
        raise InputError(f"{package.path} is damaged: {error}") from None
    regions, sent = [chunks.hashes, *chunks.regions], 0
    memory = package.memory_map.memory_of("weights")
    # The guest judges the other chunks by the first, so that one must be right before it is asked.
    for indices in (range(1), range(1, len(regions))):
        wrong = list(_wrong_chunks(link, indices, progress))
        if not wrong:
            continue
        if memory.read_only:
            name, address = package.metadata.weights_file
            state = f"wrong from {regions[wrong[0]].address:#x}" if wrong[0] else "missing or wrong"
            raise GuestError(
                f"the weights in {memory.name} are {state}, and it is read-only; "
                f"program it with {package.path / name} at {address:#x}"
            )
        sent += _send(link, package, [regions[index] for index in wrong], progress)
        for index in _wrong_chunks(link, range(wrong[0], wrong[-1] + 1), progress):
            raise GuestError(
                f"the weights at {regions[index].address:#x} are wrong although they arrived "
                f"whole; check that the machine has {size_text(memory.size)} of sound "
                f"{memory}, which nothing else uses"
                + ("" if memory.name == RAM else ", or else mark it read_only in board.toml")
            )
    return sent


def _wrong_chunks(link: Link, indices: range, progress: Progress) -> Iterator[int]:
    for start in range(0, len(indices), _CHECKED_AT_ONCE):
        progress.advance(_CHECKING, start, len(indices))
        part = indices[start : start + _CHECKED_AT_ONCE]
        verdicts = link.ask(Frame(FrameKind.CHECK, CHECK_REQUEST.pack(part[0], len(part))))
        if len(verdicts) != len(part):
            raise ProtocolError(f"{len(verdicts)} verdicts answered a CHECK of {len(part)} chunks")
        yield from (index for index, is_sound in zip(part, verdicts, strict=True) if not is_sound)
    progress.advance(_CHECKING, len(indices), len(indices))


def _send(link: Link, package: Package, regions: Sequence[Region], progress: Progress) -> int:
    total, done, start = sum(region.size for region in regions), 0, time.monotonic()
    name, base = package.metadata.weights_file
    path = package.path / name
    progress.advance(_SENDING, 0, total, size_text(total))
    for region in regions:
        with reading(path), path.open("rb") as file:
            file.seek(region.address - base)
            content = memoryview(file.read(region.size))
        for part in link.writing(region.address, content):
            rate = (done + part) / (time.monotonic() - start)
            left = timedelta(seconds=round((total - done - part) / rate))
            detail = f"{size_text(total)} at {size_text(rate)}/s, {left} left"
            progress.advance(_SENDING, done + part, total, detail)
        done += region.size
    return total
