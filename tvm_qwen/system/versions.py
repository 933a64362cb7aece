"""The versions of the libraries on this machine."""

import importlib.metadata
import platform

NOT_INSTALLED = "not installed"
_LIBRARIES = ("tvm-qwen", "apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "onnxruntime")


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version_of(name) for name in _LIBRARIES}


def version_of(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return NOT_INSTALLED
