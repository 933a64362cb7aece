"""The README's commands, in order, with a small checkpoint in place of each one from the hub."""

import io
import re
import shlex
from pathlib import Path

from command_line import CHECKPOINT

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
HUB_ID = re.compile(r"(Qwen|HuggingFaceTB)/\S+")


def test_every_command_succeeds(cli, tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^(?:\$ )?tvm-qwen (.*)$", README, re.MULTILINE)
    assert len(lines) >= 5
    for line in lines:
        monkeypatch.setattr("sys.stdin", io.StringIO(""))
        words = [CHECKPOINT if HUB_ID.fullmatch(w) else w for w in shlex.split(line, comments=True)]
        outcome = cli(*words)
        assert outcome.status == 0, (line, outcome.err)


def test_every_make_target_exists():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    named = set(re.findall(r"^(?:\$ )?make ([\w-]+)", README, re.MULTILINE))
    assert {"demo", "test"} <= named <= targets


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
