"""Cases that repeat a test in a further mode. TVM_QWEN_ALL_MODES=1 runs them too."""

import os

import pytest

slow = pytest.mark.skipif(not os.environ.get("TVM_QWEN_ALL_MODES"), reason="repeats a slow test")


def slow_case(*values):
    return pytest.param(*values, marks=slow)
