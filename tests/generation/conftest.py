import functools
from pathlib import Path

import pytest

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Compiles a seeded checkpoint, once for each set of options."""

    @functools.cache
    def build(name, **options):
        from tvm_qwen.api.compile import compile as compile_model

        output = tmp_path_factory.mktemp(name) / "package"
        return compile_model(CHECKPOINTS / name, output, **options).package

    return build


@pytest.fixture(scope="session")
def batched(compiled):
    """Three sequences at once, in a pool that holds only one and a half at full length."""
    return compiled("qwen3", max_length=128, max_batch=3, chunk_rows=16, cache_blocks=6, harts=2)


@pytest.fixture(scope="session")
def roomy(compiled):
    return compiled("qwen3", max_length=2560, harts=1)


@pytest.fixture(scope="session")
def without_tokenizer(compiled):
    return compiled("qwen2", max_length=64, harts=1)
