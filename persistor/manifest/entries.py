"""Validates one item under `models:`, and expands it to the fixtures that it asks for.

An *entry* is one such item, after the values of its `matrix` have been filled in. An entry with
`cases` or `each` asks for several fixtures of one model, which are called its *cases*.
"""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from persistor.compare.tolerance import (
    BOUNDS,
    COMMON_KEYS,
    NO_OVERRIDE,
    Tolerance,
    ToleranceOverride,
    comparison,
    comparison_names,
    owners_hint,
)
from persistor.errors import InputError, UsageError, did_you_mean, listed
from persistor.files import shown
from persistor.manifest.input_rules import EachInput, folded, read_input_rule, read_labels
from persistor.manifest.nodes import Fields, YamlNode, choice
from persistor.manifest.spec import (
    COMMAND_PREFIX,
    LAYOUTS,
    TARGET_RUNTIMES,
    AudioInput,
    Builder,
    CodeRef,
    Download,
    FileRef,
    FixtureSpec,
    Input,
    TargetSpec,
    is_per_run,
)
from persistor.tensors import MAX_RUNS, find_name, plain_name
from persistor.wav import check_same_rate

_DEFAULT_KEYS = ("seed", "tolerance", "intermediates", "store_graph", "storage", "runs")
_ENTRY_KEYS = (
    *("name", "model", "builder", "args", "matrix", "depends", "inputs", "outputs", "compare"),
    *("signature", "tags", "weights", "custom_objects", "trust", *_DEFAULT_KEYS),
    *("suite", "dtypes", "with_repairs", "allow_weak", "targets", "cases", "state", "labels"),
)
_SUITE_KEYS = {"name", "suite", "dtypes", "with_repairs", "matrix", *_DEFAULT_KEYS}
_SUITE_KEYS -= {"seed", "runs"}
_TARGET_KEYS = (
    *("model", "names", "tolerance", "outputs", "layout", "runtime", "signature"),
    *("state", "without"),
)
_RUNTIME_OF_FORMAT = {"onnx": "onnxruntime", "tflite": "litert"}
_LONGEST_FILE_NAME = 255
# A folder that contains one of these files counts as a fixture.
_FIXTURE_FILES = ("dtypes", "fixture.json", "frozen_model.pb", "tf_model.txt")
_SHARED_GRAPH = re.compile(r"graph-[0-9a-f]{16}\.pb")


@dataclass(frozen=True, slots=True)
class CaseInputs:
    """The inputs of one item under `cases`. Each overrides the entry's input of the same name."""

    rules: Mapping[str, Input]
    lines: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Entry:
    """One item under `models:` in the manifest that has the key `model` or `builder`."""

    shared: FixtureSpec
    """The settings that all the entry's fixtures share. Without cases, this is the only fixture."""
    cases: Mapping[str, CaseInputs] = field(default_factory=dict)
    each: Mapping[str, EachInput] = field(default_factory=dict)
    default_runs: int | None = None
    """The number of runs for a fixture without a `per_run` input, which counts its own runs."""

    @property
    def name(self) -> str:
        return self.shared.name

    @property
    def line(self) -> int:
        return self.shared.line

    def expand(self) -> list[FixtureSpec]:
        """Returns a spec for each fixture. Raises an InputError if a case's file is unusable."""
        cases = self.cases or self._cases_from_files()
        specs = [self._case_spec(name, case) for name, case in cases.items()]
        if labels := self.shared.labels:
            rows = (replace(labels, row=row, rows=len(specs)) for row in range(len(specs)))
            specs = [replace(spec, labels=row) for spec, row in zip(specs, rows, strict=True)]
        _check_sample_rates(specs)
        return list(map(self._with_default_runs, specs or [self.shared]))

    def _with_default_runs(self, spec: FixtureSpec) -> FixtureSpec:
        if self.default_runs is None or any(map(is_per_run, (spec.inputs or {}).values())):
            return spec
        return replace(spec, runs=self.default_runs)

    def _case_spec(self, name: str, case: CaseInputs) -> FixtureSpec:
        shared, replaced = self.shared, set(map(plain_name, case.rules))
        kept = {
            k: rule for k, rule in (shared.inputs or {}).items() if plain_name(k) not in replaced
        }
        return replace(
            shared,
            name=f"{shared.name}/{name}",
            case=name,
            group=shared.name,
            inputs={**kept, **case.rules} if case.rules else shared.inputs,
            tensor_lines={**shared.tensor_lines, **case.lines},
        )

    def _cases_from_files(self) -> dict[str, CaseInputs]:
        rules: dict[str, dict[str, Input]] = {}
        for name, each in self.each.items():
            try:
                rules[name] = {s: each.rule_for(f) for s, f in _by_stem(each.files()).items()}
            except InputError as error:
                raise InputError(f"input '{name}': {error}") from error
        stems = sorted({stem for by_stem in rules.values() for stem in by_stem})
        for name, by_stem in rules.items():
            if missing := [stem for stem in stems if stem not in by_stem]:
                raise InputError(
                    f"input '{name}' has no file for {listed(missing, 3)}. The files of inputs "
                    "that use the key `each` are paired by name, so add the missing files."
                )
        return {stem: CaseInputs({name: rules[name][stem] for name in rules}) for stem in stems}


@dataclass(frozen=True, slots=True)
class SuiteEntry:
    """A selection of single-op tests, from the manifest key `suite` or from `persistor suite`."""

    patterns: tuple[str, ...] = ("*",)
    dtypes: tuple[str, ...] | None = None
    with_repairs: bool = False
    """Whether to include the cases that TensorFlow can run on a CPU only after a repair."""
    tolerance: ToleranceOverride = NO_OVERRIDE
    intermediates: tuple[str, ...] = ()
    store_graph: bool = True
    is_binary: bool = False
    name: str = ""
    manifest: FileRef | None = None
    line: int = field(default=1, repr=False, compare=False)


@dataclass(frozen=True)
class Defaults:
    """The settings that both `defaults:` and an entry can have."""

    seed: int = 0
    tolerance: Tolerance = field(default_factory=Tolerance)
    intermediates: tuple[str, ...] = ()
    store_graph: bool = True
    is_binary: bool = False
    runs: int | None = None

    def overridden_by(self, fields: Fields) -> "Defaults":
        storage = fields.read("storage", choice(("text", "binary")))
        return Defaults(
            fields.read("seed", YamlNode.whole_number, self.seed),
            _tolerance_of(fields, self.tolerance).over(self.tolerance),
            fields.read("intermediates", _globs, self.intermediates),
            fields.read("store_graph", YamlNode.flag, self.store_graph),
            self.is_binary if storage is None else storage == "binary",
            fields.read("runs", _runs) or self.runs,
        )


def read_defaults(node: YamlNode) -> Defaults:
    return Defaults().overridden_by(Fields(node, "defaults", _DEFAULT_KEYS))


def read_entry(
    node: YamlNode, matrix: Mapping[str, YamlNode], defaults: Defaults
) -> Entry | SuiteEntry:
    """Parses one item under `models:`. `matrix` has the value chosen for each matrix key."""
    fields = Fields(node, "an entry", _ENTRY_KEYS)
    if "name" not in node.mapping():
        raise node.error("the entry has no `name`. Give it the name of its fixture's folder.")
    name = node.mapping()["name"].text().replace("\\", "/")
    if problem := name_problem(name):
        raise node.mapping()["name"].error(
            f"the name {name!r} {problem}. Choose one like `vision/classifier`."
        )
    if "suite" in fields:
        return _read_suite(fields, name, defaults)
    fields.forbid(
        ["dtypes", "with_repairs"], "is allowed only in an entry that has the key `suite`"
    )
    # `compare` applies first, so that `tolerance` may use its options, and last, so that it wins.
    compare = ToleranceOverride(compare=fields.read("compare", choice(comparison_names())))
    own = replace(defaults, tolerance=compare.over(defaults.tolerance)).overridden_by(fields)
    tolerance = compare.over(own.tolerance)
    inputs, outputs = fields.read("inputs", _tensors) or {}, fields.read("outputs", _outputs) or {}
    rules = {tensor: read_input_rule(rule) for tensor, rule in inputs.items()}
    each = {tensor: rule for tensor, rule in rules.items() if isinstance(rule, EachInput)}
    others = {tensor: rule for tensor, rule in rules.items() if not isinstance(rule, EachInput)}
    overrides = {k: _read_tolerance(v, f"output '{k}'", tolerance) for k, v in outputs.items()}
    shared = FixtureSpec(
        name=name,
        model=_read_model(fields, matrix),
        inputs=others if "inputs" in fields else None,
        outputs=overrides or None,
        intermediates=own.intermediates,
        tolerance=tolerance,
        seed=own.seed,
        runs=fields.read("runs", _runs),
        state=fields.read("state", _read_state) or {},
        labels=fields.read("labels", read_labels),
        signature=fields.read("signature", YamlNode.text),
        tags=fields.read("tags", YamlNode.texts),
        weights=fields.read("weights", YamlNode.path),
        custom_objects=fields.read("custom_objects", _custom_objects) or {},
        depends=tuple(file.path() for file in fields.read("depends", YamlNode.items) or ()),
        store_graph=own.store_graph,
        is_binary=own.is_binary,
        trust=fields.read("trust", YamlNode.flag, False),
        allow_weak=fields.read("allow_weak", _globs) or (),
        targets=fields.read("targets", lambda n: _read_targets(n, tolerance, overrides)) or (),
        manifest=node.file,
        line=node.line,
        tensor_lines={tensor: value.key.line for tensor, value in (inputs | outputs).items()},
        key_lines={key: value.key.line for key, value in fields.items()},
    )
    cases = fields.read("cases", lambda n: _read_cases(n, bool(each))) or {}
    return Entry(shared, cases, each, own.runs)


def _read_suite(fields: Fields, name: str, defaults: Defaults) -> SuiteEntry:
    fields.forbid(set(_ENTRY_KEYS) - _SUITE_KEYS, "cannot be used with `suite`")
    if not (patterns := _globs(fields["suite"])):
        raise fields["suite"].error("`suite` selects nothing. List ops, or write `suite: true`.")
    own = defaults.overridden_by(fields)
    return SuiteEntry(
        patterns,
        dtypes=fields.read("dtypes", YamlNode.texts),
        with_repairs=fields.read("with_repairs", YamlNode.flag, False),
        # Each case has its own tolerance, so the one under `defaults` does not apply.
        tolerance=_tolerance_of(fields, Tolerance()),
        intermediates=own.intermediates,
        store_graph=own.store_graph,
        is_binary=own.is_binary,
        name=name,
        manifest=fields.node.file,
        line=fields.node.line,
    )


def _globs(node: YamlNode) -> tuple[str, ...]:
    """Reads a list of globs, or `true` for everything and `false` for nothing."""
    if node.is_flag():
        return ("*",) if node.flag() else ()
    return node.texts()


def _runs(node: YamlNode) -> int:
    if (runs := node.whole_number(least=1)) > MAX_RUNS:
        raise node.error(f"`runs` is {runs:,}, and the limit is {MAX_RUNS:,}. Ask for fewer runs.")
    return runs


def _read_state(node: YamlNode) -> dict[str, str]:
    if not isinstance(node.content, dict):
        raise node.error(
            "`state` must map each input to the output that feeds it in the next run, "
            "as in `state: {h: h_next}`."
        )
    return {name: v.text(f"the output that feeds '{name}'") for name, v in _tensors(node).items()}


def _custom_objects(node: YamlNode) -> dict[str, CodeRef]:
    if isinstance(node.content, dict):
        return {key: value.code(default_name=key) for key, value in node.content.items()}
    return {code.name: code for code in map(YamlNode.code, node.items())}


def _read_model(fields: Fields, matrix: Mapping[str, YamlNode]) -> FileRef | Download | Builder:
    if fields.exactly_one(("model", "builder")) == "builder":
        arguments = {**matrix, **(fields.read("args", YamlNode.mapping) or {})}
        return Builder(fields["builder"].code(), {k: v.value() for k, v in arguments.items()})
    fields.forbid(["args"], "is allowed only in an entry that has the key `builder`")
    node = fields["model"]
    if not isinstance(node.content, dict):
        return Download(_url(node)) if re.match(r"\w{2,}://", node.text()) else node.path()
    download = Fields(node, "model", ("url", "md5", "sha256", "member"))
    member = download.read("member", YamlNode.text)
    return Download(
        _url(download[download.exactly_one(["url"])]),
        download.read("md5", lambda checksum: _hexadecimal(checksum, 32)),
        download.read("sha256", lambda checksum: _hexadecimal(checksum, 64)),
        member and member.replace("\\", "/").removeprefix("./"),
    )


def _url(node: YamlNode) -> str:
    try:
        parts = urlsplit(node.text())
    except ValueError as error:  # Its message may quote a password.
        raise node.error(f"{node.name} is not a valid URL. Check the host's name.") from error
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise node.error(f"{node.name} must start with https:// or http://, or be a file's path.")
    if parts.username is not None:
        raise node.error(f"{node.name} contains a user name or password. Remove them.")
    return node.text()


def _hexadecimal(node: YamlNode, digits: int) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", text := node.text().lower()):
        key = node.name
        raise node.error(f"{key} must be {digits} hexadecimal digits; `{key}sum` prints them.")
    return text


def _tensors(node: YamlNode, what: str = "") -> dict[str, YamlNode]:
    return _by_tensor(node.mapping(what).values())


def _outputs(node: YamlNode) -> dict[str, YamlNode]:
    """Reads outputs that are given as names, or as mappings from a name to a tolerance."""
    tolerances: list[YamlNode] = []
    for item in node.items():
        if isinstance(item.content, dict):
            tolerances += item.content.values()
        else:
            item.text("an output")
            tolerances.append(YamlNode(item.file, item.line, "", key_node=item))
    if not tolerances:
        raise node.error("`outputs` is empty. List tensors, or remove the key to use the defaults.")
    return _by_tensor(tolerances)


def _by_tensor(values: Iterable[YamlNode]) -> dict[str, YamlNode]:
    """Returns YAML values by tensor name. Listing a tensor twice, as `x` and `x:0`, is an error."""
    seen: dict[str, YamlNode] = {}
    for value in values:
        if (first := seen.setdefault(plain_name(value.name), value)) is not value:
            line = first.key.line
            raise value.key.error(f"'{value.name}' is already listed on line {line}. Keep one.")
    return {value.name: value for value in seen.values()}


def _tolerance_of(fields: Fields, base: Tolerance) -> ToleranceOverride:
    return fields.read("tolerance", lambda n: _read_tolerance(n, "tolerance", base), NO_OVERRIDE)


def _read_tolerance(node: YamlNode, what: str, base: Tolerance) -> ToleranceOverride:
    """Parses a tolerance that overrides `base`. The valid keys depend on its `compare` setting."""
    if node.is_null():
        return NO_OVERRIDE
    named = node.mapping(what).get("compare")
    compare = choice(comparison_names())(named) if named and not named.is_null() else None
    in_effect = compare or base.compare
    option_keys = comparison(in_effect).options
    for key, value in node.mapping().items():
        if key not in option_keys and (hint := owners_hint(key)):
            raise value.key.error(f"`{key}` cannot be used with `compare: {in_effect}`.{hint}")
    fields = Fields(node, what, (*COMMON_KEYS, *option_keys))
    bounds = {key: fields.read(key, YamlNode.number) for key in BOUNDS}
    options = {key: fields[key].value() for key in option_keys if key in fields}
    for key, option in options.items():  # One by one, so that an error has the option's own line.
        try:
            ToleranceOverride.of({"compare": compare, key: option}, base)
        except UsageError as error:
            raise fields[key].error(str(error)) from error
    try:
        override = ToleranceOverride.of({**bounds, "compare": compare, **options}, base)
        override.over(base)
    except UsageError as error:
        raise node.error(str(error)) from error
    return override


def _read_targets(
    node: YamlNode, tolerance: Tolerance, outputs: Mapping[str, ToleranceOverride]
) -> tuple[TargetSpec, ...]:
    """Parses the key `targets`. Each target inherits the entry's and the outputs' tolerances."""
    if not isinstance(node.content, dict):
        raise node.error("each target needs a name, as in `int8: {model: int8.tflite}`.")
    by_output = {plain_name(name): override.over(tolerance) for name, override in outputs.items()}
    return tuple(_read_target(target, tolerance, by_output) for target in node.content.values())


def _read_target(
    node: YamlNode, inherited: Tolerance, by_output: Mapping[str, Tolerance]
) -> TargetSpec:
    key, name = node.key, node.key.text("a target's name")
    has_model = isinstance(node.content, dict) and {"model", "runtime"} & node.content.keys()
    if name in _TARGET_KEYS and not has_model:
        raise key.error(f"`{name}` belongs under a target's name, as in `int8: {{{name}: ...}}`.")
    if isinstance(node.content, str):  # `int8: a.tflite` is short for `int8: {model: a.tflite}`.
        node = YamlNode(key.file, key.line, {"model": node})
    fields = Fields(node, f"target '{name}'", _TARGET_KEYS)
    runtime = fields.read("runtime", _read_runtime)
    if "model" not in fields and runtime in (None, *TARGET_RUNTIMES):
        raise key.error(f"target '{name}' has no `model` key. Set it to the converted file.")
    if runtime not in (None, "litert", "tensorflow"):
        fields.forbid(["signature"], "applies only to a SavedModel or a .tflite file")
    files = [file.path() for file in fields.read("model", YamlNode.items) or ()]
    if "model" in fields and not files:
        raise fields["model"].error("`model` is an empty list. Name the converted file.")
    if len(files) > 1 and runtime in (None, *TARGET_RUNTIMES):
        raise fields["model"].error(
            f"target '{name}' has several files, so it needs a function that joins them. "
            "Add `runtime: file.py:function` to the target."
        )
    own = _tolerance_of(fields, inherited)
    outputs, names = fields.read("outputs", _outputs) or {}, fields.read("names", _tensors) or {}
    overrides = {}
    for output, value in outputs.items():
        of_entry = by_output.get(find_name(output, by_output) or "", inherited)
        overrides[output] = _read_tolerance(value, f"output '{output}'", own.over(of_entry))
    layouts = fields["layout"].content if "layout" in fields else None
    places: dict[tuple[str, ...], str] = {(): key.place}
    places |= {(field_name,): value.key.place for field_name, value in fields.items()}
    state = fields["state"].content if "state" in fields else None
    by_field = {"outputs": outputs, "names": names, "layout": layouts, "state": state}
    for field_name, tensors in by_field.items():
        if isinstance(tensors, dict):
            places |= {(field_name, tensor): value.key.place for tensor, value in tensors.items()}
    return TargetSpec(
        name,
        model=files[0] if files else None,
        runtime=runtime,
        names={golden: value.text(f"the name for '{golden}'") for golden, value in names.items()},
        tolerance=own,
        outputs=overrides or None,
        layout=fields.read("layout", _read_layout),
        signature=fields.read("signature", YamlNode.text),
        more_files=tuple(files[1:]),
        state=fields.read("state", _read_state) or {},
        without=fields.read("without", YamlNode.texts) or (),
        directory=node.file.path.parent,
        places=places,
    )


def _read_layout(node: YamlNode) -> dict[str, str] | str:
    read = choice(LAYOUTS)
    if isinstance(node.content, dict):
        return {k: read(replace(value, key_node=node.key)) for k, value in node.content.items()}
    return read(node)


def _read_runtime(node: YamlNode) -> CodeRef | str:
    """Parses a target's `runtime` key. Errors never show a command, which may contain a secret."""
    text = node.text()
    if text.startswith(COMMAND_PREFIX):
        try:
            words = shlex.split(text.removeprefix(COMMAND_PREFIX))
        except ValueError as error:
            raise node.error(f"cannot parse the command in `runtime`: {error}.") from error
        if not words:
            raise node.error(f"`runtime` has no command. Write one after `{COMMAND_PREFIX}`.")
        return text
    if text in TARGET_RUNTIMES:
        return text
    if re.search(r"[\s=]", text) and not re.search(r"\.py:\w+$", text):
        raise node.error(f"`runtime` looks like a command. Start it with `{COMMAND_PREFIX}`.")
    if ".py" in text:
        return node.code()
    hint = did_you_mean(_RUNTIME_OF_FORMAT.get(text, text), TARGET_RUNTIMES)
    raise node.error(
        f"runtime is '{text}'.{hint} A target's `runtime` can be {', '.join(TARGET_RUNTIMES)}, "
        f"file.py:function or '{COMMAND_PREFIX}COMMAND'."
    )


def _read_cases(node: YamlNode, entry_has_each: bool) -> dict[str, CaseInputs]:
    if not node.mapping():
        raise node.error("`cases` is empty. Add at least one case, or remove the key.")
    cases, seen = {}, dict[str, str]()
    for name, case in node.mapping().items():
        if problem := _case_name_problem(name):
            raise case.key.error(f"the case {name!r} {problem}. Choose a name like `short`.")
        if (other := seen.setdefault(folded(name), name)) != name:
            raise case.key.error(
                f"the cases '{name}' and '{other}' would share a folder on macOS and Windows. "
                "Rename one."
            )
        given = {} if case.is_null() else _tensors(case, f"case '{name}'")
        if "inputs" in given and _is_mapping_of_rules(given["inputs"]):
            raise given["inputs"].key.error(
                f"case '{name}' must list its inputs directly. Remove the key `inputs`."
            )
        rules = {tensor: read_input_rule(rule) for tensor, rule in given.items()}
        plain = {tensor: rule for tensor, rule in rules.items() if not isinstance(rule, EachInput)}
        if entry_has_each or len(plain) < len(rules):
            raise case.key.error(
                "the key `each` makes one case per file, so it cannot be used with `cases`. "
                "Move `each` to a separate entry, or vary the other inputs with a `matrix`."
            )
        cases[name] = CaseInputs(plain, {tensor: rule.key.line for tensor, rule in given.items()})
    return cases


def _is_mapping_of_rules(node: YamlNode) -> bool:
    """Whether `node` maps names to mappings, so it lists several inputs and is not one input."""
    values = node.content.values() if isinstance(node.content, dict) else ()
    return bool(values) and all(isinstance(value.content, dict) for value in values)


def _check_sample_rates(cases: Iterable[FixtureSpec]) -> None:
    """Raises an InputError if one input's WAV files differ in rate, unless all of them set `rate`.

    A model gets only the samples, so it would hear a file of another rate at the wrong speed.
    """
    by_input: dict[str, list[AudioInput]] = {}
    for case in cases:
        for name, rule in (case.inputs or {}).items():
            if isinstance(rule, AudioInput):
                by_input.setdefault(plain_name(name), []).append(rule)
    for name, clips in by_input.items():
        try:
            if any(clip.rate is None for clip in clips):
                check_same_rate(dict.fromkeys(clip.files[0].path for clip in clips))
        except InputError as error:
            raise InputError(f"input '{name}': {error}") from error


def _by_stem(files: Sequence[FileRef]) -> dict[str, FileRef]:
    """Returns the files by the name of their case, which must be a unique, valid folder name.

    That is the file's name without extension. If several folders use one name, as the classes of a
    data set do, every name starts with its folders: `cat/1.png` is `cat_1`.
    """
    stems = [file.path.stem for file in files]
    if len({*map(folded, stems)}) < len({(f.path.parent, folded(f.path.stem)) for f in files}):
        paths = [file.path.absolute() for file in files]
        root = os.path.commonpath([path.parent for path in paths])
        stems = ["_".join([*path.parent.relative_to(root).parts, path.stem]) for path in paths]
    seen: dict[str, tuple[str, FileRef]] = {}
    for stem, file in zip(stems, files, strict=True):
        if problem := _case_name_problem(stem):
            raise InputError(
                f"the file {shown(file.path)!r} gives its name to a case, but that name {problem}. "
                "Rename the file."
            )
        taken, other = seen.setdefault(folded(stem), (stem, file))
        if other is not file:
            where = "" if taken == stem else " on macOS and Windows"
            raise InputError(
                f"{shown(other.path)} and {shown(file.path)} have the same stem, "
                f"so both would be the case '{taken}'{where}. Rename one."
            )
    # macOS may store an accented letter as two characters, where git and other systems use one.
    return {unicodedata.normalize("NFC", stem): file for stem, file in seen.values()}


def name_problem(name: str) -> str | None:
    """Returns why `name` cannot be a path below the golden folder, or None if it can."""
    parts = name.split("/")
    if name.startswith("/") or re.match(r"[A-Za-z]:/", name) or ".." in parts:
        return "would leave the golden folder"
    if any(not part.strip() for part in parts):
        return "has an empty part"
    if any(part.startswith(".") for part in parts):
        return "has a part that starts with a dot"
    categories = set(map(unicodedata.category, name))
    if "Cs" in categories:
        return "contains bytes that are not text in this locale's encoding"
    if "Cc" in categories:
        return "contains a control character"
    if any(len(part.encode()) > _LONGEST_FILE_NAME for part in parts):
        return f"has a part of over {_LONGEST_FILE_NAME} bytes"
    if any(part.lower() in _FIXTURE_FILES for part in parts[1:]):
        return "has a part that is reserved for a fixture's own files"
    return None


def _case_name_problem(name: str) -> str | None:
    if "/" in name or "\\" in name:
        return "contains a slash"
    if name.lower() in _FIXTURE_FILES or _SHARED_GRAPH.fullmatch(name.lower()):
        return "is reserved for a fixture's own files"
    return name_problem(name)
