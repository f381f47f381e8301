"""Entries' names: each is a folder under the golden folder, on any system."""

import fnmatch
import re
import unicodedata
from collections.abc import Sequence

from persistor.errors import ManifestError, UsageError, did_you_mean
from persistor.manifest.document import Node
from persistor.manifest.recipe import Recipe
from persistor.manifest.values import text

_LONGEST_PART = 255
# A folder that holds one of these is taken for a fixture.
_RESERVED = ("dtypes", "fixture.json", "frozen_model.pb", "tf_model.txt")
_SHARED_GRAPH = re.compile(r"graph-[0-9a-f]{16}\.pb")


def read_name(node: Node) -> str:
    name = text(node, "name").replace("\\", "/")
    if fault := name_fault(name):
        raise node.fault(f"the name {name!r} {fault}. Choose one like `vision/classifier`.")
    return name


def name_fault(name: str) -> str | None:
    parts = name.split("/")
    if name.startswith("/") or re.match(r"[A-Za-z]:/", name) or ".." in parts:
        return "would leave the golden folder"
    if any(not part.strip() for part in parts):
        return "has an empty part"
    if any(part.startswith(".") for part in parts):
        return "has a part that starts with a dot"
    categories = set(map(unicodedata.category, name))
    if "Cs" in categories:
        return "holds bytes that are not text in this locale's encoding"
    if "Cc" in categories:
        return "holds a control character"
    if any(len(part.encode()) > _LONGEST_PART for part in parts):
        return f"has a part of over {_LONGEST_PART} bytes"
    if any(part in _RESERVED for part in parts[1:]):
        return "has a part that is spelt like a fixture's own file"
    return None


def case_name_fault(name: str) -> str | None:
    if "/" in name or "\\" in name:
        return "holds a slash, although a case is one folder"
    if name.lower() in _RESERVED or _SHARED_GRAPH.fullmatch(name):
        return "is spelt like a fixture's own file"
    return name_fault(name)


def folded(name: str) -> str:
    """Without letter case and accents' encoding, which macOS and Windows ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def refuse_clashes(recipes: Sequence[Recipe]) -> None:
    folders: dict[str, Recipe] = {}
    for recipe in recipes:
        first = folders.setdefault(folded(recipe.name), recipe)
        if first is not recipe:
            is_matrix = first.line == recipe.line
            remedy = "Put each {key} of the matrix in the name." if is_matrix else "Rename one."
            raise ManifestError(
                f"{recipe.place()}: duplicate name '{recipe.name}': line {first.line} has "
                f"'{first.name}'. {remedy}"
            )
    for folder, recipe in folders.items():
        while folder := folder.rpartition("/")[0]:
            if outer := folders.get(folder):
                raise ManifestError(
                    f"{recipe.place()}: '{recipe.name}' is nested inside '{outer.name}' (line "
                    f"{outer.line}), and one fixture cannot lie inside another. Rename one."
                )


def covers(pattern: str, name: str) -> bool:
    """Whether a name, a glob or a folder of names from the command line selects `name`."""
    pattern = pattern.replace("\\", "/").rstrip("/")
    return name == pattern or name.startswith(f"{pattern}/") or fnmatch.fnmatchcase(name, pattern)


def select(
    recipes: Sequence[Recipe], patterns: Sequence[str], others: Sequence[str] = ()
) -> list[Recipe]:
    """The recipes that the patterns cover. Each must cover one, or one of the `others`."""
    if not patterns:
        return list(recipes)
    names = dict.fromkeys([*(recipe.name for recipe in recipes), *others])
    # Where an entry's cases cannot be listed, asking for one of them tells why.
    unlisted = [recipe.name for recipe in recipes if recipe.has_cases]
    chosen: set[str] = set()
    for pattern in patterns:
        found = [pattern] if pattern in names else [n for n in names if covers(pattern, n)]
        found += [name for name in unlisted if pattern.startswith(f"{name}/")]
        if not found:
            hint = did_you_mean(pattern, names)
            raise UsageError(f"'{pattern}' matches no entry.{hint} `persistor list` shows them.")
        chosen.update(found)
    return [recipe for recipe in recipes if recipe.name in chosen]
