"""Finds what a model takes, gives and holds."""

import contextlib
import io
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import cast

from persistor import graphs
from persistor.errors import ModelError
from persistor.files import shown
from persistor.graphdef.tensorflow import silenced_stderr
from persistor.graphs.inspected import Options, reading
from persistor.reports.inspection import Inspection
from persistor.tensors import dtype_name
from persistor.user_code import load_object


def inspect_model(
    model: Path, options: Options, custom_objects: Iterable[tuple[str, Path, str]]
) -> Inspection:
    """Each custom object is its key in the model, a Python file, and its name in that file."""
    with silenced_stderr():
        own = {key: load_object(file, name) for key, file, name in custom_objects}
    options = {**options, "custom_objects": own}
    quiet = contextlib.redirect_stdout(io.StringIO())
    with silenced_stderr(), quiet, reading(model, options) as source:
        summary = graphs.summary(source)
        try:
            fingerprints, warnings = graphs.fingerprints(source, summary.outputs), []
        except ModelError as error:  # A model that cannot be frozen is the one most worth a look.
            fingerprints, warnings = {}, [f"no fingerprints: {error}"]
        report = {
            "version": 1,
            "model": shown(model),
            "kind": source.kind,
            **asdict(summary),
            "inputs": [{**asdict(i), "dtype": dtype_name(i.dtype)} for i in summary.inputs],
            "parameters": asdict(graphs.count_parameters(source)),
            "variables_to_save": graphs.variables_to_save(source),
            "collections": {
                **{key: [] for key in graphs.collection_defs(source)},
                **graphs.node_names_in_collections(source),
            },
            "assets": graphs.asset_annotations(source),
            "train_ops": graphs.train_ops(source),
            "fingerprints": {name: asdict(found) for name, found in fingerprints.items()},
            "warnings": warnings,
        }
    return cast(Inspection, report)
