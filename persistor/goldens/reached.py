"""The files that a model reads although its entry does not name them. Nothing is run."""

import ast
import json
import os
from collections.abc import Iterator
from pathlib import Path

_IMPORTING_CALLS = ("import_module", "__import__")


def reached_from(file: Path) -> list[Path]:
    """The modules that a Python file imports, a map's weight shards, a checkpoint's vocabulary."""
    if file.suffix == ".py":
        return _imported_modules(file)
    if file.name.endswith(".weights.json"):
        return _shards(file)
    if file.name == "config.json" and (shards := file.with_name("model.weights.json")).is_file():
        return [shards, *_shards(shards)]
    return _vocabularies(file) if file.suffix == ".meta" else []


def linked_files(folder: Path) -> list[Path]:
    """The files below a folder that lie behind a link to another folder."""
    found, seen = [], set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        subfolders[:] = [] if real in seen else sorted(set(subfolders) - {"__pycache__"})
        if real not in seen:
            found += [Path(parent, name) for name in sorted(names)]
        seen.add(real)
    direct = set(folder.rglob("*"))
    return [path for path in found if path not in direct and path.is_file()]


def _imported_modules(file: Path) -> list[Path]:
    home = file.resolve().parent
    files = [home / file.resolve().name]
    for importer in files:
        for parts in _imports(importer, importer.parent.relative_to(home).parts):
            files += [path for path in _module_files(home, parts) if path not in files]
    # Spelt from the file's own folder, unless the file is a link to another.
    folder = file.parent if file.parent.resolve() == home else home
    return [folder / path.relative_to(home) for path in files[1:]]


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[list[str]]:
    """The dotted name, split, of each module that the file may import."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return  # Running it will say what is wrong.
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name.split(".") for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                start = package[: len(package) - level + 1] if level else ()
                parent = [*start, *(module.split(".") if module else ())]
                yield from ([*parent, alias.name] for alias in names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[first, *_]):
                if called in _IMPORTING_CALLS and isinstance(first, ast.Constant):
                    yield [part for part in str(first.value).split(".") if part.isidentifier()]


def _module_files(home: Path, parts: list[str]) -> Iterator[Path]:
    for length in range(1, len(parts) + 1):
        path = home.joinpath(*parts[:length])
        yield from filter(Path.is_file, (path / "__init__.py", path.with_name(f"{path.name}.py")))


def _shards(weight_map: Path) -> list[Path]:
    try:
        listed = json.loads(weight_map.read_bytes())["weight_map"].values()
        names = {name for item in listed for name in ([item] if isinstance(item, str) else item)}
        return [path for name in sorted(names) if (path := weight_map.parent / name).is_file()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []  # Opening the model will say what is wrong.


def _vocabularies(meta: Path) -> list[Path]:
    graph = meta.read_bytes()
    if b"FromTextFile" not in graph:
        return []
    beside = sorted([*meta.parent.glob("*"), *meta.parent.glob("assets/*")])
    return [path for path in beside if path.is_file() and os.fsencode(path.name) in graph]
