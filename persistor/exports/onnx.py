"""The folder of one test of ONNX's backend suite."""

import copy
import hashlib
import json
import re
from typing import TYPE_CHECKING

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import import_extra
from persistor.fixtures.ownership import BLANK_SEAL
from persistor.tensors import Arrays

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

MODEL_FILE = "model.onnx"
LAYOUT = re.compile(r"model\.onnx|data\.json|test_data_set_0/(input|output)_\d+\.pb")


def onnx_files(
    model: "ModelProto", source: bytes, inputs: Arrays, outputs: Arrays, tolerance: Tolerance
) -> dict[str, bytes]:
    """The files by path. `model` was made from `source`, and the arrays go by its names."""
    onnx = import_extra("onnx", "onnx")
    model = copy.deepcopy(model)
    model.doc_string = BLANK_SEAL.decode()
    for output in model.graph.output:
        _declare_shape(output.type.tensor_type, outputs[output.name])
    data = {
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        # tf2onnx names and orders nodes anew on each run. These say whether the model changed.
        "graph_sha256": hashlib.sha256(source).hexdigest(),
        "converter": f"{model.producer_name} {model.producer_version}",
        "opsets": sorted([opset.domain, opset.version] for opset in model.opset_import),
    }
    files = {
        MODEL_FILE: model.SerializeToString(deterministic=True),
        "data.json": f"{json.dumps(data)}\n".encode(),
    }
    for role, arrays in (("input", inputs), ("output", outputs)):
        for number, value in enumerate(getattr(model.graph, role)):
            tensor = onnx.numpy_helper.from_array(arrays[value.name], value.name)
            files[f"test_data_set_0/{role}_{number}.pb"] = tensor.SerializeToString()
    return files


def _declare_shape(tensor_type: "TypeProto.Tensor", array: np.ndarray) -> None:
    """Gives an output of unknown rank the array's, since onnx's checker refuses it otherwise."""
    if not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in array.shape:
            tensor_type.shape.dim.add()
