"""What users made with 0.1.0 still works. scripts/make_release_fixtures.py made it the same way.

These tests know only public names and the command line. If one fails, mend the product.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import ziglang

import tvm_qwen
from public_interface import flags, json_keys, parameters

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "0.1.0.json").read_text())
ZIG = f"{Path(ziglang.__file__).with_name('zig')} cc"


@pytest.fixture(autouse=True)
def _among_the_fixtures(tmp_path, monkeypatch):
    with tarfile.open(HERE / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    yield
    for weights in tmp_path.glob("*/weights.bin"):  # 20 MiB each, and no longer sparse
        weights.unlink()


def output_of(*words, status=0):
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def command(line, status=0):
    return output_of(sys.executable, "-m", "tvm_qwen", *shlex.split(line), status=status)


def released_logits(name):
    return np.load(f"expected/{name}.npz")["logits"]


def logits(package, inputs):
    return tvm_qwen.run(package, inputs).outputs["logits"]


@pytest.mark.parametrize(
    ("package", "inputs"), [("onnx-fixed", "ids.npz"), ("checkpoint-int8", "tokens.npz")]
)
def test_a_stored_package_keeps_its_bits(package, inputs):
    assert logits(package, inputs).tobytes() == released_logits(package).tobytes()


@pytest.mark.parametrize("name", RELEASED["generations"])
def test_a_stored_package_keeps_its_tokens(name):
    released = RELEASED["generations"][name]
    printed = command(f"generate checkpoint-int8 {released['line']} --json")
    answers = map(json.loads, printed.splitlines())
    kept = [{key: answer[key] for key in ("token_ids", "text")} for answer in answers]
    assert kept == released["answers"]


def test_a_stored_int8_package_passes_layer_by_layer():
    validation = tvm_qwen.validate("checkpoint-int8", reference="checkpoint", per_layer=True)
    assert validation.verdict == "PASS"


def test_a_new_checkpoint_in_fp32_seq_keeps_the_bits():
    tvm_qwen.compile("checkpoint", "new", numerics="fp32-seq", harts=1, max_length=32)
    assert logits("new", "tokens.npz").tobytes() == released_logits("checkpoint-fp32-seq").tobytes()


def test_the_plan_of_a_record_takes_effect():
    def compiled(package, **more):
        result = tvm_qwen.compile(
            "matmul.onnx", package, harts=1, input_shapes={"x": (9, 40)}, dump_code=["c"], **more
        )
        code = "".join(path.read_text() for path in Path(package, "dump").iterdir())
        product = tvm_qwen.run(package, fill_mode="random").outputs["y"]
        return result.kernels_from_records > 0, "3x6" in code, product.tobytes()

    *by_default, bits = compiled("default")
    assert by_default == [False, False]
    assert compiled("recorded", tuning_records="records.jsonl") == (True, True, bits)


def test_a_board_with_its_own_start_hart_and_linker_script():
    command("compile model.onnx -o new --target ./my-board --harts 2")
    image = Path("new/model.elf").read_bytes()
    assert b"my_start_hart" in image
    assert b"my_bss_end" in image
    assert np.abs(logits("new", "ids.npz") - released_logits("onnx-fixed")).max() < 1e-5


@pytest.mark.parametrize("package", ["onnx-fixed", "onnx-fp32-seq"], ids=["stored", "new"])
def test_a_main_c_of_the_users_own(package):
    if not Path(package).exists():
        tvm_qwen.compile("model.onnx", package, numerics="fp32-seq", harts=2)
    command(f"export {package} -o project")
    shutil.copy("main.c", "project")
    printed = output_of("make", "-s", "--no-print-directory", "-C", "project", "run", f"CC={ZIG}")
    assert printed.strip() == released_logits(package).tobytes().hex()


def test_a_program_that_uses_every_public_name():
    output_of(sys.executable, "program.py")


def test_every_name_and_parameter():
    assert set(RELEASED["parameters"]) - set(parameters()) == set()


def test_every_flag():
    for name, released in RELEASED["flags"].items():
        assert set(released) - flags(command(f"{name} --help")) == set(), name


@pytest.mark.parametrize("name", RELEASED["json"])
def test_every_json_key(name):
    released = RELEASED["json"][name]
    printed = command(f"{released['line']} --json", released["status"])
    assert set(released["keys"]) - set(json_keys(json.loads(printed))) == set()
