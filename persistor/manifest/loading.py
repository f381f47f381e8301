"""Reads a whole manifest: it expands each `matrix` and each entry, and selects fixtures by name."""

import fnmatch
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from persistor.errors import InputError, ManifestError, UsageError, did_you_mean
from persistor.files import decode_text, shown
from persistor.manifest.entries import Defaults, Entry, SuiteEntry, read_defaults, read_entry
from persistor.manifest.input_rules import folded
from persistor.manifest.nodes import MAX_NODES, Fields, YamlNode, parse_document
from persistor.manifest.spec import FixtureSpec, TargetSpec

MAX_BYTES = 32 * 2**20
MAX_ENTRIES = 100_000
_MAX_MATRIX_NODES = 5 * MAX_NODES
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class FailedEntry:
    """An entry whose cases are unknown, because the files under its `each` are missing or clash.

    Its stored cases must not be pruned: the cause may be a typo, or a disk that is not mounted.
    """

    name: str
    place: str
    error: InputError
    targets: tuple[TargetSpec, ...]
    line: int


@dataclass(frozen=True)
class Manifest:
    """A parsed manifest: its fixtures, suite entries and failed entries, in the file's order."""

    members: Sequence[FixtureSpec | FailedEntry | SuiteEntry]

    @property
    def specs(self) -> list[FixtureSpec]:
        return [member for member in self.members if isinstance(member, FixtureSpec)]

    @property
    def failed(self) -> list[FailedEntry]:
        return [member for member in self.members if isinstance(member, FailedEntry)]

    @property
    def suites(self) -> list[SuiteEntry]:
        return [member for member in self.members if isinstance(member, SuiteEntry)]

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    def select(self, patterns: Sequence[str], others: Sequence[str] = ()) -> "Manifest":
        """Returns the members that the patterns match, or all members if there is no pattern.

        A pattern that matches neither a member nor one of the names in `others` is an error.
        """
        if not patterns:
            return self
        names = dict.fromkeys([*self.names, *others])
        unexpanded = [entry.name for entry in self.failed] + [suite.name for suite in self.suites]
        chosen: set[str] = set()
        for pattern in patterns:
            found = [pattern] if pattern in names else [n for n in names if covers(pattern, n)]
            found += [name for name in unexpanded if pattern.startswith(f"{name}/")]
            if not found:
                hint = did_you_mean(pattern, names)
                raise UsageError(
                    f"'{pattern}' matches no entry.{hint} `persistor list` shows the entries."
                )
            chosen.update(found)
        return Manifest([member for member in self.members if member.name in chosen])


def covers(pattern: str, name: str) -> bool:
    """Whether `pattern`, which is a name, a glob or a folder of names, selects `name`."""
    pattern = pattern.replace("\\", "/").rstrip("/")
    return name == pattern or name.startswith(f"{pattern}/") or fnmatch.fnmatchcase(name, pattern)


def read_manifest(path: Path) -> Manifest:
    """Reads a manifest, and expands each entry to its fixtures. `suite` entries stay unexpanded."""
    members: list[FixtureSpec | FailedEntry | SuiteEntry] = []
    for entry in parse_entries(read_manifest_text(path), path):
        if isinstance(entry, SuiteEntry):
            members.append(entry)
            continue
        try:
            members += entry.expand()
        except InputError as error:
            shared = entry.shared
            members.append(
                FailedEntry(entry.name, shared.place(), error, shared.targets, entry.line)
            )
    return Manifest(members)


def parse_specs(text: str, path: Path) -> list[FixtureSpec]:
    """Returns the fixtures that a manifest's text lists, skipping suites. Raises on a bad entry."""
    entries = parse_entries(text, path)
    return [spec for entry in entries if isinstance(entry, Entry) for spec in entry.expand()]


def read_manifest_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ManifestError(
            f"cannot read the manifest {shown(path)}: {error.strerror}. "
            "Pass its path with -m, or create a manifest with `persistor add MODEL`."
        ) from error
    if len(data) > MAX_BYTES:
        raise ManifestError(
            f"{shown(path)} is over {MAX_BYTES >> 20} MiB. Split it, or use `matrix`."
        )
    if "\0" in (text := decode_text(data))[:2]:
        raise ManifestError(f"{shown(path)} is UTF-16 without a byte order mark. Save it as UTF-8.")
    return text


def parse_entries(text: str, path: Path) -> list[Entry | SuiteEntry]:
    """Parses and validates the `text` of the manifest at `path`. It opens no files."""
    root = parse_document(text, shown(path), path)
    if root.is_null():
        raise root.error("the manifest is empty. List entries under `models:`.")
    fields = Fields(root, "the manifest", ("defaults", "models"))
    defaults = fields.read("defaults", read_defaults, Defaults())
    matrices, total = list(map(EntryMatrix, entry_nodes(root))), 0
    for matrix in matrices:
        if (total := total + matrix.count()) > MAX_ENTRIES:
            raise matrix.entry.error(
                f"with this entry the manifest has {total:,} entries, and the limit is "
                f"{MAX_ENTRIES:,}. Shrink the matrix, or split the manifest."
            )
    entries = [
        read_entry(node, chosen, defaults)
        for matrix in matrices
        for node, chosen in matrix.expand()
    ]
    _check_names(entries, shown(path))
    return entries


def entry_nodes(root: YamlNode) -> tuple[YamlNode, ...]:
    if (models := root.mapping().get("models")) is None:
        raise root.error("the manifest has no `models:`. List the entries under that key.")
    if not isinstance(models.content, tuple) and not models.is_null():
        raise models.error("`models` must be a list: start each entry with `- name:`.")
    return () if models.is_null() else models.items()


def _check_names(entries: Sequence[Entry | SuiteEntry], file: str) -> None:
    """Checks that each entry gets a folder of its own, with the same path on every system."""
    by_name: dict[str, Entry | SuiteEntry] = {}
    for entry in entries:
        if (first := by_name.setdefault(folded(entry.name), entry)) is not entry:
            is_matrix = first.line == entry.line and first.name == entry.name
            remedy = (
                "Put each {key} of the matrix in the name, so that every combination gets a "
                "different name."
                if is_matrix
                else "Rename one."
            )
            raise ManifestError(
                f"{file}:{entry.line}: duplicate name '{entry.name}': line {first.line} has "
                f"'{first.name}'. {remedy}"
            )
    parents: dict[str, tuple[str, int]] = {}
    for entry in entries:
        parent = entry.name
        while parent := parent.rpartition("/")[0]:
            if outer := by_name.get(folded(parent)):
                raise ManifestError(
                    f"{file}:{entry.line}: '{entry.name}' is nested inside '{outer.name}' (line "
                    f"{outer.line}), and one fixture cannot be inside another. Rename one."
                )
            other, line = parents.setdefault(folded(parent), (parent, entry.line))
            if other != parent:
                raise ManifestError(
                    f"{file}:{entry.line}: the folders '{parent}' and '{other}' (line {line}) "
                    "would be one folder on macOS and Windows. Spell both names identically."
                )


class EntryMatrix:
    """The combinations of an entry's `matrix`. An entry without one has one empty combination.

    An *axis* is a key of the matrix with its list of values. `exclude` is never an axis.
    """

    def __init__(self, entry: YamlNode) -> None:
        self.entry = entry
        matrix = entry.mapping("an entry").get("matrix")
        axes = dict(matrix.mapping()) if matrix and not matrix.is_null() else {}
        self._exclusions = axes.pop("exclude").items() if "exclude" in axes else ()
        self._axes = {key: values.items() for key, values in axes.items()}
        for key, values in axes.items():
            if not values.items():
                raise values.error(
                    f"matrix: '{key}' has no values, so there would be no fixture. List a value, "
                    "or remove the key."
                )
        self._rules = [self._read_exclusion(exclusion) for exclusion in self._exclusions]

    def count(self) -> int:
        """Counts the matrix's combinations. For speed, ignores `exclude` above MAX_ENTRIES."""
        size = math.prod(map(len, self._axes.values()))
        return sum(1 for _ in self._combinations()) if self._rules and size <= MAX_ENTRIES else size

    def expand(self) -> Iterator[tuple[YamlNode, dict[str, YamlNode]]]:
        """Yields (the entry with each `{key}` filled in, the values by key) per combination."""
        if not (count := self.count()):
            raise self._exclusions[0].error("`exclude` removes every combination. Exclude fewer.")
        if not self._axes:
            yield self.entry, {}
            return
        rest = {key: value for key, value in self.entry.mapping().items() if key != "matrix"}
        if count * sum(value.size for value in rest.values()) > _MAX_MATRIX_NODES:
            raise self.entry.error(
                f"the entry's `matrix` expands to over {_MAX_MATRIX_NODES:,} YAML values. "
                "Split the entry into several."
            )
        name = rest.get("name", self.entry)
        for key in _PLACEHOLDER.findall(name.content) if isinstance(name.content, str) else ():
            self._check_axis(key, name)
        for chosen in self._combinations():
            filled = {k: _fill(value, chosen, as_text=k == "name") for k, value in rest.items()}
            yield replace(self.entry, content=filled), chosen

    def _combinations(self) -> Iterator[dict[str, YamlNode]]:
        for indices in itertools.product(*(range(len(values)) for values in self._axes.values())):
            index = dict(zip(self._axes, indices, strict=True))
            if not any(all(index[key] in rule[key] for key in rule) for rule in self._rules):
                yield {key: values[index[key]] for key, values in self._axes.items()}

    def _read_exclusion(self, exclusion: YamlNode) -> dict[str, set[int]]:
        """Parses one item of `exclude`. Returns the excluded values' indices, by matrix key."""
        if not isinstance(exclusion.content, dict):
            raise exclusion.error(
                "an item of `exclude` must be a mapping, such as {stride: 2}. To pass an argument "
                "called `exclude` to a builder, put it under `args`."
            )
        rule = {}
        for key, given in exclusion.content.items():
            self._check_axis(key, given.key)
            values = [value.value() for value in self._axes[key]]
            named = (given,) if given.value() in values else given.items()
            for item in named:
                if item.value() not in values:
                    hint = did_you_mean(_as_text(item), map(_as_text, self._axes[key]))
                    raise item.error(
                        f"exclude: '{key}' is never '{_as_text(item)}'.{hint or ' Remove it.'}"
                    )
            excluded = [item.value() for item in named]
            rule[key] = {index for index, value in enumerate(values) if value in excluded}
        return rule

    def _check_axis(self, key: str, where: YamlNode) -> None:
        if key not in self._axes:
            raise where.error(f"the matrix has no key '{key}'.{did_you_mean(key, self._axes)}")


def _fill(node: YamlNode, chosen: Mapping[str, YamlNode], as_text: bool = False) -> YamlNode:
    """Fills each `{key}` in `node` from `chosen`. A lone `{key}` keeps the value's type."""
    if isinstance(node.content, tuple):
        return replace(node, content=tuple(_fill(item, chosen) for item in node.content))
    if isinstance(node.content, dict):
        filled: dict[str, YamlNode] = {}
        for value in node.content.values():
            key, new = _fill(value.key, chosen, as_text=True), _fill(value, chosen)
            if (name := str(key.content)) in filled:
                raise key.error(
                    f"the matrix makes the key '{name}' twice, but keys must be unique. Rename or "
                    "remove one."
                )
            filled[name] = new if key is value.key else replace(new, key_node=key)
        return replace(node, content=filled)
    if "{" not in node.content:
        return node
    whole = _PLACEHOLDER.fullmatch(node.content)
    if whole and whole[1] in chosen and not as_text:
        return replace(chosen[whole[1]], key_node=node.key_node)
    text = _PLACEHOLDER.sub(
        lambda m: _as_text(chosen[m[1]]) if m[1] in chosen else m[0], node.content
    )
    return replace(node, content=text)


def _as_text(node: YamlNode) -> str:
    """Formats a matrix value for use inside a name: [1, 2] gives `1x2`, and {a: 1} gives `a1`."""
    if isinstance(node.content, tuple):
        return "x".join(map(_as_text, node.content))
    if isinstance(node.content, dict):
        return "_".join(f"{key}{_as_text(value)}" for key, value in node.content.items())
    return node.content
