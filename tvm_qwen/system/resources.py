"""Where the files that are not Python live."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def folder(name: str) -> Path:
    """A folder inside this package. In a checkout it may be a link to a top-level one."""
    return ROOT / name
