"""A schedule rule: unrolls each Softmax's last loop by four, and gives every row a task.

tvm-qwen compile model.onnx -o package --plugin examples/unroll_rule.py --dump-code tir,c
"""

from typing import Any

from tvm import s_tir


def unrolled_softmax(function: Any, target: Any) -> s_tir.Schedule | None:
    if function.attrs["operator"] != "softmax" or len(function.attrs["extents"]) < 2:
        return None  # leaves it to the next rule
    sch = s_tir.Schedule(function)
    *stages, result = sch.get_child_blocks(sch.get_sblock("root"))
    *rows, columns = sch.get_loops(result)
    for stage in reversed(stages):
        sch.compute_at(stage, rows[-1], preserve_unit_loops=True)
    sch.unroll(sch.split(columns, [None, 4])[1])
    if target.harts > 1:
        sch.parallel(sch.fuse(*rows))
    return sch


RULES = [unrolled_softmax]
