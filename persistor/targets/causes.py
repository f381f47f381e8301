"""Facts about a target's run. `reports/sentences/targets.py` turns them into sentences."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from persistor.compare.tolerance import OptionValue
from persistor.results import Agreement, Cause


class AdaptationKind(Enum):
    """A way to adapt a tensor. The comment on each member lists its `Adaptation.facts`."""

    PAIRED_BY_NAMES = auto()  # the port's name
    PAIRED_BY_SHAPE = auto()  # the port's name
    FROM_INTERMEDIATE = auto()
    CHANNELS_FIRST = auto()
    CHANNELS_LAST = auto()
    RESHAPED = auto()  # the sizes of the port's axes
    CAST = auto()  # the old dtype, the new dtype
    QUANTISED = auto()  # the port's dtype, its quantisation
    ALREADY_QUANTISED = auto()  # the port's quantisation
    DEQUANTISED = auto()  # the port's dtype, its quantisation
    CLIPPED = auto()  # the lowest and the highest value that the port can hold
    MUCH_CLIPPED = auto()  # the same two, the input's name, the share that was exceeded
    SCORES_TO_MASK = auto()  # the classes' axis
    MASK_TO_SCORES = auto()
    NOT_FED = auto()  # the input's name
    BATCHES = auto()  # the batch size
    LEFT_OUT = auto()  # the outputs' names
    SHAPE_ONLY = auto()  # the outputs' names

    def of(self, *facts: object) -> "Adaptation":
        return Adaptation(self, facts)


@dataclass(frozen=True)
class Adaptation(Cause):
    """One step, such as a cast, that makes a golden's tensor and a target's tensor compatible."""

    kind: AdaptationKind
    facts: tuple[object, ...]


@dataclass(frozen=True)
class TensorAdapted(Cause):
    name: str
    is_input: bool
    steps: tuple[Cause, ...]


@dataclass(frozen=True)
class SimilarOutput(Cause):
    """A hint that the target's output `port` is close to the golden, perhaps once transposed."""

    port: str
    is_exact: bool
    axes: tuple[int, ...] | None
    """None if no transpose is needed."""
    keys: Mapping[str, object]
    """The `names` or `layout` to add to the target in the manifest, to use this output."""


@dataclass(frozen=True)
class FailureWithHint(Cause):
    failure: Cause
    hint: SimilarOutput


@dataclass(frozen=True)
class NoFittingOutput(Cause):
    """No output of the target can be paired with a golden output. Both are described as text."""

    golden: str
    outputs: tuple[str, ...]
    hint: SimilarOutput | None


@dataclass(frozen=True)
class AmbiguousPairing(Cause):
    are_inputs: bool
    candidates: Mapping[str, tuple[str, ...]]
    names: Mapping[str, str]
    """A value for the target's key `names`, guessed from the tensors' values. May be empty."""
    is_in_manifest: bool


@dataclass(frozen=True)
class OutputOverCases(Cause):
    """A summary of one output's results over all the cases of a manifest entry."""

    agreement: Agreement | None
    cases: int
    passed: int
    largest_error: float | None
    differing: tuple[str, ...]


@dataclass(frozen=True)
class OfOutput(Cause):
    name: str
    cause: Cause


@dataclass(frozen=True)
class CasesPassTogether(Cause):
    """This case alone would fail, but enough samples agree when all cases are counted together."""


@dataclass(frozen=True)
class CasesNotJudged(Cause):
    names: tuple[str, ...]


@dataclass(frozen=True)
class OldGoldenFails(Cause):
    """The golden may be stale: fixture.json is too old to tell, and the model fails `check`."""


@dataclass(frozen=True)
class Reached(Cause):
    """How close an output came to its golden: an Agreement, or else the largest error."""

    figure: Agreement | float


@dataclass(frozen=True)
class TryCalibrate(Reached):
    """An output fails `compare: values`. `figure` is its agreement under another comparison."""


@dataclass(frozen=True)
class Proposal:
    """A tolerance that an output would pass, and the measurement that it is based on."""

    keys: Mapping[str, OptionValue]
    figure: Cause
    is_needed: bool = True
    """False if the output already passes. `keys` then holds its current tolerance."""


@dataclass(frozen=True)
class Thresholds(Cause):
    proposals: Mapping[str, tuple[Proposal, ...]]
    """For each output, the best proposal and then the alternatives."""
    by_output: bool
    """True if the proposals belong under the target's key `outputs`, False for `tolerance`."""


@dataclass(frozen=True)
class NoThreshold(Cause):
    reason: OfOutput
