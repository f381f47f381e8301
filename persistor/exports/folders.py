"""The exports that are a folder with a graph: an ONNX test, a runtime's graph, a text fixture.

Each format has a function that returns its files by path, and a pattern that matches those paths.
"""

import copy
import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import import_extra
from persistor.fixtures.encodings import BASE64, NPY
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.layout import files_in
from persistor.fixtures.ownership import BLANK_SEAL, Files
from persistor.fixtures.record import EXPORT, Provenance
from persistor.fixtures.store import Store
from persistor.manifest.spec import upgraded_description
from persistor.tensors import STRING, Arrays, dtype_name, is_bfloat16

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

ONNX_MODEL_FILE = "model.onnx"
ONNX_PATHS = re.compile(r"model\.onnx|data\.json|test_data_set_0/(input|output)_\d+\.pb")
GRAPH_PATHS = re.compile(r"graph\.pb|test\.json|(input|output)_\d+\.(npy|json)")
DL4J_PATHS = re.compile(
    r"exported\.txt|frozen_model\.pb|tf_model\.txt|fixture\.json|dtypes"
    r"|.+\.(placeholder|prediction|prediction_inbw)\.(csv|shape|npy|json)"
)


def onnx_files(
    model: "ModelProto", source: bytes, inputs: Arrays, outputs: Arrays, tolerance: Tolerance
) -> Files:
    """Returns the files of an ONNX backend test. `source` is the GraphDef behind `model`."""
    onnx = import_extra("onnx", "onnx")
    model = copy.deepcopy(model)
    model.doc_string = BLANK_SEAL.decode()
    for output in model.graph.output:
        _declare_shape(output.type.tensor_type, outputs[output.name])
    data = {
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        # tf2onnx writes other bytes on each run, so these keys tell whether the model changed.
        "graph_sha256": hashlib.sha256(source).hexdigest(),
        "converter": f"{model.producer_name} {model.producer_version}",
        "opsets": sorted([opset.domain, opset.version] for opset in model.opset_import),
    }
    files = {
        ONNX_MODEL_FILE: model.SerializeToString(deterministic=True),
        "data.json": f"{json.dumps(data)}\n".encode(),
    }
    for role, arrays in (("input", inputs), ("output", outputs)):
        for number, value in enumerate(getattr(model.graph, role)):
            tensor = onnx.numpy_helper.from_array(arrays[value.name], value.name)
            files[f"test_data_set_0/{role}_{number}.pb"] = tensor.SerializeToString()
    return files


def _declare_shape(tensor_type: "TypeProto.Tensor", array: np.ndarray) -> None:
    """Sets an output's unknown rank to the array's, because onnx's checker requires a rank."""
    if not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in array.shape:
            tensor_type.shape.dim.add()


def graph_files(fixture: FixtureData, lifted: Sequence[str]) -> Files:
    """Returns the files of a graph export: graph.pb, the tensors, and the index test.json."""
    assert fixture.graph is not None
    files, inputs = {"graph.pb": fixture.graph}, fixture.inputs

    def stored(stem: str, values: np.ndarray) -> str:
        encoding = BASE64 if values.dtype == STRING else NPY
        plain = values.astype(np.float32) if is_bfloat16(values.dtype) else values
        file = f"{stem}.{encoding.ending}"
        files[file] = b"".join(encoding.encode(plain)[encoding.ending])
        return file

    test = {
        "graph": "graph.pb",
        "inputs": {name: stored(f"input_{n}", inputs[name]) for n, name in enumerate(inputs)},
        "outputs": [
            {
                "name": name,
                "dtype": dtype_name(values.dtype),
                "file": stored(f"output_{number}", values),
                "tolerance": fixture.tolerances[name].as_keys(),
            }
            for number, (name, values) in enumerate(fixture.predictions.items())
        ],
        "lifted": list(lifted),
        "comment": BLANK_SEAL.decode(),
    }
    return files | {"test.json": f"{json.dumps(test, indent=2)}\n".encode()}


def dl4j_files(fixture: FixtureData, provenance: Provenance) -> Files:
    """Returns the fixture's files as Deeplearning4j needs them: text, with a copy of the graph."""
    if provenance.recipe is not None:
        recipe = upgraded_description(provenance.recipe)
        recipe = {key: value for key, value in recipe.items() if key not in ("case", "storage")}
        provenance = replace(provenance, recipe=recipe)
    with tempfile.TemporaryDirectory(prefix="persistor-") as scratch:
        store = Store(Path(scratch, "store"), EXPORT, is_synced=False)
        folder = store.put("test", fixture, provenance)
        files = {file: (folder / file).read_bytes() for file in files_in(folder)}
    return files | {"exported.txt": BLANK_SEAL + b"\n"}
