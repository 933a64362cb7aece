"""The seeded model of each family, and what transformers computes from it."""

import json
from pathlib import Path

import numpy as np

FAMILIES = Path(__file__).parent / "data" / "families"
NAMES = sorted(path.parent.name for path in FAMILIES.glob("*/expected.npz"))


class Expected:
    def __init__(self, name):
        with np.load(FAMILIES / name / "expected.npz") as stored:
            self.prompts = json.loads(str(stored["prompts"]))
            self.tokens = stored["tokens"].tolist()
            self._logits, self._step = stored["logits"], int(stored["step"])
        self.ids = np.array([*self.prompts[0], *self.tokens[0][:-1]])

    def error(self, logits):
        """Of the logits of `ids`, as a share of the largest."""
        return np.abs(logits[:, :: self._step] - self._logits).max() / np.abs(self._logits).max()
