"""The numerics modes side by side: what each costs a trained model, and what it saves."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tvm_qwen
from harness import Harness, required
from q4_0 import Q4Checkpoint
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.source import resolve
from tvm_qwen.generation.engine import Engine
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.text_file import TextFile
from tvm_qwen.models.decoder import NumpyModel
from tvm_qwen.runner.qemu import find_qemu
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.progress import SILENT
from tvm_qwen.system.text import aligned
from tvm_qwen.validation.outputs import TextLikelihood, kl_divergence
from tvm_qwen.validation.sample_inputs import DEFAULT_TOKENS
from two_layers import COUNTED_VLEN, compiled, counts, seeded_prompt

_TRAINED = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
_TEXT = Path(__file__).with_name("held_out.txt")
_NARROW = "--activation-bits", "8"
_MODES = {
    "fp32": ("fp32",),
    "fixed": ("fixed",),
    "int8": ("int8",),
    "int8, 8-bit activations": ("int8", *_NARROW),
    "int4": ("int4",),
    "int4, 8-bit activations": ("int4", *_NARROW),
}
_RIVAL = "Q4_0, 8-bit embedding"
_MOST_OF_RIVALS_KL, _MOST_KL_OF_NARROWING, _MOST_INSTRUCTIONS = 0.45, 0.01, 0.2
_ROUNDS, _SHORT_PROMPT, _DECODED_TOKENS = 7, 4, 8

# By heading, and then by mode.
Columns = dict[str, Mapping[str, str]]


class _Quality(NamedTuple):
    weight_bytes: int
    mean_kl: float
    perplexity: float


def modes(h: Harness) -> None:
    """Every numerics mode: bytes, KL and perplexity on SmolLM2; instructions and speed."""
    _show(_quality_columns(h) | _instruction_columns(h) | _speed_columns(h))


def modes_untimed(h: Harness) -> None:
    """`modes` without the speeds, which a busy machine does not change."""
    _show(_quality_columns(h) | _instruction_columns(h))


def modes_timed(h: Harness) -> None:
    """The speeds of `modes` alone."""
    _show(_speed_columns(h))


def _show(columns: Columns) -> None:
    rows = [[mode, *(c.get(mode, "-") for c in columns.values())] for mode in (*_MODES, _RIVAL)]
    print(f"\n{aligned(rows, ['mode', *columns])}", flush=True)


def _quality_columns(h: Harness) -> Columns:
    columns: Columns = {}
    for size, name in _TRAINED.items():
        try:
            model = resolve(name, SILENT)
        except tvm_qwen.TvmQwenError as error:
            h.skip(f"the modes on SmolLM2-{size}", str(error))
            continue
        found = _qualities(h, model)
        _hold_to_targets(h, f"SmolLM2-{size}", found)
        columns |= {
            f"{size} MB": {mode: f"{q.weight_bytes / 1e6:.1f}" for mode, q in found.items()},
            f"{size} KL": {mode: f"{q.mean_kl:.4f}" for mode, q in found.items()},
            f"{size} perplexity": {mode: f"{q.perplexity:.2f}" for mode, q in found.items()},
        }
    return columns


def _qualities(h: Harness, model: Path) -> dict[str, _Quality]:
    """The figures of `validate --text`, with one run of the reference for all modes."""
    checkpoint = Checkpoint.open(model)
    tokenizer = Tokenizer(checkpoint.text_files()["tokenizer.json"].decode())
    ids = np.array(TextFile.read(_TEXT).first_tokens(tokenizer, DEFAULT_TOKENS))
    expected = NumpyModel(checkpoint).forward(ids).astype(np.float64)

    def quality(weight_bytes: int, logits: Array) -> _Quality:
        likelihood = TextLikelihood(ids)
        likelihood.add(logits, expected)
        text = likelihood.finish()
        assert text
        divergences = kl_divergence(expected, logits.astype(np.float64))
        return _Quality(weight_bytes, float(divergences.mean()), text.perplexity)

    found = {}
    for mode, flags in _MODES.items():
        with h.compiled(model, "--target", "host", "--numerics", *flags) as finished:
            outputs = tvm_qwen.run(finished.result["package"], {"input_ids": ids[None]}).outputs
        found[mode] = quality(finished.result["weight_bytes"], outputs["logits"][0])
    rival = Q4Checkpoint(checkpoint)
    return found | {_RIVAL: quality(rival.weight_bytes, NumpyModel(rival).forward(ids))}


def _hold_to_targets(h: Harness, model: str, found: Mapping[str, _Quality]) -> None:
    ours, rival = found["int4"], found[_RIVAL]
    share = ours.mean_kl / rival.mean_kl
    h.figure(f"int4's KL on {model}", share, "x Q4_0", at_most=_MOST_OF_RIVALS_KL)
    h.figure(
        f"int4's bytes on {model}", ours.weight_bytes / rival.weight_bytes, "x Q4_0", at_most=1
    )
    added = found["int8, 8-bit activations"].mean_kl - found["int8"].mean_kl
    h.figure(f"8-bit activations on {model}", added, "KL added", at_most=_MOST_KL_OF_NARROWING)


def _instruction_columns(h: Harness) -> Columns:
    # Every version gives the same counts, and 10 gives them sooner.
    qemu = required("qemu10", h.qemu10_folder) or Path(find_qemu())

    def count(vlen: int | None, numerics: str, *flags: str) -> float:
        with compiled(h, numerics, vlen, *flags) as package:
            return float(
                counts(package, qemu)["profile"]["decode"]["total"]["instructions_per_mac"]
            )

    vector = {mode: count(COUNTED_VLEN, *flags) for mode, flags in _MODES.items()}
    name = f"int4 decode at VLEN {COUNTED_VLEN}"
    h.figure(name, vector["int4"], "instr/MAC", at_most=_MOST_INSTRUCTIONS)
    return {f"instr/MAC at VLEN {COUNTED_VLEN}": {mode: f"{n:.3f}" for mode, n in vector.items()}}


def _speed_columns(h: Harness) -> Columns:
    """Scalar kernels on the installed QEMU. The modes take turns, and so meet the same host."""
    with contextlib.ExitStack() as stack:
        packages = [
            stack.enter_context(compiled(h, numerics, None, *flags))
            for numerics, *flags in _MODES.values()
        ]
        engines = [stack.enter_context(Engine(package)) for package in packages]
        rounds = [_token_seconds(engines, seed) for seed in range(_ROUNDS)]
    fastest = zip(_MODES, np.min(rounds, axis=0), strict=True)
    return {"ms a token": {mode: f"{seconds * 1e3:.1f}" for mode, seconds in fastest}}


def _token_seconds(engines: Sequence[Engine], seed: int) -> list[float]:
    prompt = seeded_prompt(seed, _SHORT_PROMPT)
    sampling = Sampling(max_new_tokens=1 + _DECODED_TOKENS, seed=0)
    answers = [next(engine.generate([prompt], sampling)) for engine in engines]
    return [
        answer.decode_seconds / _DECODED_TOKENS if answer.finish_reason == "length" else np.inf
        for answer in answers
    ]
