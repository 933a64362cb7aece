import pytest


@pytest.fixture(autouse=True)
def _always_private(private_cache):
    """Commands that are given a model would fill the user's own cache."""
