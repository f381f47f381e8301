"""Writes outputs' tolerances into a manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from persistor.compare import ToleranceOverride
from persistor.compare.noise import Calibrated
from persistor.errors import ManifestError, PersistorError
from persistor.files import shown
from persistor.manifest.document import parse_document
from persistor.manifest.editing import save_manifest, with_key
from persistor.manifest.loading import entry_nodes, parse_manifest, read_manifest_text
from persistor.manifest.matrix import count_entries
from persistor.manifest.recipe import Recipe
from persistor.tensors import is_inexact

Found = Mapping[str, Mapping[str, Calibrated]]


def write_tolerances(path: Path, found: Found) -> tuple[int, list[str]]:
    """Gives how many fixtures' tolerances were written, and why any entry was left as it is."""
    text = read_manifest_text(path)
    recipes, end = parse_manifest(text, path), 0
    edits, refusals = [], []
    for entry in entry_nodes(parse_document(text, shown(path))):
        start, end = end, end + count_entries(entry)
        members = recipes[start:end]
        if not any(found.get(member.name) for member in members):
            continue
        if fault := _cannot_share(members, found):
            refusals.append(f"{members[0].place()}: not written, since {fault}. Split the matrix.")
            continue
        outputs = _widest(members, found)
        edits.append((entry, len(members), outputs))
        recipes[start:end] = [replace(member, outputs=outputs) for member in members]
    for entry, _, outputs in reversed(edits):  # From the end, so that earlier places stay put.
        given = {name: tolerance.given() for name, tolerance in outputs.items()}
        text = with_key(text, entry, "outputs", given)
    _refuse_other_changes(text, path, recipes)
    if edits:
        save_manifest(path, text)
    return sum(count for _, count, _ in edits), refusals


def _cannot_share(members: Sequence[Recipe], found: Found) -> str | None:
    if not all(found.get(member.name) for member in members):
        return "not all of its members could be calibrated"
    if len({(tuple(m.outputs or ()), tuple(found[m.name])) for m in members}) > 1:
        return "its members have different outputs"
    for name in found[members[0].name]:
        outputs = [found[member.name][name] for member in members]
        floats = [output for output in outputs if is_inexact(output.dtype)]
        if len({f.dtype for f in floats}) > 1 and len({f.tolerance for f in floats}) > 1:
            return "the coarsest of its dtypes would blunt the others"
    return None


def _widest(members: Sequence[Recipe], found: Found) -> dict[str, ToleranceOverride]:
    outputs = dict(members[0].outputs or {})
    for name in found[members[0].name]:
        widest: dict[str, Any] = {}
        for member in members:
            for key, value in found[member.name][name].tolerance.given().items():
                widest[key] = max(value, widest.get(key, value))
        outputs[name] = replace(outputs.get(name, ToleranceOverride()), **widest)
    return outputs


def _refuse_other_changes(text: str, path: Path, expected: Sequence[Recipe]) -> None:
    def meaning(recipes: Sequence[Recipe]) -> str:
        return repr([replace(recipe, line=0, tensor_lines={}) for recipe in recipes])

    try:
        is_as_meant = meaning(parse_manifest(text, path)) == meaning(expected)
    except ManifestError:
        is_as_meant = False
    if not is_as_meant:
        raise PersistorError(
            f"{shown(path)} shares `outputs` between entries through an anchor, so nothing was "
            "written. Copy the tolerances in by hand."
        )
