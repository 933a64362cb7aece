"""Generation from the seeded checkpoints, on one hart."""

import statistics
import time

import numpy as np

from harness import Finished, Harness
from tvm_qwen.generation.engine import Engine
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.reports.memory import region_sizes
from tvm_qwen.runner.guest import Guest

_PROMPT = (785, 6722, 315, 9625, 374)
_NEW_TOKENS = 17
_PREFILLED, _FAR = 256, 2560


def context(h: Harness) -> None:
    """Qwen3-0.6B after a long prompt."""
    for numerics in ("fixed", "int8"):
        flags = "--numerics", numerics, "--max-length", _FAR + 1
        with h.compiled(h.models.checkpoint(), *flags) as compiled:
            _long_context(h, _open(compiled), numerics)


def memory(h: Harness) -> None:
    """Qwen3-0.6B in the RAM of a small board."""
    flags = "--numerics", "int4", "--cache-bits", 16, "--max-length", 512, "--memory", "512MiB"
    with h.compiled(h.models.checkpoint(), *flags) as compiled:
        package = _open(compiled)
        for name, size in region_sizes(package.memory_map).items():
            h.figure(name, size / 2**20, "MiB")
        # This is what QEMU is given.
        h.figure("the guest's RAM", package.memory_map.ram.size / 2**20, "MiB", at_most=512)
        h.speed("a decoded token", _token_macs(package), _step_seconds(h, package))


def batch(h: Harness) -> None:
    """Eight sequences at once, against one."""
    # `int8` gets eight weights from a load already, so a batch has little left to save.
    for numerics, least in (("fixed", 1.25), ("int8", None)):
        flags = "--max-batch", 8, "--max-length", 256, "--numerics", numerics
        with h.compiled(h.models.checkpoint(), *flags) as compiled:
            package = _open(compiled)
            before, eight, after = (_step_seconds(h, package, count) for count in (1, 8, 1))
        one = (before + after) / 2
        note = f"{8 / eight:.2f} and {1 / one:.2f} tokens/s"
        h.figure(f"a batch of 8, {numerics}", 8 * one / eight, "x one", at_least=least, note=note)


def large(h: Harness) -> None:
    """Qwen3-1.7B, whose cost for a multiply-accumulate should be that of 0.6B."""
    speeds = []
    for size in ("0.6b", "1.7b"):
        with h.compiled(h.models.checkpoint(size), "--max-length", 256) as compiled:
            package = _open(compiled)
            macs, seconds = _token_macs(package), _step_seconds(h, package)
        h.speed(f"a decoded token of {size.upper()}", macs, seconds)
        speeds.append(h.floor.speedup(macs, seconds))
    h.figure("1.7B's bundle", compiled.result["weight_bytes"] / 1e9, "GB")
    h.figure("1.7B's cost for a multiply-accumulate", speeds[0] / speeds[1], "x 0.6B", at_most=1.2)


def _open(compiled: Finished) -> Package:
    return Package.open(compiled.result["package"])


def _macs(package: Package, entry: str) -> int:
    return sum(call.macs for call in package.program.entry(entry).calls)


def _token_macs(package: Package) -> int:
    return _macs(package, "decode") + _macs(package, "decode_head")


def _step_seconds(h: Harness, package: Package, sequences: int = 1) -> float:
    """By the host's clock, from one token of every sequence to the next, sampling included."""
    prompts = [[*_PROMPT[1:], 1000 + n] for n in range(sequences)]
    with Engine(package) as engine, h.floor.sampling():
        stream = engine.stream(prompts, Sampling(max_new_tokens=_NEW_TOKENS, seed=0))
        arrivals = [time.monotonic() for token in stream if token.index == sequences - 1]
    return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)


def _long_context(h: Harness, package: Package, numerics: str) -> None:
    """Prefills for real, and makes a longer context by repeating those blocks in the table."""
    model = LanguageModel.of(package)
    tensors, chunk, filled = model.tensors, model.chunk_rows, _PREFILLED // model.block_tokens
    table = np.arange(tensors["block_table"].shape[1])[None] % filled
    ids = np.random.default_rng(0).integers(0, model.vocab_size, _FAR + 1)

    def step(entry: str, start: int, rows: int) -> float:
        guest.write(tensors["block_table"], table)
        guest.write(tensors["token_ids"], ids[start : start + rows])
        guest.write(tensors["positions"], start + np.arange(rows))
        return guest.call(entry, rows).seconds

    with Guest(package) as guest:
        step("decode", 0, 1)  # brings the weights into memory
        seconds = sum(step("prefill", start, chunk) for start in range(0, _PREFILLED, chunk))
        h.figure(f"prefill of {_PREFILLED} tokens, {numerics}", _PREFILLED / seconds, "tokens/s")
        for position in (_PREFILLED, _FAR):
            table[0, position // model.block_tokens] = filled
            seconds = statistics.median(
                step("decode", position, 1) + guest.call("decode_head").seconds for _ in range(7)
            )
            h.figure(f"a token at position {position:,}, {numerics}", seconds, "s")
            table[0, position // model.block_tokens] = 0
