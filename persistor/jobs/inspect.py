import contextlib
import io
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from persistor.errors import ModelError
from persistor.files import shown
from persistor.models.causes import NoFingerprints
from persistor.models.protocol import OpenOptions
from persistor.reports.inspection import Inspection
from persistor.reports.sentences import sentence
from persistor.tensors import dtype_name
from persistor.user_code import load_object


def inspect_model(
    path: Path, options: OpenOptions, custom_objects: Iterable[tuple[str, Path, str]]
) -> Inspection:
    """Inspects the model at `path`, in this process.

    Each custom object is a tuple: (key in the model, Python file, name in that file).
    """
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
