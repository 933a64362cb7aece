"""Which part of the source model a node came from, as far as its exporter lets on."""

import re
from collections.abc import Iterator

import onnx


def node_name(node: onnx.NodeProto) -> str:
    """A node without a name is known by its result."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def module_paths(graph: onnx.GraphProto) -> Iterator[str]:
    """For each node in turn a path such as model.layers.1.mlp.up_proj, or ""."""
    owners = {
        tensor.name: match[1]
        for tensor in graph.initializer
        if (match := re.fullmatch(r"(.+?)(\.MatMul)?\.(weight|bias)\w*", tensor.name))
    }
    for node in graph.node:
        owner = next((owners[name] for name in node.input if name in owners), "")
        if owner and node.op_type in ("Transpose", "Cast", "Identity", "DequantizeLinear"):
            owners.update(dict.fromkeys(node.output, owner))
        yield _from_metadata(node) or _from_name(node.name) or owner


def _from_metadata(node: onnx.NodeProto) -> str:
    """torch's dynamo exporter lists the enclosing modules, and last the operation."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = re.findall(r"'([^']*)'", str(entry.value))
            return str(scopes[-2]) if len(scopes) > 1 else ""
    return ""


def _from_name(name: str) -> str:
    """Other exporters write /model/layers.1/mlp/up_proj/MatMul."""
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""
