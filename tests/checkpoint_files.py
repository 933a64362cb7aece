"""The stored checkpoints, and ways to change a copy of one."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  safetensors needs it for BF16
from safetensors.numpy import load_file, save_file

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir())
ABSENT = object()


def copy_of(name, tmp_path):
    return Path(shutil.copytree(CHECKPOINTS / name, tmp_path / name))


def changed(values, changes):
    return {key: value for key, value in (values | changes).items() if value is not ABSENT}


def edit_json(path, changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def edit_tensors(folder, make_changes):
    path = folder / "model.safetensors"
    tensors = {key: tensor.copy() for key, tensor in load_file(path).items()}
    save_file(changed(tensors, make_changes(tensors)), path)


class Recorder:
    def __init__(self):
        self.steps = []
        self.notes = []

    def advance(self, stage, done, total, detail=""):
        self.steps.append((stage, done, total))

    def note(self, message):
        self.notes.append(message)
