"""What every quantisation method does: it finds the tensors of a weight, and makes one of them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import EvenCodes, Spacing
from tvm_qwen.compiler.frontend.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from tvm_qwen.compiler.graph.weight import Quantized
from tvm_qwen.models.decoder import EMBEDDING, HEAD, ModelConfig
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.errors import InputError

# The methods' names for a list of the modules that stay in floats.
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "ignore")
# We round activations and the cache by scales of our own, if at all.
_RUN_TIME = re.compile(r"[._](input|output|activation|kv|[qkv])_(scale|zero_point)(_ub)?$")


class Setting(NamedTuple):
    """A field of the config, which is named when the tensors do not fit it."""

    fields: Fields
    name: str

    def error(self, problem: str) -> InputError:
        return self.fields.error(self.name, problem)

    def among(self, choices: Collection[int], default: int | None = None) -> int:
        value: Any = self.fields.get(self.name, default)
        if isinstance(value, bool) or value not in list(choices):
            raise self.error(f"the supported values are: {', '.join(map(str, choices))}")
        return int(value)

    def group_size(self, default: int | None = None) -> int | None:
        """None for a whole row, which files spell -1."""
        if self.fields.get(self.name) == -1:
            return None
        return self.fields.integer(self.name, default)


@dataclass(frozen=True)
class Parts:
    """A tensor of codes, and the others of its module. Each is removed as it is taken."""

    tensors: dict[str, StoredTensor]
    key: str
    codes: StoredTensor

    @property
    def module(self) -> str:
        """As the file and its config call it."""
        return self.codes.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    def beside(self, name: str) -> str:
        return f"{self.key.rpartition('.')[0]}.{name}"

    def __contains__(self, name: str) -> bool:
        return self.beside(name) in self.tensors

    def take(self, name: str, types: Collection[str], cause: Setting) -> StoredTensor:
        if name not in self:
            raise cause.error(f"there is no tensor {f'{self.module}.{name}'!r}")
        tensor = self.tensors.pop(self.beside(name))
        if tensor.dtype not in types:
            raise cause.error(f"tensor {tensor.key!r} is {tensor.dtype}, not {' or '.join(types)}")
        return tensor


def require_shape(tensor: StoredTensor, shape: tuple[int, ...], cause: Setting) -> None:
    if tensor.shape != shape:
        raise cause.error(f"tensor {tensor.key!r} is {list(tensor.shape)}, not {list(shape)}")


def matrix_shape(tensor: StoredTensor, cause: Setting, most_axes: int = 3) -> tuple[int, ...]:
    """Of a matrix, or with three axes of the experts' matrices."""
    if not 2 <= len(tensor.shape) <= most_axes or 0 in tensor.shape:
        raise cause.error(f"tensor {tensor.key!r} is {list(tensor.shape)}, which is no matrix")
    return tensor.shape


def matches(pattern: str, module: str, cause: Setting) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise cause.error(f"{pattern!r} is not a regular expression") from error


class Method(ABC):
    """`fields` are those of `quantization_config`. Making one checks them.

    The tensors themselves show which modules are quantised.
    """

    # field: (the value at which it does nothing, why another is refused)
    refused: ClassVar[dict[str, tuple[Any, str]]] = {}

    def __init__(self, fields: Fields) -> None:
        self.fields, self.named = fields, Setting(fields, "quant_method")
        for name, (neutral, problem) in self.refused.items():
            fields.require_neutral(name, neutral, problem)

    @abstractmethod
    def holds_codes(self, parts: Parts) -> bool:
        """Whether what `parts` takes for the codes is so."""

    @abstractmethod
    def decode(self, parts: Parts) -> StoredTensor:
        """The weight. It may read the small tensors that decide its format, but no others."""

    def spacing(self, module: str) -> Spacing | None:
        """That of a module's codes, by the config alone. None if they are not evenly spaced."""
        return None

    def covers(self, key: str) -> bool:
        """Whether a matrix is likely to be quantised, for a plan that has only the config."""
        module = key.removesuffix(".weight")
        return key not in (EMBEDDING, HEAD) and not any(
            entry in module or (entry.startswith("re:") and matches(entry[3:], module, cause))
            for cause in (Setting(self.fields, name) for name in _EXCLUSIONS)
            for entry in self.fields.texts(cause.name)
        )

    def outline(self, key: str, shape: tuple[int, ...], scale: float) -> Quantized | None:
        """What a matrix is likely to have, with every scale the same."""
        if not (self.covers(key) and (spacing := self.spacing(key.removesuffix(".weight")))):
            return None
        return EvenCodes.outline(self.fields.path, shape, spacing, scale).quantized

    def weights(
        self, stored: Mapping[str, StoredTensor], config: ModelConfig
    ) -> dict[str, StoredTensor]:
        """`stored`, with one tensor for each quantised weight."""
        expected = config.weight_shapes()
        tensors = {key: tensor for key, tensor in stored.items() if not _RUN_TIME.search(key)}
        for key, codes in stored.items():
            if key not in tensors or not self.holds_codes(parts := Parts(tensors, key, codes)):
                continue
            weight = self.decode(parts)
            # Experts that are fused have a name of their own in place of `weight`.
            own = parts.beside("weight") if "weight" in parts.name else key
            if tensors.setdefault(own, weight) is not weight:
                raise InputError(f"{codes.path}: {parts.module!r} has both codes and a weight.")
            # AutoGPTQ saves a bias of zeros for a module that has none.
            bias = parts.beside("bias")
            if bias in tensors and bias not in expected and _is_zero(tensors[bias]):
                del tensors[bias]
        for key, tensor in tensors.items():
            if tensor is stored.get(key) and tensor.dtype not in FLOAT_TYPES:
                raise self.named.error(
                    f"that does not explain tensor {tensor.key!r}, of {tensor.dtype}"
                )
        return tensors


def _is_zero(tensor: StoredTensor) -> bool:
    return tensor.dtype in FLOAT_TYPES and not tensor.read().any()
