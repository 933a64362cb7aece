"""Frames to bytes and back. crt_runtime/frame.c is the other end."""

import re
import struct
import zlib

from tvm_qwen.runner.protocol import MAX_PAYLOAD, Frame

FLAG = b"\x7e"

_HEADER = struct.Struct("<BI")  # kind, number
_CRC = struct.Struct("<I")
_ESCAPED_BIT = 0x20
# The flag, the escape, and what consoles act on: QEMU's Ctrl-A, Ctrl-C, LF, CR, XON and XOFF.
_SPECIAL = re.compile(b"[\x7e\x7d\x01\x03\n\r\x11\x13]")
_ESCAPED = re.compile(b"\x7d+([^\x7d]?)")
MAX_ENCODED_BYTES = 2 * (_HEADER.size + MAX_PAYLOAD + _CRC.size)


def encode(number: int, frame: Frame) -> bytes:
    """The frame as it travels."""
    body = _HEADER.pack(frame.kind, number) + frame.payload
    body += _CRC.pack(zlib.crc32(body))
    return FLAG + _SPECIAL.sub(lambda m: bytes([0x7D, m[0][0] ^ _ESCAPED_BIT]), body) + FLAG


def decode(between_flags: bytes) -> tuple[int, Frame] | None:
    """A frame and its number, or None for anything else."""
    whole = _ESCAPED.sub(lambda m: bytes(b ^ _ESCAPED_BIT for b in m[1]), between_flags)
    body, crc = whole[: -_CRC.size], whole[-_CRC.size :]
    if not 0 <= len(body) - _HEADER.size <= MAX_PAYLOAD or crc != _CRC.pack(zlib.crc32(body)):
        return None
    kind, number = _HEADER.unpack_from(body)
    return number, Frame(kind, body[_HEADER.size :])
