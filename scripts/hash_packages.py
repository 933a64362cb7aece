"""Prints a hash of each file of every test model's package, to show that a refactor changed none.

python scripts/hash_packages.py > before; (change the compiler); python ... | diff before -
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import tvm_qwen

DATA = Path(__file__).parents[1] / "tests" / "data"
MODES = ("fixed", "int8", "fp32", "fp32-seq")
# For the exports whose shapes are symbolic: five tokens after a past of three.
SYMBOLIC = {"input_ids": (1, 5), "attention_mask": (1, 8), "past_key_values.0.key": (1, 2, 3, 32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the models' paths")
    only = parser.parse_args().only
    checkpoints = [path.parent for path in DATA.glob("checkpoints/*/config.json")]
    models = sorted([*checkpoints, *DATA.glob("onnx/*/model.onnx")])
    for model, numerics in zip(models, itertools.cycle(MODES)):
        name = model.relative_to(DATA)
        if only not in str(name):
            continue
        flags: tvm_qwen.CompileFlags = {"harts": 2, "numerics": numerics}
        if name.parts[1].startswith(("genai", "optimum")):
            flags["input_shapes"] = SYMBOLIC
        with tempfile.TemporaryDirectory() as folder:
            package = tvm_qwen.compile(model, Path(folder, "package"), **flags).package
            for file, checksum in package.metadata.files.items():
                print(name, numerics, file, checksum.xxh3_128)
            print(
                name,
                numerics,
                "metadata.json",
                (package.path / "metadata.json").read_text()[-37:-4],
            )


if __name__ == "__main__":
    main()
