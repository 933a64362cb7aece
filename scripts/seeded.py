"""Models with seeded weights, and what transformers computes from them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

NEW_TOKENS = 24
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
OFFSET_NORMS = ("Gemma3RMSNorm", "Qwen3_5RMSNorm")  # these weigh by 1 + w


def seeded_model(config: Any, seed: int = 0, *, signed: bool = False) -> Any:
    """An FP32 model in which every weight matters, with logits of standard deviation about 4.

    transformers' own initialisation leaves norms at 1, biases at 0 and attention nearly
    uniform, which would hide most mistakes. `signed` negates half of the last norm, without which
    a narrow model with a tied head mostly repeats its input.
    """
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, **EAGER)
    model.tie_weights()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("norm.weight"):
            parameter.normal_(1, 0.25, generator=generator)
        elif name.endswith(".dt_bias"):  # so that some heads forget slowly
            parameter.normal_(-3, 2, generator=generator)
        elif name.endswith(".bias"):
            parameter.normal_(0, 0.5, generator=generator)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
    norms = [module for name, module in model.named_modules() if name.endswith("norm")]
    last = getattr(norms[-1], "weight", model.lm_head.weight)  # OLMo's norms have no weights
    last *= 4
    if signed:
        last[::2] *= -1
    for norm in norms:
        if type(norm).__name__ in OFFSET_NORMS:
            norm.weight -= 1
    round_to_bf16(model)
    return model.eval()


def round_to_bf16(model: Any) -> None:
    """Makes the weights survive being saved as BF16."""
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())


def save_checkpoint(model: Any, folder: Any, **options: Any) -> None:
    """Saves in BF16. `model.bfloat16()` would round the RoPE frequencies too."""
    weights = {name: parameter.bfloat16() for name, parameter in model.named_parameters()}
    model.save_pretrained(folder, state_dict=weights, **options)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)


def seeded_ids(vocab_size: int, length: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(0).integers(vocab_size, size=length)]


def greedy(model: Any, prompt_ids: list[int]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The next tokens, not stopping at an end id, and the logits at every position before them.

    Row `len(prompt_ids) - 1 + i` of the logits chose token `i`.
    """
    ids = list(prompt_ids)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            logits = model(torch.tensor([ids]), use_cache=False).logits[0]
            ids.append(int(logits[-1].argmax()))
    return np.array(ids[len(prompt_ids) :], np.int64), logits.numpy()
