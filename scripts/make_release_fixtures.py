"""Makes tests/release/0.1.0.tar.xz and .json with the released source, which it takes from git.

They say what later releases owe to users, so make them again only to add to them.
"""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from public_interface import flags, json_keys

VERSION, COMMIT = "0.1.0", "1d32812"
ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "tests" / "release"

# One decoder layer, as an exporter would spell it.
DECODER = """
<ir_version: 8, opset_import: ["" : 18]>
layer (int64[7] ids) => (float[7, 37] logits)
<float epsilon = {1e-6}, float scale = {0.2}, int64[1] last = {-1}> {
    [embed] x = Gather(embedding, ids)
    squares = Mul(x, x)
    mean = ReduceMean(squares, last)
    padded = Add(mean, epsilon)
    root = Sqrt(padded)
    normed = Div(x, root)
    [query] q = MatMul(normed, query)
    keys = Transpose(normed)
    [scores] products = MatMul(q, keys)
    scaled = Mul(products, scale)
    [softmax] shares = Softmax(scaled)
    [mix] mixed = MatMul(shares, normed)
    gate = Sigmoid(mixed)
    gated = Mul(mixed, gate)
    [head] logits = MatMul(gated, head)
}"""
DECODER_WEIGHTS = {"embedding": (37, 24), "query": (24, 24), "head": (24, 37)}
MATMUL = """
<ir_version: 8, opset_import: ["" : 18]>
product (float[rows, 40] x) => (float[rows, 24] y) { y = MatMul(x, w) }"""
PLAN = {"tile_rows": 3, "tile_columns": 6, "panel": 12, "row_block": 2, "rows_first": False}

CHECKPOINT_FLAGS = "--harts 2 --max-length 96 --max-batch 2 --chunk-rows 16"
MATMUL_MODEL = "matmul.onnx --input-shapes x:[9,40] --harts 1"
# Each is run with --json. Between them they print every key.
JSON_COMMANDS = {
    "compile": f"compile {MATMUL_MODEL} -o package",
    "run": "run onnx-fixed -i ids.npz --print-top 2 --repeat 2",
    "profile": "run onnx-fixed -i ids.npz --profile --trace trace.json",
    "validate-onnx": "validate onnx-fixed --reference model.onnx -i ids.npz --per-layer",
    "validate-other": "validate onnx-fixed --reference other.onnx -i ids.npz --per-layer",
    "validate-checkpoint": "validate checkpoint-int8 --reference checkpoint",
    "generate": "generate checkpoint-int8 --prompt Hello --max-new-tokens 2 --greedy",
    "tune": f"tune {MATMUL_MODEL} -o new.jsonl --trials 1 --tuner random",
    "tune-list": f"tune {MATMUL_MODEL} --tasks list",
    "bench": f"bench {MATMUL_MODEL} --repeat 1",
    "inspect-onnx": "inspect onnx-fixed",
    "inspect-checkpoint": "inspect checkpoint-int8",
    "inspect-model": f"inspect {MATMUL_MODEL}",
    "export": "export checkpoint-int8 -o project",
    "doctor": "doctor",
}
GENERATIONS = {
    "greedy": "--prompts prompts.jsonl --max-new-tokens 12 --greedy",
    "sampled": "--prompts prompts.jsonl --max-new-tokens 12 --seed 7 --temperature 1.5 "
    "--top-k 50 --top-p 0.9 --repetition-penalty 1.2",
}


class Release:
    """Runs the released source in a folder."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.source, self.folder = source, folder

    def python(self, *words: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        print(*words, file=sys.stderr)
        return subprocess.run(
            [sys.executable, *words],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(self.source)},
            stdout=subprocess.PIPE,
            text=True,
            check=check,
        )

    def command(self, line: str, *, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.python("-m", "tvm_qwen", *shlex.split(line), check=check)


def save_graph(path: Path, text: str, shapes: dict[str, tuple[int, int]], last: float = 1) -> None:
    """With seeded weights, of which the last is multiplied by `last`."""
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    weights = [random.standard_normal(shape, np.float32) / 2 for shape in shapes.values()]
    weights[-1] *= np.float32(last)
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, shapes))
    onnx.save(model, path)


def make_inputs(source: Path, folder: Path) -> None:
    save_graph(folder / "model.onnx", DECODER, DECODER_WEIGHTS)
    save_graph(folder / "other.onnx", DECODER, DECODER_WEIGHTS, last=1.1)
    save_graph(folder / "matmul.onnx", MATMUL, {"w": (40, 24)})
    np.savez(folder / "ids.npz", ids=np.array([5, 17, 36, 0, 17, 9, 22]))  # main.c has them too
    np.savez(folder / "tokens.npz", input_ids=np.arange(17)[None] * 23)  # a chunk, and one row
    prompts = [{"prompt": "Once upon a time"}, {"prompt_ids": list(range(3, 33))}]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in prompts))
    unused = shutil.ignore_patterns("expected.npz")
    shutil.copytree(source / "tvm_qwen" / "demo_model", folder / "checkpoint", ignore=unused)
    for name in ("main.c", "program.py"):
        shutil.copy(FOLDER / "user" / name, folder)


def make_board(source: Path, board: Path) -> None:
    """Its three files call one another by names of their own, so all are used, or none links."""
    shutil.copytree(source / "board" / "qemu_virt", board)
    toml = board / "board.toml"
    toml.write_text(toml.read_text().replace('"qemu-virt"', '"my-board"'))
    for name in ("start.S", "hart.c", "link.ld"):
        text = (source / "board" / "riscv64" / name).read_text()
        (board / name).write_text(re.sub(r"\b(start_hart|bss_start|bss_end)\b", r"my_\1", text))


def make_records(release: Release) -> None:
    """What `tune` writes, but with a winner that no default rule would choose."""
    release.command(f"tune {MATMUL_MODEL} -o records.jsonl --trials 2 --tuner random")
    path = release.folder / "records.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    records[-1]["kernels"][0]["plan"] |= PLAN
    for record in records:
        record["measured_on"]["host"] = "a host"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def make_packages(release: Release, scratch: Path) -> None:
    """The stored packages, and the bits of those and of `fp32-seq`."""
    for name, inputs, model in (
        ("onnx-fixed", "ids.npz", "model.onnx --harts 2"),
        ("checkpoint-int8", "tokens.npz", f"checkpoint {CHECKPOINT_FLAGS} --numerics int8"),
        ("onnx-fp32-seq", "ids.npz", "model.onnx --numerics fp32-seq"),
        ("checkpoint-fp32-seq", "tokens.npz", f"checkpoint {CHECKPOINT_FLAGS} --numerics fp32-seq"),
    ):
        package = shlex.quote(str(scratch / name)) if name.endswith("seq") else name
        release.command(f"compile {model} -o {package}")
        release.command(f"run {package} -i {inputs} -o expected/{name}.npz")


def observe(release: Release) -> dict[str, object]:
    """What the release does with the fixtures."""
    release.python("program.py")
    commands, generations = {}, {}
    for name, line in JSON_COMMANDS.items():
        done = release.command(f"{line} --json", check=False)
        keys = sorted(set(json_keys(json.loads(done.stdout))))
        # A key with its kind says all that the key alone does.
        keys = [key for key in keys if not any(other.startswith(f"{key}: ") for other in keys)]
        commands[name] = {"line": line, "status": done.returncode, "keys": keys}
    for name, line in GENERATIONS.items():
        printed = release.command(f"generate checkpoint-int8 {line} --json").stdout
        answers = [json.loads(answer) for answer in printed.splitlines()]
        kept = [{key: answer[key] for key in ("token_ids", "text")} for answer in answers]
        generations[name] = {"line": line, "answers": kept}
    names = sorted({"chat", *(line.split()[0] for line in JSON_COMMANDS.values())})
    return {
        "json": commands,
        "generations": generations,
        "flags": {name: sorted(flags(release.command(f"{name} --help").stdout)) for name in names},
        "parameters": json.loads(release.python(ROOT / "scripts" / "public_interface.py").stdout),
    }


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        source, fixtures = scratch / "source", scratch / "fixtures"
        tree = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT])
        with tarfile.open(fileobj=io.BytesIO(tree)) as archive:
            archive.extractall(source, filter="data")
        fixtures.mkdir()
        make_inputs(source, fixtures)
        make_board(source, fixtures / "my-board")
        make_records(Release(source, fixtures))
        make_packages(Release(source, fixtures), scratch)
        with tarfile.open(FOLDER / f"{VERSION}.tar.xz", "w:xz") as archive:
            archive.add(fixtures, ".", filter=anonymous)
        observed = observe(Release(source, fixtures))
        (FOLDER / f"{VERSION}.json").write_text(json.dumps(observed, indent=1) + "\n")


if __name__ == "__main__":
    main()
