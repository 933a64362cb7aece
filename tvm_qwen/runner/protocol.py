"""Frames on the serial line. crt_runtime/include/tq_protocol.h is the other end."""

import enum
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from tvm_qwen.system.errors import TvmQwenError

MAX_PAYLOAD = 4096

_MAGIC = b"TQ"
_HEADER = struct.Struct("<2sBHB")  # magic, kind, length, check
_CRC = struct.Struct("<I")

CALL_REQUEST = struct.Struct("<IIq")  # entry, flags, rows
CALL_REPORT = struct.Struct("<QII")  # elapsed, call, words of trace
REFUSAL = struct.Struct("<I")
FAULT_REPORT = struct.Struct("<IIIIqQQ")  # fault, hart, entry, call, detail, pc, address
MONITOR = struct.Struct("<II")  # entry, call; the trace follows


class Kind(enum.IntEnum):
    """What a frame says. Those from the guest have the top bit set."""

    CALL = 0x01
    RESUME = 0x02
    CANCEL = 0x03
    GENERATE = 0x04
    PROFILE_STEP = 0x05
    READY = 0x81
    DONE = 0x82
    PAUSED = 0x83
    REFUSED = 0x84
    FAULT = 0x85
    TOKENS = 0x86


class CallFlag(enum.IntFlag):
    """The options of a CALL or a PROFILE_STEP."""

    PROFILE = 1
    STEP = 2
    COUNT_INSTRUCTIONS = 4


class ProtocolError(TvmQwenError):
    """The guest sent something that the protocol does not allow."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"the guest sent a corrupt frame: {problem}")


@dataclass(frozen=True)
class Frame:
    """One message."""

    kind: int
    payload: bytes = b""

    def encode(self) -> bytes:
        """The frame as it travels."""
        if len(self.payload) > MAX_PAYLOAD:
            raise ValueError(f"a frame holds at most {MAX_PAYLOAD} bytes")
        body = _header(self.kind, len(self.payload)) + self.payload
        return body + _CRC.pack(zlib.crc32(body))

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        """The payload's fields, if it has just that layout."""
        if len(self.payload) != layout.size:
            raise ProtocolError(f"{self} should have {layout.size} bytes")
        return layout.unpack(self.payload)

    def __str__(self) -> str:
        names = {kind.value: kind.name for kind in Kind}
        return f"{names.get(self.kind, hex(self.kind))} of {len(self.payload)} bytes"


def take_frame(buffer: bytearray) -> Frame | None:
    """Removes the first frame from `buffer`, or returns None until all of it has come."""
    if len(buffer) < _HEADER.size:
        return None
    _, kind, length, _ = _HEADER.unpack_from(buffer)
    if length > MAX_PAYLOAD or buffer[: _HEADER.size] != _header(kind, length):
        raise ProtocolError(f"{bytes(buffer[:32])!r} does not start with a header")
    end = _HEADER.size + length
    if len(buffer) < end + _CRC.size:
        return None
    if _CRC.unpack_from(buffer, end)[0] != zlib.crc32(buffer[:end]):
        raise ProtocolError("its checksum does not match")
    frame = Frame(kind, bytes(buffer[_HEADER.size : end]))
    del buffer[: end + _CRC.size]
    return frame


def _header(kind: int, length: int) -> bytes:
    checked = _HEADER.pack(_MAGIC, kind, length, 0)[:-1]
    return checked + bytes([zlib.crc32(checked) & 0xFF])
