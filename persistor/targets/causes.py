"""Facts about a target's run. `reports/sentences/targets.py` turns them into sentences."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from persistor.compare.tolerance import OptionValue
from persistor.results import Agreement, Cause


class AdaptationKind(Enum):
    """Each comment lists the `facts` that go with the kind."""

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
    """One thing that was done so that the golden's tensors and the target's fit each other."""

    kind: AdaptationKind
    facts: tuple[object, ...]


@dataclass(frozen=True)
class TensorAdapted(Cause):
    name: str
    is_input: bool
    steps: tuple[Cause, ...]


@dataclass(frozen=True)
class SimilarOutput(Cause):
    """The golden's values are close to those of the target's output `port`, after a transpose."""

    port: str
    is_exact: bool
    axes: tuple[int, ...] | None
    """None if no transpose is needed."""
    keys: Mapping[str, object]
    """The target's keys that would make this pairing."""


@dataclass(frozen=True)
class FailureWithHint(Cause):
    failure: Cause
    hint: SimilarOutput


@dataclass(frozen=True)
class NoFittingOutput(Cause):
    """No output of the target can be paired with a golden output. Tensors are given as text."""

    golden: str
    outputs: tuple[str, ...]
    hint: SimilarOutput | None


@dataclass(frozen=True)
class AmbiguousPairing(Cause):
    are_inputs: bool
    candidates: Mapping[str, tuple[str, ...]]
    names: Mapping[str, str]
    """The `names` that the values suggest, if any."""
    is_in_manifest: bool


@dataclass(frozen=True)
class OutputOverCases(Cause):
    """How one output did in all the cases of an entry."""

    agreement: Agreement | None
    cases: int
    passed: int
    largest_error: float | None
    differing: tuple[str, ...]


@dataclass(frozen=True)
class OfOutput(Cause):
    """Says which output `cause` is about."""

    name: str
    cause: Cause


@dataclass(frozen=True)
class CasesPassTogether(Cause):
    """This case alone would fail, but the required share is reached over all the cases."""


@dataclass(frozen=True)
class CasesNotJudged(Cause):
    names: tuple[str, ...]


@dataclass(frozen=True)
class OldGoldenFails(Cause):
    """The golden's record cannot show if it is stale, and the entry's own model does not match."""


@dataclass(frozen=True)
class Reached(Cause):
    """What an output reached: an agreement, or else the largest error."""

    figure: Agreement | float


@dataclass(frozen=True)
class TryCalibrate(Reached):
    """An output fails by values, but reaches this agreement under another comparison."""


@dataclass(frozen=True)
class Proposal:
    """A tolerance that an output would pass, and the measured figure that it is based on."""

    keys: Mapping[str, OptionValue]
    figure: Cause
    is_needed: bool = True
    """False if the output passes already. `keys` are then the ones that it has."""


@dataclass(frozen=True)
class Thresholds(Cause):
    proposals: Mapping[str, tuple[Proposal, ...]]
    """For each output, the best proposal and then the alternatives."""
    by_output: bool
    """Whether they go under the target's `outputs`, and not under its `tolerance`."""


@dataclass(frozen=True)
class NoThreshold(Cause):
    reason: OfOutput
