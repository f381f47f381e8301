"""One entry of a manifest, with its matrix expanded and its defaults filled in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from persistor.compare import Tolerance, ToleranceOverride
from persistor.compare.tolerance import NO_OVERRIDE
from persistor.compare.weakness import Shortlist
from persistor.errors import ModelError, did_you_mean, listed
from persistor.tensors import Arrays, matching, plain_name

PRESETS = ("deeplab", "inception", "vgg", "hub", "resize_only")
TF1_BILINEAR = "tf1_bilinear"
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", TF1_BILINEAR)
CHANNELS = ("rgb", "bgr", "grey")
LAYOUTS = ("channels_last", "channels_first")
TARGET_RUNTIMES = ("litert", "onnxruntime", "openvino", "tensorflow")
COMMAND_PREFIX = "cmd:"
DISTRIBUTIONS = ("uniform", "normal", "integers")
SPECIAL_VALUES = ("nan", "inf", "-inf", "zero", "-zero", "min", "max", "tiny")
ALL_SPECIAL = ("all",)


@dataclass(frozen=True, slots=True)
class FileRef:
    path: Path
    label: str
    """As fixture.json spells it: relative to the manifest, or the bare name of an absolute path."""


@dataclass(frozen=True, slots=True)
class CodeRef:
    file: FileRef
    name: str


@dataclass(frozen=True, slots=True)
class Download:
    url: str
    md5: str | None = None
    sha256: str | None = None
    member: str | None = None


@dataclass(frozen=True, slots=True)
class Builder:
    code: CodeRef
    arguments: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class SuiteSelection:
    """Cases of the op catalogue. Its recipe stands for one recipe for each of them."""

    patterns: tuple[str, ...]
    dtypes: tuple[str, ...] | None = None
    tolerance: ToleranceOverride = NO_OVERRIDE
    with_repairs: bool = False
    """Whether it takes in the cases that TensorFlow's CPU kernels run only after a repair."""


class ReadyMade(ABC):
    """A graph that comes with its inputs, as each case of the op catalogue does."""

    @abstractmethod
    def description(self) -> dict[str, str | list[str]]:
        """For the record. It changes whenever the graph or the inputs do."""

    @abstractmethod
    def graph(self) -> bytes: ...

    @abstractmethod
    def inputs(self) -> Arrays: ...

    @abstractmethod
    def outputs(self) -> tuple[str, ...]: ...

    @abstractmethod
    def companions(self) -> tuple["ReadyMade", ...]:
        """Those that are likely to be asked for next, and are quicker to compute together."""


@dataclass(frozen=True, slots=True)
class Preprocess:
    """Steps in the order in which they apply. Those that are set overrule the preset's."""

    preset: str | None = None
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


@dataclass(frozen=True, slots=True)
class ImageInput:
    files: tuple[FileRef, ...]
    preprocess: Preprocess


@dataclass(frozen=True, slots=True)
class RandomInput:
    distribution: str = "uniform"
    shape: tuple[int, ...] | None = None
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: float | None = None
    special: tuple[str | float, ...] | None = None


@dataclass(frozen=True, slots=True)
class FileInput:
    file: FileRef
    key: str | None = None


@dataclass(frozen=True, slots=True)
class ValueInput:
    value: Any


@dataclass(frozen=True, slots=True)
class AudioInput:
    files: tuple[FileRef, ...]
    rate: int | None = None
    """The samples a second that each file must have."""
    samples: int | None = None
    """The length to which each clip is cut, or padded with silence."""
    mono: bool = False


@dataclass(frozen=True, slots=True)
class Glob:
    base: Path
    text: str


@dataclass(frozen=True, slots=True)
class EachInput:
    """A case for each file that the globs match."""

    globs: tuple[Glob, ...]
    like: ImageInput | AudioInput | None = None
    """The rule for each, without its files, where options say what kind they are."""
    key: str | None = None


Input = ImageInput | RandomInput | FileInput | ValueInput | AudioInput | EachInput


@dataclass(frozen=True, slots=True)
class Case:
    inputs: Mapping[str, Input]
    """They take the place of the entry's inputs of those names."""
    lines: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Target:
    """A converted model that `check` holds against its entry's goldens. No record mentions it."""

    name: str
    model: FileRef | None
    runtime: CodeRef | str | None = None
    """A function, a command after `cmd:`, or a built-in name; by default the file decides."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The target's own name for a tensor of the golden."""
    tolerance: ToleranceOverride = NO_OVERRIDE
    outputs: Mapping[str, ToleranceOverride] | None = None
    layout: Mapping[str, str] | str | None = None
    """The target's own: for all tensors, or for each by the golden's name."""
    signature: str | None = None
    directory: Path = field(default_factory=Path.cwd)
    """Where a command runs."""
    places: Mapping[tuple[str, ...], str] = field(default_factory=dict, repr=False, compare=False)
    """Lines of the manifest, by the keys that lead to them. Empty where a command made it."""

    def place(self, *keys: str) -> str:
        """Where the target, a key of it, or a tensor under that key stands in the manifest."""
        nearest = (self.places.get(keys[:count]) for count in range(len(keys), -1, -1))
        return next(filter(None, nearest), "")


class _OverrideIndex:
    """The listed outputs' tolerances by the model's names, kept for the spellings last asked of."""

    def __init__(self) -> None:
        self._spellings: Mapping[str, str] | None = None
        self._by_name: dict[str, ToleranceOverride] = {}

    def by_name(
        self, outputs: Mapping[str, ToleranceOverride], spellings: Mapping[str, str]
    ) -> Mapping[str, ToleranceOverride]:
        if spellings is not self._spellings:
            self._spellings, self._by_name = spellings, {}
            for spelling, override in outputs.items():
                plain = plain_name(spelling)
                self._by_name.setdefault(spellings.get(plain, plain), override)
        return self._by_name


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str
    model: FileRef | Download | Builder | SuiteSelection | ReadyMade
    inputs: Mapping[str, Input] | None = None
    outputs: Mapping[str, ToleranceOverride] | None = None
    intermediates: tuple[str, ...] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    seed: int = 0
    signature: str | None = None
    tags: tuple[str, ...] | None = None
    weights: FileRef | None = None
    custom_objects: Mapping[str, CodeRef] = field(default_factory=dict)
    depends: tuple[FileRef, ...] = ()
    store_graph: bool = True
    trust: bool = False
    allow_weak: tuple[str, ...] = ()
    """Globs of the outputs that are known to be weak, and get no warning for it."""
    targets: tuple[Target, ...] = ()
    is_binary: bool = False
    cases: Mapping[str, Case] = field(default_factory=dict)
    case: str | None = None
    """Set, and the last part of `name`, where this is one case of an entry."""
    fault: str = ""
    """Why the entry's cases could not be listed."""
    manifest: str | None = "models.yaml"
    """None where a command made the recipe."""
    line: int = 1
    tensor_lines: Mapping[str, int] = field(default_factory=dict)
    _overrides: _OverrideIndex = field(
        default_factory=_OverrideIndex, init=False, repr=False, compare=False
    )

    @property
    def has_cases(self) -> bool:
        """Whether it stands for one recipe for each case, which `cases_of` gives."""
        rules = (self.inputs or {}).values()
        return bool(self.cases) or any(isinstance(rule, EachInput) for rule in rules)

    @property
    def entry(self) -> str:
        """The name in the manifest."""
        return self.name.rpartition("/")[0] if self.case else self.name

    def place(self, tensor: str | None = None) -> str:
        """Where the entry, or one of its inputs or outputs, stands in the manifest."""
        if self.manifest is None:
            return "suite"
        return f"{self.manifest}:{self.tensor_lines.get(tensor or '', self.line)}"

    def held_to_be_strong(self, outputs: Arrays, spellings: Mapping[str, str]) -> Arrays:
        """Those of the outputs that get a warning if they could hardly fail."""
        allowed = set()
        for glob in self.allow_weak:
            if not (found := matching(spellings.get(plain_name(glob), glob), outputs)):
                hint = did_you_mean(glob, outputs) or f" The outputs: {listed(outputs)}."
                raise ModelError(f"allow_weak: '{glob}' matches no output.{hint}")
            allowed.update(found)
        return Shortlist(outputs, excused=allowed)

    def tolerance_for(self, name: str, spellings: Mapping[str, str]) -> Tolerance:
        """The tolerance of a tensor. `spellings` gives the model's name for each listed output."""
        override = self._overrides.by_name(self.outputs or {}, spellings).get(name)
        return (override or NO_OVERRIDE).over(self.tolerance).respelt(spellings)
