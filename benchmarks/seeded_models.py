"""Seeded models of the real Qwens' shapes, each made once with scripts/make_full_size.py."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_FOLDER = ROOT / "build/models"
FULL_LAYERS = 28
FULL_VOCABULARY = 151936


@dataclass(frozen=True)
class SeededModels:
    folder: Path
    layers: int = FULL_LAYERS
    vocabulary: int = FULL_VOCABULARY

    def checkpoint(self, size: str = "0.6b") -> Path:
        return self._made(size, "", "--checkpoint", "")

    def onnx(self) -> Path:
        return self._made("0.6b", "-onnx", "--onnx", "model.onnx")

    def _made(self, size: str, suffix: str, flag: str, file: str) -> Path:
        """The full sizes are Qwen3's, and stand for each model's own."""
        sizes = {"layers": self.layers} if self.layers != FULL_LAYERS else {}
        sizes |= {"vocabulary": self.vocabulary} if self.vocabulary != FULL_VOCABULARY else {}
        changes = "".join(f"-{count}{name[0]}" for name, count in sizes.items())
        model = self.folder / f"qwen3-{size}{changes}{suffix}"
        if not model.exists():
            print(f"Making {model}, once.", file=sys.stderr)
            partial = model.with_name(f"{model.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            subprocess.run(["make", "-C", ROOT, "torch-venv"], check=True, stdout=sys.stderr)
            script = [ROOT / "build/torch-venv/bin/python", ROOT / "scripts/make_full_size.py"]
            flags = [f"--{name}={value}" for name, value in {"size": size, **sizes}.items()]
            subprocess.run([*script, *flags, flag, partial / file], check=True, stdout=sys.stderr)
            partial.rename(model)
        return model / file
