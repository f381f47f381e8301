"""Writes a reduced example as a bug report that needs no persistor.

The folder is a fixture, with two more files: `graph.txt`, which lists the graph, and
`reproduce.py`. The script's templates are in runtimes/shipped/reproduce. Each repeats, in the
runtime's own API, what the runtime's module does to convert and run a graph.
"""

import io
import math
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import jinja2
import numpy as np

from persistor.compare.differences import magnitude
from persistor.divergence.causes import FailureKind, Reduced
from persistor.divergence.diagnosis import computing_ops
from persistor.divergence.listing import PythonWriter, listing
from persistor.divergence.reduction import Reduction
from persistor.files import shown
from persistor.fixtures.layout import GRAPH_FILE
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import unique_scope
from persistor.models.freezing import take_out_contents
from persistor.processes import Command
from persistor.runtimes import dl4j, onnx_converter, opencv, openvino, tfjs
from persistor.runtimes.preparing import fix_list_shapes, with_input_ranks
from persistor.runtimes.programs import Program
from persistor.runtimes.redaction import Redactor
from persistor.runtimes.spec import RuntimeSpec
from persistor.tensors import STRING, is_bfloat16, is_inexact, split_name

SCRIPT_FILE, LISTING_FILE = "reproduce.py", "graph.txt"

_EDITED_GRAPH_FILE, _VALUES_FILE = "converter_input.pb", "values.npz"
# The script's time limit, which includes the start of TensorFlow on a slow machine.
_SECONDS = {FailureKind.HANG: 60, FailureKind.CRASH: 600}
_ROUNDING = 1e-5
_SYMPTOMS = {
    None: "gives a wrong output for",
    FailureKind.CRASH: "crashes on",
    FailureKind.HANG: "does not finish",
    FailureKind.UNSUPPORTED: "refuses",
}
_TFJS_VERSION = "'TensorFlow.js ' + require('@tensorflow/tfjs-core').version_core"
_PROGRAMS = {
    "tfjs": (tfjs.PROGRAM, "TensorFlow.js", ["node", "-p", _TFJS_VERSION]),
    "dl4j": (dl4j.PROGRAM, "ND4J", ["sh", "-c", "basename target/dependency/nd4j-api-* .jar"]),
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("persistor.runtimes", "shipped/reproduce"),
    trim_blocks=True,
    keep_trailing_newline=True,
)


def write_report(
    store: Store, name: str, reduction: Reduction, runtime: RuntimeSpec, provenance: Provenance
) -> Reduced:
    """Writes the folder `name` in `store`, and returns its description for the terminal."""
    example, folder = reduction.example, store.folder(name)
    files, argument = _script_files(reduction, runtime, folder), ""
    if runtime.command and not _command(runtime.command, folder):
        argument = "command"
    if runtime.file and not _relative(runtime.file, folder):
        argument = "file"
    files[LISTING_FILE] = listing(example.graph).encode()
    store.put(name, reduction.fixture, provenance, files)
    return Reduced(
        shown(folder),
        len(example.graph.nodes),
        reduction.nodes_before,
        runtime.name,
        reduction.failure,
        bool(reduction.rounded),
        tuple(node.op for node in computing_ops(example)),
        reduction.is_right_alone,
        len(example.runs),
        reduction.trial.mismatch,
        argument,
    )


def _script_files(reduction: Reduction, runtime: RuntimeSpec, folder: Path) -> dict[str, bytes]:
    """Returns the script, and the files that it reads, by their paths in the report's folder."""
    example, writer = reduction.example, PythonWriter()
    template, fields, files = _runner(reduction, runtime, folder)
    if template == "onnxruntime":
        fields |= _table_fields(example.graph, writer)
    graph = _as_converted(reduction, template)
    statements, is_edited = writer.statements(graph), graph.proto != example.graph.proto
    runs = [
        "{" + ", ".join(f"{name!r}: {writer.array(v)}" for name, v in inputs.items()) + "}"
        for inputs in example.runs
    ]
    if is_edited and not statements:
        files[_EDITED_GRAPH_FILE] = graph.to_bytes()
    if writer.large:
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **writer.large)
        files[_VALUES_FILE] = buffer.getvalue()
    script = _TEMPLATES.get_template(f"{template}.jinja").render(
        fields | _comparison(reduction),
        headline=_headline(reduction, runtime),
        statements=statements,
        graph_file=repr(_EDITED_GRAPH_FILE if is_edited else GRAPH_FILE),
        runs=runs,
        has_inputs=bool(example.inputs),
        has_values=bool(writer.large),
        reads_folder=bool(writer.large) or not statements,
        scope=unique_scope("output", graph),
        seconds=_SECONDS.get(reduction.failure.kind) if reduction.failure else None,
        name=repr(runtime.name),
        variables=[name for name, _ in runtime.environment],
    )
    return {SCRIPT_FILE: re.sub(r"\n{4,}", "\n\n\n", script).encode(), **files}


def _headline(reduction: Reduction, runtime: RuntimeSpec) -> str:
    symptom = _SYMPTOMS.get(reduction.failure.kind if reduction.failure else None, "fails on")
    # An op type may be the name of a user's function, which must not end the script's docstring.
    ops = dict.fromkeys(re.sub(r"\W", "_", node.op) for node in computing_ops(reduction.example))
    subject = runtime.name if runtime.is_built_in else "The importer"
    alone = " Each op is right alone." if reduction.is_right_alone else ""
    return f"{subject} {symptom} a graph of {', '.join(list(ops)[:8]) or 'no op'}.{alone}"


def _comparison(reduction: Reduction) -> dict[str, object]:
    """Returns the template's fields that describe the outputs, and how to compare them."""
    fixture, graph = reduction.fixture, reduction.example.graph
    # A fixed runtime may still round more than the fixture allows, as when it lacks float64.
    errors = [math.inf] if reduction.failure else reduction.trial.errors.values()
    share = min(_ROUNDING, min(errors, default=0.0) / 10)
    comparisons = {tolerance.compare for tolerance in fixture.tolerances.values()}
    dtypes = {v.dtype for v in (*fixture.inputs.values(), *fixture.predictions.values())}

    def tolerance(name: str) -> tuple[float, ...]:
        runs = [run.predictions[name] for run in fixture.runs]
        bounds = [fixture.tolerances[name].fixed_bounds(values) for values in runs]
        sizes = (magnitude(values) for values in runs if is_inexact(values.dtype))
        bounds += [(share, share * float(size.max(initial=0))) for size in sizes]
        return tuple(float(f"{max(side):.3g}") for side in zip(*bounds, strict=True))

    def declared(name: str) -> str:
        types = graph.output_types(graph.producer(name)) or []
        return f"{name!r}: tf.{types[split_name(name)[1]].name}"

    return {
        "outputs": "{" + ", ".join(map(declared, fixture.predictions)) + "}",
        "tolerances": repr({name: tolerance(name) for name in fixture.predictions}),
        "checks_dtype": bool(reduction.trial.wrong_dtypes),
        "is_unordered": "unordered" in comparisons,
        "is_shape_only": comparisons == {"shape"},
        "has_strings": STRING in dtypes,
        "has_bfloat16": any(map(is_bfloat16, dtypes)),
    }


def _as_converted(reduction: Reduction, template: str) -> Graph:
    """Returns the graph with the edits that persistor makes for a runtime's converter."""
    example = reduction.example
    if template == "opencv":
        return inline_calls(example.graph)
    if template not in ("litert", "onnxruntime", "openvino"):
        return example.graph
    proto = with_input_ranks(example)
    if template == "litert":
        fix_list_shapes(proto, example.inputs)
    if template == "onnxruntime":
        onnx_converter.separate_loop_limits(proto)
    return Graph(proto)


def _runner(
    reduction: Reduction, runtime: RuntimeSpec, folder: Path
) -> tuple[str, dict[str, object], dict[str, bytes]]:
    """Returns the name of a runtime's template, the template's fields, and the files it needs."""
    if runtime.command:
        plain_name = repr(runtime.plain_name or runtime.name)
        return "command", {**_command(runtime.command, folder), "plain_name": plain_name}, {}
    if runtime.attribute:
        file = runtime.file and repr(_relative(runtime.file, folder) or runtime.file.name)
        return "function", {"file": file, "attribute": repr(runtime.attribute)}, {}
    if runtime.name in _PROGRAMS:
        return "command", *_program(*_PROGRAMS[runtime.name])
    if runtime.name == "opencv":
        return "opencv", _blob_fields(reduction), {}
    graph = reduction.example.graph
    fields: dict[str, object] = {
        "opset": onnx_converter.OPSET,
        "settings": repr(openvino.SETTINGS),
        # tf2onnx loses an output of some ops with several outputs, unless an Identity follows.
        "adds_identities": runtime.name == "onnxruntime"
        and any(len(graph.output_ports(graph.producer(n))) > 1 for n in reduction.example.outputs),
    }
    return runtime.name, fields, {}


def _table_fields(graph: Graph, writer: PythonWriter) -> dict[str, object]:
    """Returns the contents of the graph's static tables, and the nodes that fill those tables."""
    tables = take_out_contents(emptied := graph.copy())
    items = (f"{name!r}: ({', '.join(map(writer.array, pair))})" for name, pair in tables.items())
    fillers = [node.name for node in emptied.node if node.op != graph.nodes[node.name].op]
    return {"tables": tables and "{" + ", ".join(items) + "}", "table_fillers": repr(fillers)}


def _blob_fields(reduction: Reduction) -> dict[str, object]:
    plan, runs = opencv.BlobPlan(reduction.example), reduction.fixture.runs
    outputs = runs[0].predictions.items()
    images = [*plan.images, *(name for name, v in outputs if plan.gives_image(name, v.ndim))]
    return {
        "layouts": repr(plan.layouts),
        "images": repr(sorted(images)),
        "columns": repr(sorted(plan.columns)),
        "shapes": repr([[values.shape for values in run.predictions.values()] for run in runs]),
    }


def _program(
    program: Program, title: str, version: list[str]
) -> tuple[dict[str, object], dict[str, bytes]]:
    """Returns the template's fields for a shipped program, and that program's source files."""
    root, sources = program.folder.parent, filter(Path.is_file, sorted(program.folder.rglob("*")))
    files = {file.relative_to(root).as_posix(): file.read_bytes() for file in sources}
    files = {name: content for name, content in files.items() if "/test/" not in name}
    return {
        "title": title,
        "install": f"(cd {program.name} && {shlex.join(program.install)})",
        "words": repr(list(program.start(Path()))),
        "directory": repr(program.name),
        "version": repr(version),
    }, files


def _command(command: Command, folder: Path) -> dict[str, object]:
    """Returns the template's fields for a user's command, or none if the command is private."""
    here = command.directory or Path.cwd()
    program, *arguments = command.words
    reads_here = any(
        os.path.lexists(here / word) for word in arguments if not Path(word).is_absolute()
    )
    here = here if reads_here or _relative(here, folder) else folder
    is_on_path = shutil.which(Path(program).name) == program
    words = [Path(program).name if is_on_path else program, *arguments]
    words = [(_relative(Path(w), here) or w) if Path(w).is_absolute() else w for w in words]
    is_python = Path(program).parent == Path(sys.executable).parent and "python" in words[0]
    if is_python:
        words[0] = "python"
    elif not is_on_path and "/" not in words[0]:
        words[0] = f"./{words[0]}"
    is_public = Redactor().line(line := shlex.join(words)) == line
    if not (is_public and (directory := _relative(here, folder))):
        return {}
    first = "sys.executable" if is_python else repr(words[0])
    return {"words": f"[{', '.join([first, *map(repr, words[1:])])}]", "directory": repr(directory)}


def _relative(path: Path, start: Path) -> str | None:
    """Returns the path from `start` to `path`, or None if that would describe this machine."""
    path, start = path.parent.resolve() / path.name, start.resolve()
    common = Path(os.path.commonpath([path, start]))
    is_apart = common == common.parent or common in Path.home().parents
    return None if is_apart else os.path.relpath(path, start)
