import contextlib
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from persistor.errors import ModelError, UsageError
from persistor.files import check_has_content, shown
from persistor.models.causes import NoFingerprints
from persistor.models.protocol import OpenOptions
from persistor.reports.inspection import FileInspection, Inspection, PortJson
from persistor.reports.sentences import sentence
from persistor.runtimes.interface import ModelFile, Port, Session
from persistor.runtimes.model_files import check_is_one_model, format_name, runtime_for_file
from persistor.runtimes.registry import load_runtime, target_spec
from persistor.tensors import dtype_name
from persistor.user_code import load_object

_INSPECTED_RUNTIMES = ("litert", "onnxruntime", "openvino")


def inspect_model(
    path: Path, options: OpenOptions, custom_objects: Sequence[tuple[str, Path, str]]
) -> Inspection | FileInspection:
    """Inspects the model at `path`, in this process. A converted file needs no TensorFlow.

    Each custom object is a tuple: (key in the model, Python file, name in that file).
    """
    check_is_one_model(path)
    if (runtime := runtime_for_file(path)) not in _INSPECTED_RUNTIMES:
        return _inspect_source(path, options, custom_objects)
    check_has_content(path, ModelError)
    given = {
        "--signature": options.signature and runtime != "litert",
        "--tags": options.tags is not None,
        "--weights": options.weights,
        "--custom-objects": custom_objects,
    }
    if unused := [flag for flag, is_given in given.items() if is_given]:
        kind = format_name(runtime)
        raise UsageError(f"{unused[0]} does not apply to the {kind} {path.name}. Remove it.")
    file = ModelFile(path, signature=options.signature, is_inspected=True)
    with load_runtime(target_spec(None, path)).open(file) as session:
        return _inspect_file(path, format_name(runtime), session)


def _inspect_file(path: Path, kind: str, session: Session) -> FileInspection:
    graph, inputs = session.file_graph(), session.inputs or ()
    return {
        "version": 1,
        "model": shown(path),
        "kind": kind,
        "inputs": list(map(_port, inputs)),
        "outputs": list(map(_port, session.outputs)),
        "signatures": session.signatures,
        "precision": session.precision,
        "state": graph.state() if graph else (),
        "possible_state": _possible_state(inputs, session.outputs),
        "op_counts": dict(Counter(op.type for op in graph.ops).most_common()) if graph else {},
    }


def _port(port: Port) -> PortJson:
    steps = port.quantisation
    return {
        "index": port.index,
        "name": port.name,
        "aliases": [alias for alias in port.aliases if alias != port.name],
        "dtype": None if port.dtype is None else dtype_name(port.dtype),
        "shape": port.shape,
        "quantisation": {"scale": steps.scale, "zero_point": steps.zero_point} if steps else None,
        "has_default": port.is_optional,
    }


def _possible_state(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, list[str]]:
    """Maps each input to the outputs of its shape and dtype, which an app could feed back."""
    if len(inputs) < 2 or len(outputs) < 2:  # A model with such state also has data at each end.
        return {}
    alike = {
        port.name: [
            out.name for out in outputs if (out.shape, out.dtype) == (port.shape, port.dtype)
        ]
        for port in inputs
        if port.shape
    }
    return {name: names for name, names in alike.items() if names}


def _inspect_source(
    path: Path, options: OpenOptions, custom_objects: Sequence[tuple[str, Path, str]]
) -> Inspection:
    from persistor import graphs
    from persistor.graphdef.tensorflow import silenced_stderr
    from persistor.graphs.inspected import InspectedModel

    # Whatever the model or its code prints must not get into the JSON on standard output.
    with silenced_stderr(), contextlib.redirect_stdout(io.StringIO()):
        objects = {key: load_object(file, name) for key, file, name in custom_objects}
        options = replace(options, custom_objects=objects)
        with contextlib.closing(InspectedModel(path, options)) as model:
            summary = graphs.summary(model)
            try:
                fingerprints, warnings = graphs.fingerprints(model, summary.outputs), []
            except ModelError as error:  # A model that cannot be frozen is still worth showing.
                fingerprints, warnings = {}, [sentence(NoFingerprints(str(error)))]
            report = {
                "version": 1,
                "model": shown(path),
                "kind": model.kind,
                **asdict(summary),
                "inputs": [{**asdict(i), "dtype": dtype_name(i.dtype)} for i in summary.inputs],
                "parameters": asdict(graphs.count_parameters(model)),
                "variables_to_save": graphs.variables_to_save(model),
                "collections": {
                    **{key: [] for key in graphs.collection_defs(model)},
                    **graphs.node_names_in_collections(model),
                },
                "assets": graphs.asset_annotations(model),
                "train_ops": graphs.train_ops(model),
                "fingerprints": {name: asdict(found) for name, found in fingerprints.items()},
                "warnings": warnings,
            }
    return cast(Inspection, report)
