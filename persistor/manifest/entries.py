"""Reads one entry of the manifest into a Recipe."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from persistor.compare.tolerance import (
    NO_OVERRIDE,
    Tolerance,
    ToleranceOverride,
)
from persistor.manifest import values
from persistor.manifest.cases import read_cases
from persistor.manifest.document import Node
from persistor.manifest.input_rules import read_input
from persistor.manifest.names import read_name
from persistor.manifest.outputs import output_pairs, read_comparison, read_tolerance, refuse_repeats
from persistor.manifest.recipe import Builder, CodeRef, Download, FileRef, Recipe, SuiteSelection
from persistor.manifest.targets import read_targets
from persistor.manifest.values import Fields, flag, items, pairs, text

_DEFAULT_KEYS = ("seed", "tolerance", "intermediates", "store_graph", "storage")
_ENTRY_KEYS = (
    *("name", "model", "builder", "args", "matrix", "depends", "inputs", "outputs", "compare"),
    *("signature", "tags", "weights", "custom_objects", "trust", *_DEFAULT_KEYS),
    *("suite", "dtypes", "with_repairs", "allow_weak", "targets", "cases"),
)
_SUITE_KEYS = (
    *("name", "suite", "dtypes", "with_repairs", "matrix"),
    *("tolerance", "intermediates", "store_graph", "storage"),
)


@dataclass(frozen=True)
class Defaults:
    seed: int = 0
    tolerance: Tolerance = field(default_factory=Tolerance)
    intermediates: tuple[str, ...] = ()
    store_graph: bool = True
    is_binary: bool = False


def read_defaults(node: Node, what: str) -> Defaults:
    return _over(Fields(node, what, _DEFAULT_KEYS), Defaults())


def read_entry(node: Node, chosen: Mapping[str, Node], defaults: Defaults, base: Path) -> Recipe:
    fields = Fields(node, "an entry", _ENTRY_KEYS)
    if "name" not in node.content:
        raise node.fault("the entry has no `name`. Give it the name of its fixture's folder.")
    if "suite" in fields:
        return _read_suite(fields, defaults)
    fields.refuse(["dtypes", "with_repairs"], "is for a `suite`")
    kind = ToleranceOverride(compare=fields.get("compare", read_comparison))
    own = _over(fields, replace(defaults, tolerance=kind.over(defaults.tolerance)))
    tolerance = kind.over(own.tolerance)
    inputs = fields.get("inputs", pairs) or {}
    outputs = fields.get("outputs", output_pairs) or {}
    refuse_repeats([key for key, _ in inputs.values()])
    sources = {name: read_input(value, name, base) for name, (_, value) in inputs.items()}
    overrides = {
        name: read_tolerance(v, f"output '{name}'", tolerance) for name, (_, v) in outputs.items()
    }
    depends = fields.get("depends", lambda listed, _: items(listed)) or ()
    return Recipe(
        name=read_name(fields["name"]),
        model=_read_model(fields, chosen, base),
        inputs=sources if "inputs" in fields else None,
        outputs=overrides or None,
        intermediates=own.intermediates,
        tolerance=tolerance,
        seed=own.seed,
        signature=fields.get("signature", text),
        tags=fields.get("tags", values.texts),
        weights=fields.get("weights", lambda file, what: values.file_ref(file, what, base)),
        custom_objects=fields.get("custom_objects", lambda n, _: _custom_objects(n, base)) or {},
        depends=tuple(values.file_ref(file, "depends", base) for file in depends),
        store_graph=own.store_graph,
        is_binary=own.is_binary,
        cases=fields.get("cases", lambda listed, _: read_cases(listed, sources, base)) or {},
        trust=bool(fields.get("trust", flag)),
        allow_weak=fields.get("allow_weak", _all_or_globs) or (),
        targets=fields.get("targets", lambda n, _: read_targets(n, tolerance, overrides, base))
        or (),
        manifest=node.file,
        line=node.line,
        tensor_lines={name: k.line for name, (k, _) in (inputs | outputs).items()},
    )


def _read_suite(fields: Fields, defaults: Defaults) -> Recipe:
    """Each case has a tolerance of its own, which the manifest's defaults leave alone."""
    fields.refuse(
        [key for key in _ENTRY_KEYS if key not in _SUITE_KEYS], "does not go with `suite`"
    )
    if not (patterns := _all_or_globs(fields["suite"], "suite")):
        raise fields["suite"].fault("suite selects nothing. List ops, or write `suite: true`.")
    override = fields.get("tolerance", lambda node, what: read_tolerance(node, what, Tolerance()))
    own = _over(fields, defaults)
    return Recipe(
        name=read_name(fields["name"]),
        model=SuiteSelection(
            patterns,
            fields.get("dtypes", values.texts),
            override or NO_OVERRIDE,
            bool(fields.get("with_repairs", flag)),
        ),
        intermediates=own.intermediates,
        store_graph=own.store_graph,
        is_binary=own.is_binary,
        manifest=fields.node.file,
        line=fields.node.line,
    )


def _over(fields: Fields, base: Defaults) -> Defaults:
    seed = fields.get("seed", values.whole_number)
    intermediates = fields.get("intermediates", _all_or_globs)
    store_graph = fields.get("store_graph", flag)
    storage = fields.get("storage", values.choice(("text", "binary")))
    override = fields.get(
        "tolerance", lambda node, what: read_tolerance(node, what, base.tolerance)
    )
    return Defaults(
        base.seed if seed is None else seed,
        (override or NO_OVERRIDE).over(base.tolerance),
        base.intermediates if intermediates is None else intermediates,
        base.store_graph if store_graph is None else store_graph,
        base.is_binary if storage is None else storage == "binary",
    )


def _all_or_globs(node: Node, what: str) -> tuple[str, ...]:
    if isinstance(node.content, str) and node.content.lower() in values.TRUTH:
        return ("*",) if flag(node, what) else ()
    return values.texts(node, what)


def _custom_objects(node: Node, base: Path) -> dict[str, CodeRef]:
    what = "a custom object"
    if isinstance(node.content, dict):
        return {k: values.code_ref(v, what, base, k) for k, (_, v) in node.content.items()}
    return {code.name: code for code in (values.code_ref(i, what, base) for i in items(node))}


def _read_model(
    fields: Fields, chosen: Mapping[str, Node], base: Path
) -> FileRef | Download | Builder:
    if fields.one_of(("model", "builder"), "an entry") == "builder":
        arguments = {key: value for key, (_, value) in (fields.get("args", pairs) or {}).items()}
        given = {key: values.plain_value(value) for key, value in {**chosen, **arguments}.items()}
        return Builder(values.code_ref(fields["builder"], "builder", base), given)
    fields.refuse(["args"], "is for a `builder`")
    node = fields["model"]
    if isinstance(node.content, dict):
        return _read_download(Fields(node, "model", ("url", "md5", "sha256", "member")))
    if re.match(r"\w{2,}://", text(node, "model")):
        return Download(_url(node, "model"))
    return values.file_ref(node, "model", base)


def _read_download(fields: Fields) -> Download:
    fields.one_of(["url"], "a model given as a mapping")
    member = fields.get("member", text)
    return Download(
        _url(fields["url"], "url"),
        fields.get("md5", lambda node, what: _checksum(node, what, 32)),
        fields.get("sha256", lambda node, what: _checksum(node, what, 64)),
        member and member.replace("\\", "/").removeprefix("./"),
    )


def _url(node: Node, what: str) -> str:
    url = text(node, what)
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise node.fault(f"{what} is not a URL: {error}.") from error
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise node.fault(f"{what} must start with https:// or http://. Give a file by its path.")
    if parts.username is not None:
        raise node.fault(f"{what} holds a user name, which the fixture would publish. Remove it.")
    return url


def _checksum(node: Node, what: str, digits: int) -> str:
    spelt = text(node, what).lower()
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", spelt):
        raise node.fault(f"{what} must be {digits} hexadecimal digits; `{what}sum` prints them.")
    return spelt
