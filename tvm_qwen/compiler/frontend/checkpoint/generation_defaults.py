"""How a checkpoint asks to be sampled."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_qwen.generation.sampling import note_not_applied
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.progress import Progress

# Settings that would change an answer's tokens, with the value at which each does nothing.
_NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "max_length": 20,  # which transformers 4 wrote into every config
    "max_new_tokens": None,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
    "xtc_probability": 0,
}


@dataclass(frozen=True)
class GenerationDefaults:
    """A `top_k` of 0 keeps every token. `temperature` is above 0."""

    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    end_ids: tuple[int, ...]
    not_applied: tuple[str, ...] = ()
    """The names of the checkpoint's other settings that would change an answer."""
    penalty_window: int = 0
    """How many of the latest tokens the repetition penalty covers. 0 is all of them."""


def checkpoint_defaults(folder: Path, vocab_size: int, progress: Progress) -> GenerationDefaults:
    """Reads generation_config.json or, like transformers when there is none, config.json."""
    config, path = Fields.read(folder / "config.json"), folder / "generation_config.json"
    fields = Fields.read(path) if os.path.lexists(path) else config
    places = fields, config, config.section("text_config")
    end_ids = next(filter(None, (place.integers("eos_token_id") for place in places)), ())
    return _read(fields, end_ids, vocab_size, progress)


def gguf_defaults(
    metadata: Fields, end_ids: tuple[int, ...], vocab_size: int, progress: Progress
) -> GenerationDefaults:
    """A file that says how to sample is sampled from. Any other is greedy."""
    keys = metadata.below("general.sampling")
    window = keys.integer("penalty_last_n", -1, least=-1)  # -1 is every token, and 0 none
    fields = keys.renamed(
        {"temperature": "temp"} | ({"repetition_penalty": "penalty_repeat"} if window else {})
    )
    fields.values["do_sample"] = any(name in keys for name in ("temp", "top_k", "top_p"))
    return replace(_read(fields, end_ids, vocab_size, progress), penalty_window=max(window, 0))


def _read(
    fields: Fields, end_ids: tuple[int, ...], vocab_size: int, progress: Progress
) -> GenerationDefaults:
    unapplied = [name for name, idle in _NOT_APPLIED.items() if fields.get(name, idle) != idle]
    if fields.get("cache_implementation") == "quantized":
        unapplied.append("cache_implementation")
    if fields.get("num_beams", 1) != 1:  # only beams are scored and ended by these
        unapplied += [name for name in ("length_penalty", "early_stopping") if name in fields]
    note_not_applied(unapplied, progress)

    greedy = fields.get("temperature") == 0
    top_k_off = fields.values.get("top_k", 50) in (None, -1)
    return GenerationDefaults(
        do_sample=fields.flag("do_sample") and not greedy,
        temperature=1.0 if greedy else fields.number("temperature", 1),
        top_k=0 if top_k_off else fields.integer("top_k", 50, least=0),
        top_p=fields.number("top_p", 1, most=1),
        repetition_penalty=fields.number("repetition_penalty", 1),
        # An id outside the vocabulary can never be chosen.
        end_ids=tuple(token for token in dict.fromkeys(end_ids) if 0 <= token < vocab_size),
        not_applied=tuple(unapplied),
    )
