"""Runs one entry under one setting, in a worker."""

import json
import math
from dataclasses import replace

import numpy as np

from persistor.compare import Tolerance, compare_tensor
from persistor.compare.differences import measure
from persistor.compare.tolerance import EXACT
from persistor.fixtures.stored import load_fixture
from persistor.goldens.recipes import make_inputs, open_recipe, output_names
from persistor.goldens.recording import make_golden
from persistor.graphdef.nodes import needed_nodes, output_types, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef
from persistor.jobs.calibrate.request import FACTS_FILE, BaselineRequest, TrialRequest
from persistor.results import Result, Status, TensorResult
from persistor.tensors import Arrays


def baseline(request: BaselineRequest) -> Result:
    recipe, sources, scratch = request.recipe, request.sources, request.scratch
    with open_recipe(recipe, sources) as model:
        names = output_names(recipe, model)
        outputs = list(names.values())
        inputs = make_inputs(recipe, model, outputs)
        made = make_golden(
            model, inputs, outputs, (), lambda name: recipe.tolerance_for(name, names)
        )
        graph = model.freeze(inputs, outputs).graph
    facts = {
        spelling: (name, _comes_from_floats(graph, name, inputs))
        for spelling, name in zip(recipe.outputs or names, outputs, strict=True)
        if _has_noise(recipe.tolerance_for(name, names))
    }
    fixture = replace(made.fixture, graph=None)
    scratch.put(recipe.name, fixture, made.provenance, {FACTS_FILE: json.dumps(facts).encode()})
    return Result(recipe.name, Status.PASSED)


def trial(request: TrialRequest) -> Result:
    """A tensor fails only where no tolerance could cover its difference."""
    recipe, sources, scratch = request.recipe, request.sources, request.scratch
    fixture = load_fixture(scratch.folder(recipe.name))
    with open_recipe(recipe, sources) as model:
        actual = model.run(fixture.inputs, list(fixture.predictions)).predictions
    tensors = (
        _noise(name, values, actual[name])
        for name, values in fixture.predictions.items()
        if _has_noise(fixture.tolerances[name])
    )
    return Result(recipe.name, Status.PASSED, tensors=tuple(tensors))


def _has_noise(tolerance: Tolerance) -> bool:
    """A share of classes, a cosine or an IoU is chosen by the task, and not by the last bits."""
    return tolerance.reads_values and tolerance.is_by_value


def _noise(name: str, golden: np.ndarray, actual: np.ndarray) -> TensorResult:
    verdict = compare_tensor(name, golden, actual, EXACT)
    is_alike = (golden.shape, golden.dtype) == (actual.shape, actual.dtype)
    is_bounded = is_alike and math.isfinite(measure(golden, actual, EXACT).atol_needed)
    return replace(verdict, passed=is_bounded)


def _comes_from_floats(graph: GraphDef, name: str, inputs: Arrays) -> bool:
    nodes = with_function_bodies(graph, needed_nodes(graph, [name], inputs))
    return any(kind.is_floating for node in nodes for kind in output_types(node, graph) or ())
