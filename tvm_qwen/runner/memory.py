"""The host's way into a guest's RAM, which is how tensors travel."""

import binascii
import os
import socket
from collections.abc import Callable, Iterator
from typing import Protocol

from tvm_qwen.runner.protocol import (
    MAX_PAYLOAD,
    READ_REQUEST,
    WRITE_REQUEST,
    Frame,
    FrameKind,
    ProtocolError,
)

# QEMU rescans a request from its start as each kilobyte arrives, so long ones are slow.
_WRITE_BYTES = 24 * 1024
_READ_BYTES = 192 * 1024

_LEAST_BYTES, _FIRST_BYTES, _MOST_BYTES = 128, 512, MAX_PAYLOAD - WRITE_REQUEST.size

# Sends a request, and returns its answer's payload and whether that came at the first try.
Ask = Callable[[Frame], tuple[bytes, bool]]


class GuestMemory(Protocol):
    """RAM by guest address. Both methods raise `OSError` if the machine has gone."""

    def read(self, address: int, into: memoryview) -> None: ...

    def write(self, address: int, content: memoryview) -> None: ...


class QtestMemory:
    """QEMU's qtest socket, the one channel that both reads and writes RAM on any machine."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._received = bytearray()
        self._replies_owed = 0

    def read(self, address: int, into: memoryview) -> None:
        for start in range(0, len(into), _READ_BYTES):
            part = into[start : start + _READ_BYTES]
            part[:] = binascii.a2b_base64(
                self._ask(b"b64read %d %d\n" % (address + start, len(part)))
            )

    def write(self, address: int, content: memoryview) -> None:
        for start in range(0, len(content), _WRITE_BYTES):
            part = content[start : start + _WRITE_BYTES]
            self._ask(b"b64write %d %d " % (address + start, len(part)) + binascii.b2a_base64(part))

    def _ask(self, request: bytes) -> bytearray:
        self._channel.sendall(request)
        self._replies_owed += 1
        reply = self._next_line()
        while self._replies_owed:  # Ctrl-C cut an earlier request short
            reply = self._next_line()
        if not reply.startswith(b"OK"):
            raise OSError(f"QEMU answered {bytes(reply[:80])!r} to a memory access")
        return reply[3:]

    def _next_line(self) -> bytearray:
        while (end := self._received.find(b"\n")) < 0:
            chunk = self._channel.recv(2 * _READ_BYTES)
            if not chunk:
                raise ConnectionResetError
            self._received += chunk
        line = self._received[:end]
        del self._received[: end + 1]
        self._replies_owed -= 1
        return line


class FileMemory:
    """RAM that is a file shared with the guest."""

    def __init__(self, descriptor: int, base: int) -> None:
        self._descriptor, self._base = descriptor, base

    def read(self, address: int, into: memoryview) -> None:
        done = 0
        while done < len(into):
            count = os.preadv(self._descriptor, [into[done:]], address - self._base + done)
            if not count:
                raise OSError("the guest's RAM has shrunk")
            done += count

    def write(self, address: int, content: memoryview) -> None:
        done = 0
        while done < len(content):
            done += os.pwrite(self._descriptor, content[done:], address - self._base + done)


class FrameMemory:
    """RAM by READ and WRITE frames, which grow while they arrive whole and shrink when not.

    Both methods yield the bytes done so far.
    """

    def __init__(self, ask: Ask, ram_address: int) -> None:
        self._ask, self._base = ask, ram_address
        self._size = _FIRST_BYTES

    def read(self, address: int, into: memoryview) -> Iterator[int]:
        for start, end in self._parts(len(into)):
            request = READ_REQUEST.pack(self._offset(address + start), end - start)
            content = self._exchange(Frame(FrameKind.READ, request), end - start)
            if len(content) != end - start:
                raise ProtocolError(f"{len(content)} bytes answered a READ of {end - start}")
            into[start:end] = content
            yield end

    def write(self, address: int, content: memoryview) -> Iterator[int]:
        for start, end in self._parts(len(content)):
            request = WRITE_REQUEST.pack(self._offset(address + start)) + content[start:end]
            self._exchange(Frame(FrameKind.WRITE, request), end - start)
            yield end

    def _offset(self, address: int) -> int:
        """That of a memory below RAM wraps around."""
        return (address - self._base) % 2**64

    def _parts(self, size: int) -> Iterator[tuple[int, int]]:
        end = 0
        while end < size:
            start, end = end, min(size, end + self._size)
            yield start, end

    def _exchange(self, request: Frame, size: int) -> bytes:
        answer, was_whole = self._ask(request)
        if not was_whole:
            self._size = max(_LEAST_BYTES, self._size // 2)
        elif size == self._size:
            self._size = min(_MOST_BYTES, size + size // 8)
        return answer
