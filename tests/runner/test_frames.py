"""The protocol, fuzzed at both ends."""

import contextlib
import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hand_model
from tvm_qwen.runner.faults import GuestError, fault_error
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.protocol import (
    CALL_REQUEST,
    FAULT_REPORT,
    MAX_PAYLOAD,
    Frame,
    Kind,
    ProtocolError,
    take_frame,
)
from tvm_qwen.system.errors import TvmQwenError

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
frames = st.builds(Frame, st.integers(0, 255), st.binary(max_size=64))
CALL = Frame(Kind.CALL, CALL_REQUEST.pack(0, 0, 1))


class Noise(bytes):
    """Goes down the line as it is, in a frame's place."""

    def encode(self):
        return self


def flipped(data, bit):
    return (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")


def test_the_encoding_is_the_documented_one():
    assert Frame(Kind.RESUME).encode().hex(" ") == "54 51 02 00 00 bf af 6b 79 d2"


@seeded
@given(st.lists(frames), st.integers(1, 50))
def test_frames_survive_any_split(sent, step):
    stream, buffer, received = b"".join(frame.encode() for frame in sent), bytearray(), []
    for start in range(0, len(stream), step):
        buffer += stream[start : start + step]
        while frame := take_frame(buffer):
            received.append(frame)
    assert received == sent
    assert not buffer


def test_the_host_refuses_every_flipped_bit_without_waiting_for_more():
    for bit in range(8 * len(CALL.encode())):
        with pytest.raises(ProtocolError):
            take_frame(bytearray(flipped(CALL.encode(), bit)))


@seeded
@given(st.sampled_from([b"", b"TQ", CALL.encode()[:6]]), st.binary(max_size=40))
def test_the_host_takes_no_frame_from_noise(start, noise):
    with contextlib.suppress(ProtocolError):
        assert take_frame(bytearray(start + noise)) is None


@seeded
@given(
    st.integers(0, 20), st.binary(min_size=FAULT_REPORT.size - 4, max_size=FAULT_REPORT.size - 4)
)
def test_any_fault_report_becomes_one_line(built, fault, rest):
    error = fault_error(Frame(Kind.FAULT, struct.pack("<I", fault) + rest), built())
    assert str(error).isprintable()


@pytest.mark.parametrize("target", ["qemu-virt", "sifive-u", "host"])
def test_the_guest_refuses_damaged_frames_and_finds_its_place_again(built, target):
    randomness = random.Random(0)
    damaged = [flipped(CALL.encode(), bit) for bit in range(8 * len(CALL.encode()))]
    damaged += [randomness.randbytes(randomness.randint(6, 300)) for _ in range(20)]
    with Guest(built(target, 3), timeout=60) as guest:
        for noise in damaged:
            guest.request(Noise(noise))
            with pytest.raises(TvmQwenError, match="refused a request: it arrived as a corrupt"):
                guest.link.receive()
            guest.call("affine")
        assert guest.read(hand_model.CALLS) == len(damaged)


@pytest.mark.parametrize("target", ["qemu-virt", "host"])
def test_the_guest_refuses_sound_frames_that_ask_the_impossible(built, target):
    randomness = random.Random(0)
    arguments = [(3, 0, 1), (2**32 - 1, 0, 1), (0, 8, 1), (0, 0, -1), (0, 0, 65)]
    requests = [Frame(Kind.CALL, CALL_REQUEST.pack(*values)) for values in arguments]
    requests += [Frame(Kind.CALL, randomness.randbytes(n)) for n in (*range(33), MAX_PAYLOAD)]
    requests += [Frame(kind) for kind in range(256) if kind != Kind.CANCEL]
    with Guest(built(target, 3), timeout=60) as guest:
        for request in requests:
            guest.request(request)
            with pytest.raises(TvmQwenError, match="the guest refused"):
                guest.link.receive()
        guest.cancel()  # too late for any request, and harmless
        hand_model.check_affine(guest)
        assert guest.read(hand_model.CALLS) == 1


def test_an_answer_of_the_wrong_kind_ends_the_conversation(built):
    with Guest(built()) as guest:
        guest.request(CALL)
        with pytest.raises(GuestError, match="DONE of 16 bytes was not expected"):
            guest.link.receive(Kind.READY)
