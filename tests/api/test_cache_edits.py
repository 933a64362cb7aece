"""What the cache stores is what it hashed, whatever is edited while it compiles."""

import json
import shutil
from pathlib import Path

import pytest

import tvm_qwen
from command_line import CHECKPOINT, ODD_OUTPUT, save_tiny, tiny_inputs
from tvm_qwen.api import cache
from tvm_qwen.compiler.frontend import hashes as content_hashes
from tvm_qwen.system import resources, user_cache

SMALL = {"harts": 1, "max_length": 32, "chunk_rows": 1, "numerics": "fp32"}


@pytest.fixture(autouse=True)
def _no_packages_yet(private_cache):
    shutil.rmtree(user_cache.root() / "packages", ignore_errors=True)


class Editor:
    """Calls `edit` as each of the first `times` compiles starts, and `undo` near its end."""

    def __init__(self, edit, undo=None, times=1):
        self.edit, self.undo, self.times, self.notes = edit, undo, times, []

    def note(self, message):
        self.notes.append(message)
        if message.startswith("Compiling the model") and self.times:
            self.times -= 1
            self.edit()

    def advance(self, stage, done, total, detail=""):
        if (stage, done) == ("Compiling C", 1) and self.undo:
            self.undo()
            self.undo = None


def bias_of(package):
    return tvm_qwen.run(package, tiny_inputs()).outputs[ODD_OUTPUT][0, 0]


def save_with_data(folder, bias):
    folder.mkdir()
    saving = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    return save_tiny(folder / "m.onnx", bias=bias, **saving)


def test_an_untouched_copy_does_not_get_the_edited_models_package(tmp_path):
    model, copy = save_with_data(tmp_path / "a", 5), save_with_data(tmp_path / "b", 5)
    editor = Editor(lambda: model.with_name("m.data").write_bytes(bytes(12)))
    assert bias_of(cache.package_for(model, editor, harts=1)) == 0
    assert bias_of(cache.package_for(copy, harts=1)) == 5
    assert any("m.data changed during the compile" in note for note in editor.notes)


def test_an_edit_that_is_undone_in_time_is_seen_too(tmp_path):
    model = save_tiny(tmp_path / "m.onnx", bias=5)
    editor = Editor(lambda: save_tiny(model, bias=6), lambda: save_tiny(model, bias=5))
    assert bias_of(cache.package_for(model, editor, harts=1)) == 5


def test_a_file_of_a_checkpoint_that_comes_and_goes(tmp_path):
    model = shutil.copytree(CHECKPOINT, tmp_path / "model")
    settings = model / "generation_config.json"
    settings.unlink()
    editor = Editor(lambda: settings.write_text('{"repetition_penalty": 2.0}'), settings.unlink)
    package = cache.package_for(model, editor, **SMALL)
    assert package.extras["language_model"]["defaults"]["repetition_penalty"] == 1


@pytest.mark.parametrize(
    ("name", "old", "new"), [("board.toml", "10_000_000", "1"), ("board.h", "QEMU's", "A")]
)
def test_a_board_that_is_edited(tiny_model, tmp_path, name, old, new):
    board = shutil.copytree(resources.folder("board") / "qemu_virt", tmp_path / "board")
    path, text = board / name, (board / name).read_text()
    editor = Editor(lambda: path.write_text(text.replace(old, new)), lambda: path.write_text(text))
    package = cache.package_for(tiny_model, editor, harts=1, target=str(board))
    assert package.board.timebase_hz == 10_000_000
    assert package.read_file("board/board.h") == (board / "board.h").read_bytes()


def test_records_that_keep_changing_are_refused_and_nothing_is_stored(tiny_model, tmp_path):
    shipped = next(resources.folder("tuning_logs").glob("*.jsonl"))
    records = Path(shutil.copy(shipped, tmp_path / "records.jsonl"))
    editor = Editor(lambda: records.write_text(records.read_text() + "\n"), times=99)
    with pytest.raises(tvm_qwen.InputError, match=r"records\.jsonl keeps changing"):
        cache.package_for(tiny_model, editor, harts=1, tuning_records=records)
    assert list(user_cache.root().glob("packages/*/*")) == []


def test_a_log_beside_the_weights_may_grow(tmp_path):
    model = shutil.copytree(CHECKPOINT, tmp_path / "model")
    log = model / "log.txt"
    log.touch()
    editor = Editor(lambda: log.write_text(json.dumps(editor.notes)), times=99)
    cache.package_for(model, editor, **SMALL)
    assert len(editor.notes) == 1


@pytest.mark.parametrize("name", ["merges.txt", "tokenizer.model", "adapter_model.bin"])
def test_all_that_may_be_part_of_a_checkpoint_is_hashed(tmp_path, name):
    (tmp_path / name).write_text("one")
    before = content_hashes.model_hashes(tmp_path)
    (tmp_path / name).write_text("two")
    assert content_hashes.model_hashes(tmp_path) != before
