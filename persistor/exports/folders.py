"""The exports that are a folder with a graph: an ONNX test, a runtime's graph, a text fixture.

Each format has a function that returns its files by path, and a pattern that matches those paths.
"""

import copy
import hashlib
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import import_extra
from persistor.exports import portable_tolerance
from persistor.fixtures.causes import Caveat, FixtureWarning
from persistor.fixtures.encodings import BASE64, NPY, TEXT, encoding_for, join_runs
from persistor.fixtures.fixture import FixtureData, Run, arrays_of
from persistor.fixtures.layout import Role, files_in, stem_for
from persistor.fixtures.ownership import BLANK_SEAL, Files
from persistor.fixtures.record import EXPORT, Provenance
from persistor.fixtures.store import Store
from persistor.manifest.spec import upgraded_description
from persistor.tensors import STRING, dtype_name, is_bfloat16, split_name

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

ONNX_MODEL_FILE = "model.onnx"
ONNX_PATHS = re.compile(r"model\.onnx|data\.json|test_data_set_\d+/(input|output)_\d+\.pb")
GRAPH_PATHS = re.compile(r"graph\.pb|test\.json|(input|output)_\d+\.(runs\.)?(npy|json)")
DL4J_PATHS = re.compile(
    r"exported\.txt|frozen_model\.pb|tf_model\.txt|fixture\.json|dtypes"
    r"|.+\.(placeholder|prediction|prediction_inbw)\.(runs\.)?(csv|shape|npy|json)"
)
_LIKE_AN_INDEX = re.compile(r"\.\d+(/|$)", re.ASCII)
_MOST_JAVA_WARNINGS = 5


def onnx_files(
    model: "ModelProto", source: bytes, runs: Sequence[Run], tolerance: Tolerance
) -> Files:
    """Returns the files of an ONNX backend test. `source` is the GraphDef behind `model`."""
    onnx = import_extra("onnx", "onnx")
    model = copy.deepcopy(model)
    model.doc_string = BLANK_SEAL.decode()
    for output in model.graph.output:
        _declare_shape(output.type.tensor_type, runs[0].predictions[output.name])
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
    for index, run in enumerate(runs):
        for role, arrays in (("input", run.inputs), ("output", run.predictions)):
            for number, value in enumerate(getattr(model.graph, role)):
                tensor = onnx.numpy_helper.from_array(arrays[value.name], value.name)
                files[f"test_data_set_{index}/{role}_{number}.pb"] = tensor.SerializeToString()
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

    def tolerance(name: str, runs: Sequence[Run]) -> Mapping[str, object]:
        goldens = (run.predictions[name] for run in runs)
        return portable_tolerance(fixture.tolerances[name], goldens).as_keys()

    def stored_later(stem: str, role: Role, name: str) -> dict[str, object]:
        first, *later = (arrays_of(run, role)[name] for run in fixture.runs)
        values, shapes = join_runs(name, first, later)
        return {"file": stored(f"{stem}.runs", values), **({"shapes": shapes} if shapes else {})}

    test: dict[str, object] = {
        "graph": "graph.pb",
        "inputs": {name: stored(f"input_{n}", inputs[name]) for n, name in enumerate(inputs)},
        "outputs": [
            {
                "name": name,
                "dtype": dtype_name(values.dtype),
                "file": stored(f"output_{number}", values),
                "tolerance": tolerance(name, [fixture]),
            }
            for number, (name, values) in enumerate(fixture.predictions.items())
        ],
        "lifted": list(lifted),
        "comment": BLANK_SEAL.decode(),
    }
    if fixture.later_runs:
        test["later_runs"] = {
            "count": len(fixture.later_runs),
            "inputs": {
                name: stored_later(f"input_{number}", Role.INPUT, name)
                for number, name in enumerate(inputs)
            },
            "outputs": [
                stored_later(f"output_{number}", Role.PREDICTION, name)
                | {"name": name, "tolerance": tolerance(name, fixture.later_runs)}
                for number, name in enumerate(fixture.predictions)
            ],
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


def java_warnings(fixture: FixtureData) -> tuple[FixtureWarning, ...]:
    """Returns warnings for the tensors that Deeplearning4j's reader would skip or misread."""
    found = [
        FixtureWarning(limit, (name,))
        for role in (Role.INPUT, Role.PREDICTION)
        for name, array in arrays_of(fixture, role).items()
        if (limit := _java_limit(name, role, array))
    ]
    for name in sorted(fixture.inputs.keys() & fixture.predictions.keys()):
        if fixture.inputs[name].dtype != fixture.predictions[name].dtype:
            found.append(FixtureWarning(Caveat.JAVA_TWO_DTYPES, (name,)))
    return tuple(dict.fromkeys(found))[:_MOST_JAVA_WARNINGS]


def _java_limit(name: str, role: Role, array: np.ndarray) -> Caveat | None:
    if encoding_for(array) is not TEXT:
        return Caveat.JAVA_COMPLEX if array.dtype.kind == "c" else Caveat.JAVA_UNUSUAL_STRINGS
    if array.dtype == np.uint64 and int(array.max(initial=0)) >= 2**63:
        return Caveat.JAVA_LARGE_UINT64
    if "%" in stem_for(name, role):
        return Caveat.JAVA_ESCAPED_NAME
    return Caveat.JAVA_NAME_LIKE_AN_INDEX if _LIKE_AN_INDEX.search(split_name(name)[0]) else None
