"""A Recipe as fixture.json records it.

Stored goldens are compared with this, so a change here makes them all stale. A new option must
therefore be left out where it is not used.
"""

import math
from dataclasses import asdict
from typing import Any

from persistor.manifest.recipe import (
    AudioInput,
    Builder,
    CodeRef,
    Download,
    EachInput,
    FileInput,
    FileRef,
    ImageInput,
    Input,
    Preprocess,
    RandomInput,
    ReadyMade,
    Recipe,
    SuiteSelection,
)
from persistor.tensors import plain_name


def describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """All that decides a fixture's files. Tolerances stand with the tensors instead."""
    inputs = {plain_name(name): _describe_input(i) for name, i in (recipe.inputs or {}).items()}
    described = {
        "name": recipe.manifest and recipe.name,  # `--prune` takes only what a manifest named.
        "model": _describe_model(recipe.model),
        "signature": recipe.signature,
        "tags": recipe.tags,
        "weights": recipe.weights and recipe.weights.label,
        "custom_objects": {k: _code(v) for k, v in sorted(recipe.custom_objects.items())} or None,
        "depends": [file.label for file in recipe.depends] or None,
        "seed": recipe.seed if _uses_seed(recipe) else None,
        "inputs": None if recipe.inputs is None else dict(sorted(inputs.items())),
        "outputs": recipe.outputs and [plain_name(name) for name in recipe.outputs],
        "intermediates": recipe.intermediates or None,
        "store_graph": recipe.store_graph,
        "allow_weak": recipe.allow_weak or None,
        "storage": "binary" if recipe.is_binary else None,
        "case": recipe.case,
    }
    return _as_json(_without_none(described))


def describe_steps(steps: Preprocess) -> dict[str, Any]:
    return _without_none(asdict(steps))


def _uses_seed(recipe: Recipe) -> bool:
    if isinstance(recipe.model, Builder | ReadyMade):
        return isinstance(recipe.model, Builder)
    return recipe.inputs is None or any(isinstance(i, RandomInput) for i in recipe.inputs.values())


def _code(code: CodeRef) -> str:
    return f"{code.file.label}:{code.name}"


def _describe_model(model: FileRef | Download | Builder | SuiteSelection | ReadyMade) -> Any:
    assert not isinstance(model, SuiteSelection), "its cases are described, one by one"
    if isinstance(model, ReadyMade):
        return model.description()
    if isinstance(model, Builder):
        return {"builder": _code(model.code), "arguments": dict(sorted(model.arguments.items()))}
    return _without_none(asdict(model)) if isinstance(model, Download) else model.label


def _describe_input(source: Input) -> dict[str, Any]:
    assert not isinstance(source, EachInput), "its cases are described, one by one"
    if isinstance(source, AudioInput):
        options = {"rate": source.rate, "samples": source.samples, "mono": source.mono or None}
        return {"audio": [file.label for file in source.files], **_without_none(options)}
    if isinstance(source, ImageInput):
        steps = describe_steps(source.preprocess)
        return {"image": [file.label for file in source.files], "preprocess": steps}
    if isinstance(source, RandomInput):
        options = _without_none(asdict(source))
        return {"random": options.pop("distribution"), **options}
    if isinstance(source, FileInput):
        return _without_none({"file": source.file.label, "key": source.key})
    return {"value": source.value}


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
