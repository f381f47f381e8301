"""`FixtureSpec`, which says how to make exactly one fixture, and the values that it is built from.

A spec's *description* is the JSON that fixture.json stores under `recipe`. A golden is stale when
its stored description differs from the current one. A change to any `describe` method therefore
makes users' goldens stale, and a new option must be left out of the description when it is unset.
"""

import functools
import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from persistor.compare.tolerance import NO_OVERRIDE, Tolerance, ToleranceFor, ToleranceOverride
from persistor.errors import ModelError, did_you_mean, listed
from persistor.tensors import Arrays, matching, plain_name
from persistor.urls import public_url

PRESETS = ("deeplab", "inception", "vgg", "hub", "resize_only")
TF1_BILINEAR = "tf1_bilinear"
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", TF1_BILINEAR)
DECODERS = ("pillow", "tensorflow")
CHANNELS = ("rgb", "bgr", "grey")
LAYOUTS = ("channels_last", "channels_first")
TARGET_RUNTIMES = ("litert", "onnxruntime", "openvino", "tensorflow", "tfjs")
COMMAND_PREFIX = "cmd:"
DISTRIBUTIONS = ("uniform", "normal", "integers", "ranges")
SPECIAL_VALUES = ("nan", "inf", "-inf", "zero", "-zero", "min", "max", "tiny")
ALL_SPECIAL = ("all",)

Description = dict[str, object]

_URL = re.compile(r"\b(?!file:)\w+://\S+")
_ABSOLUTE_FOLDER = re.compile(r"^(/|[A-Za-z]:[/\\]).+[/\\]|((?<=[\s=,;'\"])|\bfile://)/([^/\s]+/)+")
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|credentials?|(api|access|secret).?key)$", re.I
)
_ENDS_IN_DIGEST = re.compile(r"<[0-9a-f]{8}>$")


@dataclass(frozen=True, slots=True)
class FileRef:
    """A file or folder that the user named, with the label to store for it in fixture.json."""

    path: Path
    label: str
    """The path relative to the manifest, or only the file name if the user's path is absolute."""

    def describe(self) -> str:
        return self.label


@dataclass(frozen=True, slots=True)
class CodeRef:
    """A function or class in a Python file, written as `file.py:name`."""

    file: FileRef
    name: str

    def describe(self) -> str:
        return f"{self.file.label}:{self.name}"


@dataclass(frozen=True, slots=True)
class Download:
    """A model to download. Its URL may contain a secret, so only its `public_url` is shown."""

    url: str = field(repr=False)
    md5: str | None = None
    sha256: str | None = None
    member: str | None = None

    def describe(self) -> Description:
        return _without_none(asdict(self)) | {"url": public_url(self.url)}


@dataclass(frozen=True, slots=True)
class Builder:
    """A user's function that returns the model, with the keyword arguments to call it with."""

    code: CodeRef
    arguments: Mapping[str, object]

    def describe(self) -> Description:
        arguments = _public_argument(dict(sorted(self.arguments.items())))
        return {"builder": self.code.describe(), "arguments": arguments}


class GeneratedGraph(ABC):
    """A graph that persistor generates together with its inputs, such as a case of the op suite."""

    @abstractmethod
    def describe(self) -> Description:
        """Returns a description that changes whenever the graph or its inputs change."""

    @abstractmethod
    def graph(self) -> bytes:
        """Returns the graph as a serialised GraphDef."""

    @abstractmethod
    def inputs(self) -> Arrays: ...

    def later_inputs(self) -> Sequence[Arrays]:
        """Returns the inputs of each run after the first."""
        return ()

    @abstractmethod
    def outputs(self) -> tuple[str, ...]: ...

    @abstractmethod
    def companions(self) -> tuple["GeneratedGraph", ...]:
        """Returns this graph and the others that are faster to run with it in one session."""


ModelSource = FileRef | Download | Builder | GeneratedGraph


@dataclass(frozen=True, slots=True)
class Preprocess:
    """The steps that turn a picture into a tensor, in order. Any set step overrides `preset`."""

    preset: str | None = None
    decoder: str | None = None
    background: tuple[int, int, int] | None = None
    """The RGB colour that shows through the transparent parts of a picture."""
    channels: str | None = None
    crop: float | None = None
    longer_side: int | None = None
    shorter_side: int | None = None
    size: tuple[int, int] | None = None
    filter: str | None = None
    range: tuple[float, float] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    layout: str | None = None

    def describe(self) -> Description:
        return _without_none(asdict(self))


@dataclass(frozen=True, slots=True)
class ImageInput:
    files: tuple[FileRef, ...]
    preprocess: Preprocess
    per_run: bool = False
    """Whether each file is a run of its own, and not a sample in one batch."""

    def describe(self) -> Description:
        labels, steps = [file.label for file in self.files], self.preprocess
        has_jpeg = any(label.lower().endswith((".jpg", ".jpeg")) for label in labels)
        if has_jpeg and steps.filter == TF1_BILINEAR and steps.decoder is None:
            # Version 0.1 used Pillow here. Naming the decoder makes those goldens stale.
            steps = replace(steps, decoder="tensorflow")
        per_run = {"per_run": True} if self.per_run else {}
        return {"image": labels, "preprocess": steps.describe(), **per_run}


@dataclass(frozen=True, slots=True)
class AudioInput:
    files: tuple[FileRef, ...]
    rate: int | None = None
    """The sample rate that each file must have."""
    samples: int | None = None
    """The length to which each clip is cut, or padded with silence."""
    mono: bool = False
    per_run: bool = False

    def describe(self) -> Description:
        options = {"rate": self.rate, "samples": self.samples, "mono": self.mono or None}
        options["per_run"] = self.per_run or None
        return {"audio": [file.label for file in self.files], **_without_none(options)}


@dataclass(frozen=True, slots=True)
class RandomInput:
    distribution: str = "uniform"
    shape: tuple[int, ...] | None = None
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: float | None = None
    special: tuple[str | float, ...] | None = None

    def describe(self) -> Description:
        options = _without_none(asdict(self))
        return {"random": options.pop("distribution"), **options}


@dataclass(frozen=True, slots=True)
class FileInput:
    file: FileRef
    key: str | None = None
    per_run: bool = False
    """Whether the array's first axis counts the runs."""

    def describe(self) -> Description:
        keys = {"file": self.file.label, "key": self.key, "per_run": self.per_run or None}
        return _without_none(keys)


@dataclass(frozen=True, slots=True)
class ValueInput:
    value: object
    per_run: bool = False

    def describe(self) -> Description:
        return {"value": self.value, **({"per_run": True} if self.per_run else {})}


Input = ImageInput | AudioInput | RandomInput | FileInput | ValueInput
"""An *input rule*: it says where the values of one input tensor come from."""


def is_per_run(rule: Input) -> bool:
    return not isinstance(rule, RandomInput) and rule.per_run


@dataclass(frozen=True, slots=True)
class Labels:
    """The true class of each sample of an entry. Goldens do not store labels."""

    source: FileInput | ValueInput
    output: str | None = None
    """The output that predicts the labels, as the manifest names it. None if it is not named."""
    place: str = field(default="", repr=False, compare=False)
    row: int | None = None
    """The position of this fixture among the entry's cases. None if the entry has no cases."""
    rows: int = 1
    """The number of the entry's cases, each of which has one row of the labels."""


@dataclass(frozen=True, slots=True)
class TargetSpec:
    """A converted model, such as a .tflite file, that `persistor check` compares with goldens."""

    name: str
    model: FileRef | None
    runtime: CodeRef | str | None = None
    """What runs the model: a function, a `cmd:` command or a runtime's name. None: by file type."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Maps a tensor's name in the golden to its name in the target."""
    tolerance: ToleranceOverride = NO_OVERRIDE
    outputs: Mapping[str, ToleranceOverride] | None = None
    layout: Mapping[str, str] | str | None = None
    """`channels_first` or `channels_last`, for all of the target's tensors or by tensor name."""
    signature: str | None = None
    more_files: tuple[FileRef, ...] = ()
    """The files after `model`, for a target that is several files which its runtime joins."""
    state: Mapping[str, str] = field(default_factory=dict)
    """Maps an input of the target to the output that feeds it in the next run."""
    without: tuple[str, ...] = ()
    """The inputs of the golden that the target lacks on purpose."""
    directory: Path = field(default_factory=Path.cwd)
    """The working directory of a `cmd:` runtime."""
    places: Mapping[tuple[str, ...], str] = field(default_factory=dict, repr=False, compare=False)
    """The manifest's `file:line` for each key path, such as ("outputs", "y"), for errors."""

    @property
    def files(self) -> tuple[FileRef, ...]:
        return (self.model, *self.more_files) if self.model else ()

    def place(self, *keys: str) -> str:
        """Returns `file:line` of the given keys, or of the nearest key above them that exists."""
        nearest = (self.places.get(keys[:count]) for count in range(len(keys), -1, -1))
        return next(filter(None, nearest), "")


@dataclass(frozen=True, slots=True)
class FixtureSpec:
    """Everything that is needed to make one fixture, with the manifest's defaults filled in."""

    name: str
    """The fixture's folder below the golden folder."""
    model: ModelSource
    inputs: Mapping[str, Input] | None = None
    """The source of each input's values. If None, they are random or the generated graph's."""
    outputs: Mapping[str, ToleranceOverride] | None = None
    """The outputs to store, each with its tolerance. None selects the model's own outputs."""
    intermediates: tuple[str, ...] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    seed: int = 0
    runs: int | None = None
    """The number of runs. If None, it follows from the inputs and from the model's state."""
    state: Mapping[str, str] = field(default_factory=dict)
    """Maps an input to the output that feeds it in the next run."""
    labels: Labels | None = None
    signature: str | None = None
    tags: tuple[str, ...] | None = None
    weights: FileRef | None = None
    custom_objects: Mapping[str, CodeRef] = field(default_factory=dict)
    depends: tuple[FileRef, ...] = ()
    store_graph: bool = True
    trust: bool = False
    allow_weak: tuple[str, ...] = ()
    """Globs of the outputs that get no warning when even wrong values would pass their check."""
    targets: tuple[TargetSpec, ...] = ()
    is_binary: bool = False
    format_warnings: bool = True
    """Whether to warn about files that are too large for a git host."""
    case: str | None = None
    """The last part of `name`, if this fixture is one of the cases of an entry."""
    group: str | None = None
    """A key for fixtures that share work, such as loading a model, and so go to the same worker."""
    manifest: FileRef | None = None
    """The manifest that lists the fixture. None if a command, such as `suite`, asked for it."""
    line: int = field(default=1, repr=False, compare=False)
    tensor_lines: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    key_lines: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)

    @property
    def entry(self) -> str:
        """The fixture's name without the name of its case."""
        return self.name.rpartition("/")[0] if self.case else self.name

    @property
    def input_keys(self) -> tuple[str, ...]:
        """The keys of `describe()` that the values of the inputs depend on."""
        if isinstance(self.model, GeneratedGraph):
            return ("model",)
        return ("name", "seed", "inputs", "runs", "state")

    def place(self, tensor: str = "") -> str:
        """Returns `file:line` of the entry, or of one of the inputs or outputs that it lists."""
        if self.manifest is None:
            return "suite"
        return f"{self.manifest.label}:{self.tensor_lines.get(tensor, self.line)}"

    def key_place(self, key: str) -> str:
        """Returns `file:line` of one of the entry's keys, such as `state`, or else of the entry."""
        return replace(self, line=self.key_lines.get(key, self.line)).place()

    def tolerances(self, model_names: Mapping[str, str]) -> ToleranceFor:
        """Returns a function that gives a tensor's tolerance, by the tensor's name in the model.

        `model_names` maps an output's name in the manifest to its name in the model.
        """
        overrides: dict[str, ToleranceOverride] = {}
        for written, override in (self.outputs or {}).items():
            plain = plain_name(written)
            overrides.setdefault(model_names.get(plain, plain), override)
        default = self.tolerance
        return lambda name: (
            overrides.get(name, NO_OVERRIDE).over(default).with_output_names(model_names)
        )

    def allowed_weak(self, outputs: Collection[str], model_names: Mapping[str, str]) -> set[str]:
        """Returns the outputs that `allow_weak` matches. A glob that matches none is an error."""
        allowed = set()
        for glob in self.allow_weak:
            if not (found := matching(model_names.get(plain_name(glob), glob), outputs)):
                hint = did_you_mean(glob, outputs) or f" The outputs are {listed(outputs)}."
                raise ModelError(f"allow_weak: '{glob}' matches no output.{hint}")
            allowed.update(found)
        return allowed

    def describe(self) -> Description:
        """Returns the settings that affect the fixture's values, as JSON without tolerances."""
        inputs = {plain_name(name): rule.describe() for name, rule in (self.inputs or {}).items()}
        custom_objects = {key: code.describe() for key, code in sorted(self.custom_objects.items())}
        described = {
            "name": self.manifest and self.name,  # `--prune` removes only fixtures with a name.
            "model": self.model.describe(),
            "signature": self.signature,
            "tags": self.tags,
            "weights": self.weights and self.weights.label,
            "custom_objects": custom_objects or None,
            "depends": [file.label for file in self.depends] or None,
            "seed": self.seed if self._uses_seed() else None,
            "inputs": None if self.inputs is None else dict(sorted(inputs.items())),
            "runs": self.runs,
            "state": {plain_name(k): plain_name(v) for k, v in sorted(self.state.items())} or None,
            "outputs": self.outputs and [plain_name(name) for name in self.outputs],
            "intermediates": self.intermediates or None,
            "store_graph": self.store_graph,
            "allow_weak": self.allow_weak or None,
            "storage": "binary" if self.is_binary else None,
            "case": self.case,
        }
        return {key: _as_json(value) for key, value in described.items() if value is not None}

    def _uses_seed(self) -> bool:
        if isinstance(self.model, Builder | GeneratedGraph):
            return isinstance(self.model, Builder)
        return self.inputs is None or any(isinstance(i, RandomInput) for i in self.inputs.values())


def upgraded_description(stored: Mapping[str, object]) -> Description:
    """Returns the `recipe` of an old fixture.json without secrets in the model's URL or `args`."""
    model = stored.get("model")
    if isinstance(model, dict) and isinstance(url := model.get("url"), str):
        return {**stored, "model": model | {"url": public_url(url)}}
    if isinstance(model, dict) and "arguments" in model:
        return {**stored, "model": model | {"arguments": _public_argument(model["arguments"])}}
    return dict(stored)


def _public_argument(value: object, name: object = "") -> object:
    """Returns a builder's argument without secrets and absolute folders, for fixture.json.

    A text that loses a part ends in a digest of the whole, so that any edit makes the golden stale.
    """
    if isinstance(value, dict):
        return {_public_argument(key): _public_argument(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public_argument(item, name) for item in value]
    if not isinstance(value, str) or _ENDS_IN_DIGEST.search(value):
        return value
    public = _ABSOLUTE_FOLDER.sub("", _URL.sub(lambda url: public_url(url[0]), value))
    if _SECRET_NAME.search(str(name)):
        public = ""
    return value if public == value else f"{public}<{_slow_digest(value)}>"


@functools.cache
def _slow_digest(secret: str) -> str:
    """Returns a short hash that is slow to compute, which makes guessing `secret` expensive."""
    data = secret.encode(errors="surrogatepass")
    return hashlib.pbkdf2_hmac("sha256", data, b"persistor", 20_000, dklen=4).hex()


def _without_none(values: Mapping[str, object]) -> Description:
    return {key: value for key, value in values.items() if value is not None}


def _as_json(value: object) -> object:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
