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
    STATE = auto()  # the input's name, the output's name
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
class OtherOrder(Cause):
    """An app that finds the target's inputs or outputs by index gets another order."""

    role: str
    indices: tuple[tuple[str, int, int], ...]
    """Each tensor's name, with its index in the source and its index in the target."""


class FaultKind(Enum):
    """A reason to distrust a target or its goldens. Each comment lists the `Fault.facts`."""

    NOT_FINITE = auto()  # the number of such values, the number of all values
    CONSTANT = auto()
    SCALED = auto()  # the factor
    OFFSET = auto()  # the offset
    SCALED_AND_OFFSET = auto()  # the factor, the offset
    SHIFTED = auto()  # the share of the error that all samples have in common
    LOST_SAMPLE = auto()  # the sample's number
    CONJUGATED = auto()
    MISSING_END = auto()  # the function's name
    EXTRA_END = auto()  # the function's name
    WRONG_SUM = auto()  # the typical sum
    COLUMNS_MOVED = auto()  # the columns
    TOO_NOISY = auto()  # the SNR, the least SNR
    TOO_DIFFERENT = auto()  # the share that agrees, what is counted
    LESS_ACCURATE = auto()  # the source's accuracy, the target's
    INPUTS_EXCHANGED = auto()  # the two inputs
    RED_AND_BLUE = auto()  # the input
    OTHER_RANGE = auto()  # the input, the golden's range, the target's range
    OTHER_RANGE_AND_COLOURS = auto()  # the same
    CLIPPED_INPUT = auto()  # the input, the lowest and the highest value that the target can hold
    CALIBRATED_ON_NOISE = auto()  # the share of the ranges that noise uses, and the samples
    RANGES_UNUSED = auto()
    CUT_AT_SIX = auto()  # the tensor
    COARSE_WEIGHTS = auto()  # the layer's tensor, the number of levels
    RANDOM_INPUTS = auto()
    TOO_FEW_SAMPLES = auto()  # the number of different samples, the least number
    UNEVEN_SAMPLES = auto()  # the number of samples
    ALIKE_SAMPLES = auto()  # the spread, as a share of the size of the values

    def of(self, *facts: object) -> "Fault":
        return Fault(self, facts)


@dataclass(frozen=True)
class Fault(Cause):
    kind: FaultKind
    facts: tuple[object, ...]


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
    snr: float | None = None
    least_snr: float | None = None
    unexcused: int = 0
    """The number of cases that fail in a way which no share excuses."""


@dataclass(frozen=True)
class FirstRunThatDiffers(Cause):
    run: int
    runs: int
    has_state: bool


@dataclass(frozen=True)
class NoisyCase(Cause):
    """An output fails `snr` over all cases, and its error in this case is above the bound."""


@dataclass(frozen=True)
class CannotFail(Cause):
    weakness: Cause


@dataclass(frozen=True)
class Score:
    """How many of `total` labelled samples the source and the target get right."""

    source: int
    target: int
    total: int

    @property
    def drop(self) -> float:
        return (self.source - self.target) / self.total

    @property
    def target_share(self) -> float:
        return self.target / self.total


@dataclass(frozen=True)
class LabelAccuracy(Cause):
    output: str
    overall: Score
    worst_class: int
    """The class that loses the most accuracy. Among equals, the one that the target does worst."""
    worst: Score
    changed: int
    """The number of samples that only one of the two models gets right."""
    allowed_drop: float | None

    @property
    def passed(self) -> bool:
        return self.allowed_drop is None or self.overall.drop <= self.allowed_drop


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
class Unsettled(Cause):
    """The outputs pass, and the layers that would confirm or clear `suspicion` are out of reach."""

    suspicion: Fault


@dataclass(frozen=True)
class FaultWithinThreshold(Cause):
    """The outputs meet their threshold, but the file has a fault inside."""


@dataclass(frozen=True)
class TryCalibrate(Cause):
    """A target without a threshold fails, and its errors look like noise of this SNR."""

    output: str
    snr: float


@dataclass(frozen=True)
class Proposal:
    """A tolerance that an output would pass, and the measurements that it is based on."""

    keys: Mapping[str, OptionValue]
    snr: float | None = None
    agreement: Agreement | None = None


@dataclass(frozen=True)
class Thresholds(Cause):
    proposals: Mapping[str, Proposal]
    keys: Mapping[str, object]
    """The keys to set under the target: `tolerance`, `outputs` or both. Empty if none is needed."""
    accuracy: LabelAccuracy | None = None
    layers: Cause | None = None


@dataclass(frozen=True)
class NoThreshold(Cause):
    is_broken: bool | None
    """False if the goldens cannot tell. None if their outputs cannot, but the layers may."""
    reasons: tuple[Cause, ...] = ()


@dataclass(frozen=True)
class Written(Cause):
    """What `calibrate --write` put into the manifest."""

    manifest: str
    entries: int
    targets: int
    refusals: tuple[str, ...]
