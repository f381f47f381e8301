"""An entry's cases: those under `cases`, or one for each file under `each`."""

import glob
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from persistor.errors import InputError, did_you_mean, listed
from persistor.files import shown
from persistor.manifest.document import Node
from persistor.manifest.input_rules import read_input, rule_for_file
from persistor.manifest.matrix import MAX_ENTRIES
from persistor.manifest.names import case_name_fault, folded
from persistor.manifest.outputs import refuse_repeats
from persistor.manifest.recipe import Case, EachInput, FileRef, Glob, Input, Recipe
from persistor.manifest.values import pairs
from persistor.tensors import plain_name

# What Windows leaves in a folder of photographs. Hidden files are passed over as well.
_LITTER = ("thumbs.db", "desktop.ini")


def read_cases(node: Node, shared: Mapping[str, Input], base: Path) -> dict[str, Case]:
    """`shared` are the entry's own inputs."""
    if not (named := pairs(node, "cases")):
        raise node.fault("cases is empty, so there would be no fixture. Name some, or remove it.")
    cases, first = {}, dict[str, Node]()
    for name, (key, value) in named.items():
        if fault := case_name_fault(name):
            raise key.fault(f"the case {name!r} {fault}. Choose a name like `short`.")
        if (other := first.setdefault(folded(name), key)) is not key:
            raise key.fault(
                f"the cases '{name}' and '{other.content}' would share a folder on macOS and "
                "Windows. Rename one."
            )
        cases[name] = case = _read_case(value, name, base)
        if any(isinstance(rule, EachInput) for rule in (*shared.values(), *case.inputs.values())):
            raise key.fault(
                "`each` makes cases of its own, so it does not go with `cases`. "
                "Give it an entry of its own, or vary the other inputs with a `matrix`."
            )
    return cases


def _read_case(node: Node, name: str, base: Path) -> Case:
    given = {} if node.is_null() else pairs(node, f"case '{name}'")
    refuse_repeats([key for key, _ in given.values()])
    if "inputs" in given and _is_nested(given["inputs"][1]):
        raise given["inputs"][0].fault(f"case '{name}' lists its inputs directly. Remove `inputs`.")
    return Case(
        {spelling: read_input(rule, spelling, base) for spelling, (_, rule) in given.items()},
        {spelling: key.line for spelling, (key, _) in given.items()},
    )


def _is_nested(node: Node) -> bool:
    """Whether it holds rules and is not one itself, since a tensor may be called `inputs`."""
    inner = node.content.values() if isinstance(node.content, dict) else ()
    return bool(inner) and all(isinstance(value.content, dict) for _, value in inner)


def cases_of(entry: Recipe) -> list[Recipe]:
    """The entry itself where it has no cases, or with its `fault` where they cannot be listed."""
    if not entry.has_cases:
        return [entry]
    try:
        cases = entry.cases or _cases_of_files(entry)
    except InputError as error:
        return [replace(entry, fault=str(error))]
    return [_as_recipe(entry, name, case) for name, case in cases.items()]


def entries_by_case(recipes: Iterable[Recipe]) -> dict[str, str]:
    """The entry's name for the name of each recipe that is a case."""
    return {recipe.name: recipe.entry for recipe in recipes if recipe.case}


def _as_recipe(entry: Recipe, name: str, case: Case) -> Recipe:
    overridden = {plain_name(spelling) for spelling in case.inputs}
    kept = {s: rule for s, rule in (entry.inputs or {}).items() if plain_name(s) not in overridden}
    inputs = {**kept, **case.inputs}
    return replace(
        entry,
        name=f"{entry.name}/{name}",
        case=name,
        cases={},
        inputs=None if entry.inputs is None and not inputs else inputs,
        tensor_lines={**entry.tensor_lines, **case.lines},
    )


def _cases_of_files(entry: Recipe) -> dict[str, Case]:
    rules = {name: r for name, r in (entry.inputs or {}).items() if isinstance(r, EachInput)}
    files = {name: _by_stem(rule, name) for name, rule in rules.items()}
    stems = sorted({stem for found in files.values() for stem in found})
    for name, found in files.items():
        if missing := [stem for stem in stems if stem not in found]:
            raise InputError(
                f"input '{name}' has no file for {listed(missing, 3)}. Inputs under `each` are "
                "paired by their files' stems, so each needs a file of every stem."
            )
    return {
        stem: Case({name: rule_for_file(rule, files[name][stem]) for name, rule in rules.items()})
        for stem in stems
    }


def _by_stem(rule: EachInput, name: str) -> Mapping[str, FileRef]:
    files = dict.fromkeys(file for pattern in rule.globs for file in _matches(pattern, name))
    if len(files) > MAX_ENTRIES:
        raise InputError(
            f"input '{name}': `each` matches {len(files):,} files, and the limit is "
            f"{MAX_ENTRIES:,}. Narrow it."
        )
    first: dict[str, FileRef] = {}
    for file in files:
        if fault := case_name_fault(file.path.stem):
            raise InputError(
                f"input '{name}': the stem of {shown(file.path)!r} names its case, and {fault}. "
                "Rename the file."
            )
        if (other := first.setdefault(folded(file.path.stem), file)) is not file:
            aside = "" if other.path.stem == file.path.stem else " on macOS and Windows"
            raise InputError(
                f"input '{name}': {shown(other.path)} and {shown(file.path)} have the same stem, "
                f"so both would be the case '{other.path.stem}'{aside}. Rename one."
            )
    # macOS may spell an accent as two characters, where git and the other systems have one.
    return {unicodedata.normalize("NFC", file.path.stem): file for file in first.values()}


def _matches(pattern: Glob, name: str) -> Iterator[FileRef]:
    literal = pattern.base / pattern.text
    text = pattern.text
    if literal.exists():  # Its name may hold brackets.
        text = glob.escape(text) + ("/*" if literal.is_dir() else "")
    # Unlike Path.glob, it takes absolute patterns and passes over hidden files.
    found = map(Path, sorted(glob.glob(text, root_dir=pattern.base, recursive=True)))  # noqa: PTH207
    files = [p for p in found if not (pattern.base / p).is_dir() and p.name.lower() not in _LITTER]
    if not files:
        raise InputError(f"input '{name}': `each: {pattern.text}` matches no file.{_hint(literal)}")
    for path in files:
        label = path.name if path.is_absolute() else str(PurePosixPath(*path.parts))
        yield FileRef(pattern.base / path, label)


def _hint(pattern: Path) -> str:
    folder = pattern if pattern.is_dir() else pattern.parent
    if folder.is_dir():
        names = sorted(child.name for child in folder.iterdir())
        return f" {shown(folder)} holds {listed(names, 3) if names else 'nothing'}."
    siblings = [child.name for child in folder.parent.iterdir()] if folder.parent.is_dir() else []
    return did_you_mean(folder.name, siblings) or " A glob starts at the manifest's folder."
