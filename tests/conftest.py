import functools
import gc
import shutil
import signal
from pathlib import Path

import pytest

import hand_model
import tvm_qwen
from command_line import CHECKPOINT, EXPORT, Outcome, save_tiny, tiny_inputs
from tvm_qwen.cli.main import main
from tvm_qwen.package.checksum import copy_sparse
from tvm_qwen.system import user_cache
from tvm_qwen.system.arrays import write_npz


def pytest_collection_finish():
    """Spares every later collection a walk over TVM, onnx and the tests themselves."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _heed_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def private_cache(cache_home, monkeypatch):
    """Each worker has its own packages. The rest is slow to build, and so is shared."""
    for part in ("rtl", "runtime"):
        shared, own = user_cache.root() / part, cache_home / "tvm-qwen" / part
        if not own.is_symlink():
            shared.mkdir(parents=True, exist_ok=True)
            own.parent.mkdir(exist_ok=True)
            own.symlink_to(shared)
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(user_cache.root() / "zig"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))


@pytest.fixture
def cli(capsys, private_cache):
    """Runs a command line in this process, which has TVM loaded already."""

    def run(*words):
        capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny") / "tiny.onnx")


@pytest.fixture(scope="session")
def tiny(tiny_model):
    return tvm_qwen.compile(tiny_model, tiny_model.with_name("a, 'é' b"), harts=1).package.path


@pytest.fixture
def tiny_npz(tmp_path):
    write_npz(tmp_path / "in.npz", tiny_inputs())
    return tmp_path / "in.npz"


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    return tvm_qwen.compile(EXPORT, tmp_path_factory.mktemp("onnx") / "p", harts=1).package.path


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    output = tmp_path_factory.mktemp("checkpoint") / "p"
    return tvm_qwen.compile(CHECKPOINT, output, harts=1, max_length=96, chunk_rows=16).package.path


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Builds the hand-written model once for each set of arguments. Do not change the result."""

    @functools.cache
    def build(*arguments, **options):
        folder = tmp_path_factory.mktemp("built") / "package"
        return hand_model.build(folder, *arguments, **options)

    return build


@pytest.fixture
def folder(built, tmp_path):
    """The folder of a package that the test may damage."""

    def copy(source, target):
        with Path(target).open("wb") as file:
            copy_sparse(Path(source), file.fileno())

    return shutil.copytree(built().path, tmp_path / "package", copy_function=copy)
