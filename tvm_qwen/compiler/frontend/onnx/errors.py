"""Why a node cannot be built."""

from tvm_qwen.system.errors import InputError


class UnsupportedError(ValueError):
    """A converter lacks something that its node asks for, whatever the shapes are."""


class OperandError(InputError):
    """A node does not fit the operands that it has. With other input shapes it might."""
