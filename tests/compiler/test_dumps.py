from pathlib import Path

import tvm_qwen

MOE = Path(__file__).parents[1] / "data" / "checkpoints" / "qwen3-moe"


def test_printing_the_ir_is_quiet(capfd):
    tvm_qwen.inspect(MOE, dump_code=["relax", "tir"], max_length=32, chunk_rows=1)
    assert capfd.readouterr() == ("", "")
