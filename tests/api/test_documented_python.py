"""The example in docs/python.md, run as it stands."""

import re
import shutil
from pathlib import Path

from command_line import CHECKPOINT

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_example(tmp_path, monkeypatch, capsys):
    code = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    shutil.copytree(CHECKPOINT, tmp_path / "my-model")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile(code, PAGE, "exec"), names)
    assert names["tuned"].trials_measured > 0
    assert names["compiled"].kernels_from_records > 0
    assert names["logits"].shape == (1, 3, 397)
    assert len(names["answer"].token_ids) == 8
    assert "PASS" in capsys.readouterr().out
