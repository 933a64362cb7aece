"""A guest's RAM, reached by READ and WRITE frames."""

from collections.abc import Callable, Iterator

from tvm_qwen.runner.protocol import (
    MAX_PAYLOAD,
    READ_REQUEST,
    WRITE_REQUEST,
    Frame,
    Kind,
    ProtocolError,
)

_LEAST_BYTES, _FIRST_BYTES, _MOST_BYTES = 128, 512, MAX_PAYLOAD - WRITE_REQUEST.size

# Sends a request, and returns its answer's payload and whether that came at the first try.
Ask = Callable[[Frame], tuple[bytes, bool]]


class FrameMemory:
    """Frames grow while they arrive whole, and shrink when not, to suit the line.

    Both methods yield the bytes done so far.
    """

    def __init__(self, ask: Ask, ram_address: int) -> None:
        self._ask, self._base = ask, ram_address
        self._size = _FIRST_BYTES

    def read(self, address: int, into: memoryview) -> Iterator[int]:
        for start, end in self._parts(len(into)):
            request = READ_REQUEST.pack(address - self._base + start, end - start)
            content = self._exchange(Frame(Kind.READ, request), end - start)
            if len(content) != end - start:
                raise ProtocolError(f"{len(content)} bytes answered a READ of {end - start}")
            into[start:end] = content
            yield end

    def write(self, address: int, content: memoryview) -> Iterator[int]:
        for start, end in self._parts(len(content)):
            request = WRITE_REQUEST.pack(address - self._base + start) + content[start:end]
            self._exchange(Frame(Kind.WRITE, request), end - start)
            yield end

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
