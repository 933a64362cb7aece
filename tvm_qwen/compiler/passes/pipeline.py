"""The passes, in order."""

from collections.abc import Callable, Sequence

from tvm_qwen.compiler.ir.function import Function
from tvm_qwen.compiler.passes.call_list import CallList, flatten
from tvm_qwen.compiler.passes.lower_attention import lower_attention
from tvm_qwen.compiler.passes.lower_matmul import lower_matmuls
from tvm_qwen.compiler.passes.recognize import recognize
from tvm_qwen.schedules.choices import Chooser, Numerics
from tvm_qwen.system.progress import SILENT, Progress

# Sees the entries after each phase, under the phase's name.
Observer = Callable[[str, Sequence[Function]], None]


def run_passes(
    functions: Sequence[Function],
    numerics: Numerics,
    chooser: Chooser,
    progress: Progress = SILENT,
    observe: Observer = lambda phase, functions: None,
) -> CallList:
    phases: dict[str, Callable[[Sequence[Function]], Sequence[Function]]] = {
        "imported": lambda entries: entries,
        "recognized": lambda entries: [recognize(entry) for entry in entries],
        "attention": lambda entries: [lower_attention(entry, numerics) for entry in entries],
        "matmul": lambda entries: lower_matmuls(entries, numerics, chooser, progress),
    }
    for done, (phase, run) in enumerate(phases.items()):
        progress.advance("Running passes", done, len(phases) + 1, phase)
        functions = run(functions)
        observe(phase, functions)
    progress.advance("Running passes", len(phases), len(phases) + 1, "schedules")
    calls = flatten(functions, chooser)
    progress.advance("Running passes", len(phases) + 1, len(phases) + 1)
    return calls
