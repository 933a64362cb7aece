"""The seeded model of each family, and what transformers computes from it."""

import json
import shutil
from pathlib import Path

import numpy as np

from checkpoint_files import edit_json

FAMILIES = Path(__file__).parent / "data" / "families"
NAMES = sorted(path.parent.name for path in FAMILIES.glob("*/expected.npz"))


def variants(name):
    """Changes to config.json, by name."""
    return json.loads((FAMILIES / name / "recipe.json").read_text()).get("variants", {})


def changed_copy(name, changes, folder):
    shutil.copytree(FAMILIES / name, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", changes)
    return folder


class Expected:
    def __init__(self, name, variant=""):
        """A family has the variant "gguf" only if the converter loses one of its settings."""
        path = FAMILIES / name / f"expected-{variant}.npz"
        with np.load(path if path.exists() else path.with_name("expected.npz")) as stored:
            self.prompts = json.loads(str(stored["prompts"]))
            self.tokens = stored["tokens"].tolist()
            self._logits, self._step = stored["logits"], int(stored["step"])
        self.ids = np.array([*self.prompts[0], *self.tokens[0][:-1]])

    def error(self, logits):
        """Of the logits of `ids`, as a share of the largest."""
        return np.abs(logits[:, :: self._step] - self._logits).max() / np.abs(self._logits).max()
