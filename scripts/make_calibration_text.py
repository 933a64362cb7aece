"""Samples the passages that follow the written ones in int4's built-in calibration text.

Run it in the environment of `make torch-venv`. It prints more than the text has room for.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS = 240
# In an order that keeps any first part of the text varied.
OPENINGS = """\
The old ferry|import os\n|In 1912,|Q: How do|Volcanoes|"I never|Let x be|Police said|\
#include <|Dear Ms.|The kidneys|Last summer I|## Installing|La ciudad de|The court held|\
To make the|Shares of|function get|Philosophers|She opened the|A magnetic|User: Can you|\
The empire|Our team won|SELECT|Why do we|Die Stadt|Most birds|This paper|When he woke|\
1. First,|The album|public class|Taxes on|My neighbour|Theorem.|Children who|<div class=|\
The island|Il y a|Hi everyone,|A database|The painter|Tom has 12|Farmers in|def parse(|\
According to|It was raining|中国的|The word|If you feel|Galaxies|{"name":|The election|\
We stayed at|Steel is|#!/bin/bash\n|The novel|Summary:|During the war|You should|Climate|\
The game|Born in"""


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    ids = model.generate(
        **tokenizer(OPENINGS.split("|"), return_tensors="pt", padding=True),
        do_sample=True,
        temperature=1.0,
        top_k=200,
        max_new_tokens=TOKENS,
        suppress_tokens=list(tokenizer.added_tokens_decoder),
    )
    passages = tokenizer.batch_decode(ids, skip_special_tokens=True)
    print("\n\n".join(passage.replace("\ufffd", "").strip() for passage in passages))


if __name__ == "__main__":
    main()
