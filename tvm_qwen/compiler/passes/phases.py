"""Our passes, in order: first those on the Relax module, and then those on its decoded entries."""

from collections.abc import Callable, Sequence

from tvm import relax

from tvm_qwen.compiler.graph.function import Function
from tvm_qwen.compiler.passes.call_list import CallList, flatten
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.passes.lower_attention import lower_attention
from tvm_qwen.compiler.passes.lower_matmul import lower_matmuls
from tvm_qwen.compiler.passes.lower_recurrence import lower_recurrence
from tvm_qwen.compiler.passes.recognize import recognize

Entries = Sequence[Function]
# Sees the entries after each phase, under the phase's name.
Observer = Callable[[str, Entries], None]

_STAGE = "Running passes"

# A user's passes come before these. What they leave unused may be nothing that we can lower.
RELAX_PASSES = (relax.transform.DeadCodeElimination(),)
GRAPH_PASSES: dict[str, Callable[[Entries, Context], Entries]] = {
    "recognized": lambda entries, _: [recognize(entry) for entry in entries],
    "attention": lower_attention,
    "recurrence": lower_recurrence,
    "matmul": lower_matmuls,
}


def run_passes(
    entries: Entries, context: Context, observe: Observer = lambda phase, entries: None
) -> CallList:
    steps = len(GRAPH_PASSES) + 1
    for done, (phase, run) in enumerate(GRAPH_PASSES.items()):
        context.progress.advance(_STAGE, done, steps, phase)
        entries = run(entries, context)
        observe(phase, entries)
    context.progress.advance(_STAGE, steps - 1, steps, "schedules")
    calls = flatten(entries, context)
    context.progress.advance(_STAGE, steps, steps)
    return calls
