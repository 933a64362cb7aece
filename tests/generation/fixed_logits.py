"""A stand-in language model whose logits the test writes, to drive the real token loop."""

import contextlib

import numpy as np

from tvm_qwen.compiler.codegen.image import build_package
from tvm_qwen.generation.scheduler import Plan, Sequence
from tvm_qwen.generation.token_loop import TokenLoop
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.program import Entry, Program, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.board import load_board
from tvm_qwen.target.memory_map import plan_memory
from tvm_qwen.target.toolchain import Toolchain

SOURCE = """
#include "tq_model.h"

void tq_enter(struct tq_scope *scope, const void *tensors, int64_t rows) {
  if (scope->context->entry < 2) return; /* only the heads have work */
  const struct tq_memory *memory = &scope->context->memory;
  const uint32_t *fixed = (const uint32_t *)(memory->io + FIXED);
  uint32_t *logits = (uint32_t *)(memory->io + LOGITS);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t id = 0; id < VOCAB; id++) logits[row * VOCAB + id] = fixed[id];
}

const int64_t tq_max_rows[] = {ROWS, 1, ROWS, 1};
const uint32_t tq_entry_count = 4;
"""


class FixedLogits:
    def __init__(self, guest, fixed):
        self.guest, self.fixed = guest, fixed
        self.loop = TokenLoop(guest, LanguageModel.of(guest.package))
        self.seconds = []

    def start(self, logits, settings, seeds, *, seen=(0,), steps=1):
        """Each seed has a sequence, whose first drawn token is at position 1."""
        rows = list(range(len(seeds)))
        zeros = [0] * len(rows)
        running = [Sequence(list(seen), limit=0)] * len(rows)
        self.guest.write(self.fixed, np.asarray(logits, np.float32))
        self.loop.start(Plan(zeros, zeros, rows, running, [], rows, steps), settings, seeds)

    def draw(self, *arguments, **options):
        """Tokens [steps, seeds]."""
        self.start(*arguments, **options)
        tokens, self.seconds = zip(*iter(lambda: self.loop.receive(SILENT), None), strict=True)
        return np.array(tokens)


@contextlib.contextmanager
def booted(folder, vocab_size, rows, end_ids=(), target="qemu-virt", vlen=None):
    shapes = {
        **dict.fromkeys(["token_ids", "positions", "sequences", "picks"], (rows,)),
        "block_table": (rows, 1),
        "fixed": (vocab_size,),
        "logits": (rows, vocab_size),
    }
    tensors, size = {}, 0
    for name, shape in shapes.items():
        dtype = "float32" if name in ("fixed", "logits") else "int32"
        tensors[name] = Tensor(name, dtype, shape, "io", size, name not in ("fixed", "block_table"))
        size += tensors[name].nbytes
    limits = {"prefill": rows, "decode": 1, "prefill_head": rows, "decode_head": 1}
    entries = [Entry(name, most, tuple(tensors.values()), (), ()) for name, most in limits.items()]
    macros = {"VOCAB": vocab_size, "ROWS": rows}
    macros |= {name.upper(): tensors[name].offset for name in ("fixed", "logits")}
    facts = {"vocab_size": vocab_size, "max_length": 32, "max_batch": rows, "block_tokens": 32}
    facts |= {"cache_blocks": rows, "defaults": {"end_ids": list(end_ids)}}
    board = load_board(target)
    package = build_package(
        folder / "package",
        program=Program(tuple(entries), size, 8, 8, 0),
        sources={"model.c": "".join(f"#define {k} {v}\n" for k, v in macros.items()) + SOURCE},
        weights=[],
        memory_map=plan_memory(board, 1, [], size, 8, 8, 0),
        toolchain=Toolchain(board, vlen=vlen),
        options={},
        extras={"language_model": facts},
    )
    with Guest(package, timeout=60) as guest:
        yield FixedLogits(guest, tensors["fixed"])
