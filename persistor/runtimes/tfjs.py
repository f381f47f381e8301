"""Runs models on the CPU backend of TensorFlow.js, through the Node.js command in shipped/tfjs.

It runs a fixture's graph directly. It also opens a graph model: the model.json that
`tensorflowjs_converter` writes, with the weight files next to it.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from persistor.errors import ModelError
from persistor.files import read_text
from persistor.runtimes.cmd import CommandBackend, CommandSession
from persistor.runtimes.interface import ModelFile, Port, Session
from persistor.runtimes.programs import Program
from persistor.tensors import DTYPES, dtype_name, plain_name, split_name

_GET_NODE = (
    "Install Node.js 18 or later and npm, as with `apt install nodejs npm` or `brew install node`."
)
_DTYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16"}


class _JsonObject(msgspec.Struct, rename="camel"):
    """The base class for JSON objects in a model.json file, whose keys are in camelCase."""


class _JsonDimension(_JsonObject):
    size: int = 0


class _JsonShape(_JsonObject):
    dim: list[_JsonDimension] = []
    unknown_rank: bool = False


class _JsonTensor(_JsonObject):
    name: str
    dtype: str = ""
    tensor_shape: _JsonShape | None = None
    resource_id: int | None = None


class _JsonSignature(_JsonObject):
    inputs: dict[str, _JsonTensor] = {}
    outputs: dict[str, _JsonTensor] = {}


class _JsonAttribute(_JsonObject):
    type: str = ""
    shape: _JsonShape | None = None


class _JsonNode(_JsonObject):
    name: str
    op: str
    input: list[str] = []
    attr: dict[str, _JsonAttribute] = {}


class _JsonGraph(_JsonObject):
    node: list[_JsonNode]


class _JsonModel(_JsonObject):
    model_topology: _JsonGraph
    signature: _JsonSignature | None = None


class _TensorFlowJs(CommandBackend):
    def open(self, file: ModelFile) -> Session:
        if file.path is None:
            return CommandSession(self, file)
        signature = _read_signature(file.path)
        outputs = _ports(signature.outputs)
        dtypes = {p.name: "unknown" if p.dtype is None else dtype_name(p.dtype) for p in outputs}
        session = CommandSession(self, replace(file, outputs=dtypes))
        session.inputs, session.outputs = _ports(signature.inputs), outputs
        return session


def _read_signature(path: Path) -> _JsonSignature:
    """Returns a model.json's signature, or makes one from its placeholders and unread nodes."""
    try:
        model = msgspec.json.decode(read_text(path), type=_JsonModel, strict=False)
    except msgspec.DecodeError as error:
        raise ModelError(
            f"{path.name} is not a TensorFlow.js graph model ({error}). Convert the model with "
            "`--output_format=tfjs_graph_model`, or set the target's key `runtime` to your own."
        ) from error
    nodes, signature = model.model_topology.node, model.signature or _JsonSignature()
    read = {split_name(edge.removeprefix("^"))[0] for node in nodes for edge in node.input}
    unread = [node for node in nodes if node.name not in read and node.op != "Placeholder"]
    placeholders = {
        node.name: _JsonTensor(node.name, node.attr["dtype"].type, shape.shape)
        for node in nodes
        if node.op == "Placeholder" and "dtype" in node.attr
        for shape in [node.attr.get("shape", _JsonAttribute())]
    }
    return _JsonSignature(
        signature.inputs or placeholders,
        signature.outputs or {node.name: _JsonTensor(node.name) for node in unread},
    )


def _ports(tensors: Mapping[str, _JsonTensor]) -> list[Port]:
    ports = []
    for key, tensor in tensors.items():
        kind, shape, sizes = tensor.dtype.removeprefix("DT_").lower(), tensor.tensor_shape, None
        if shape and not shape.unknown_rank:
            sizes = tuple(None if dim.size < 0 else dim.size for dim in shape.dim)
        if tensor.resource_id is None:  # TensorFlow.js feeds the model's tables by itself.
            dtype = DTYPES.get(_DTYPE_NAMES.get(kind, kind))
            ports.append(Port(key, dtype, sizes, (plain_name(tensor.name),)))
    return ports


PROGRAM = Program(
    name="tfjs",
    dependencies="TensorFlow.js from npm (80 MB)",
    tools={"node": _GET_NODE},
    install_tools={"npm": _GET_NODE},
    install=("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"),
    start=lambda home: ("node", str(home / "main.js")),
)
BACKEND = _TensorFlowJs(PROGRAM.command())
