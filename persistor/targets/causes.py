"""Facts about a target's run. `reports/sentences/targets.py` turns them into sentences."""

from collections.abc import Mapping
from dataclasses import dataclass

from persistor.compare.causes import Weakness
from persistor.compare.tolerance import OptionValue
from persistor.results import Agreement, Cause


@dataclass(frozen=True)
class TensorAdapted(Cause):
    """What was done so that a golden's tensor and the target's fit each other."""

    name: str
    is_input: bool
    steps: tuple[Cause, ...]


@dataclass(frozen=True)
class PairedWith(Cause):
    partner: str
    by_shape: bool


@dataclass(frozen=True)
class FromIntermediate(Cause):
    """The target's input was fed one of the golden's intermediates."""


@dataclass(frozen=True)
class Transposed(Cause):
    is_channels_first: bool
    """Whether the target is channels-first. Otherwise the golden is."""


@dataclass(frozen=True)
class Reshaped(Cause):
    shape: tuple[int, ...]


@dataclass(frozen=True)
class DtypeCast(Cause):
    source: str
    result: str


@dataclass(frozen=True)
class Quantised(Cause):
    """The target's tensor holds integers that stand for `(integer - zero_point) * scale`."""

    dtype: str
    scale: float
    zero_point: int


class AlreadyQuantised(Quantised):
    """The golden's input has the same integer dtype, and was fed unchanged."""


class Dequantised(Quantised):
    pass


@dataclass(frozen=True)
class Clipped(Cause):
    low: float
    high: float


@dataclass(frozen=True)
class MuchClipped(Cause):
    """More than `share` of an input is outside the range that the target can represent."""

    name: str
    share: float
    range: Clipped


@dataclass(frozen=True)
class ScoresToMask(Cause):
    axis: int


@dataclass(frozen=True)
class MaskToScores(Cause):
    """The target gives labels, which are compared with the best classes of the golden's scores."""


@dataclass(frozen=True)
class InputNotFed(Cause):
    name: str


@dataclass(frozen=True)
class RunInBatches(Cause):
    batch: int


@dataclass(frozen=True)
class OutputsLeftOut(Cause):
    names: tuple[str, ...]


@dataclass(frozen=True)
class OnlyShapesCompared(Cause):
    names: tuple[str, ...]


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
class TryCalibrate(Cause):
    """An output fails by values, and reaches this agreement under another comparison."""

    agreement: Agreement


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
class SameClasses(Weakness):
    count: int
    total: int
    classes: tuple[int, ...]


@dataclass(frozen=True)
class SamplesAlike(Weakness):
    """A target that always returned the first sample's golden would pass."""

    samples: int
    compare: str


@dataclass(frozen=True)
class LargestError(Cause):
    error: float


@dataclass(frozen=True)
class ValuesDiffer(Cause):
    count: int
    total: int


@dataclass(frozen=True)
class AgreementReached(Cause):
    agreement: Agreement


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
