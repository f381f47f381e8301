"""The folder of one test of ONNX's backend suite."""

import copy
import json
import re
from typing import Any

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import import_extra
from persistor.exports.seal import BLANK_SEAL
from persistor.tensors import Arrays

MODEL_FILE = "model.onnx"
LAYOUT = re.compile(r"model\.onnx|data\.json|test_data_set_0/(input|output)_\d+\.pb")


def onnx_files(
    model: Any, inputs: Arrays, outputs: Arrays, tolerance: Tolerance
) -> dict[str, bytes]:
    """`inputs` and `outputs` go by the names in `model`, a ModelProto."""
    onnx = import_extra("onnx", "onnx")
    model = copy.deepcopy(model)
    model.doc_string = BLANK_SEAL.decode()
    for output in model.graph.output:
        _declare_shape(output.type.tensor_type, outputs[output.name])
    limits = json.dumps({"rtol": tolerance.rtol, "atol": tolerance.atol})
    files = {
        MODEL_FILE: model.SerializeToString(deterministic=True),
        "data.json": f"{limits}\n".encode(),
    }
    for role, arrays in (("input", inputs), ("output", outputs)):
        for number, value in enumerate(getattr(model.graph, role)):
            tensor = onnx.numpy_helper.from_array(arrays[value.name], value.name)
            files[f"test_data_set_0/{role}_{number}.pb"] = tensor.SerializeToString()
    return files


def _declare_shape(tensor_type: Any, array: np.ndarray) -> None:
    """onnx's checker refuses an output of unknown rank."""
    if not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in array.shape:
            tensor_type.shape.dim.add()
