"""Why a tensor failed its comparison, why a golden is weak, and what `calibrate` measured.

These classes hold only facts. `reports/sentences/comparisons.py` turns them into sentences.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from persistor.results import Agreement, Cause, TensorResult

MOST_EXAMPLES = 5
"""The number of failed tensors, wrong samples or wrong boxes that a cause lists."""

Index = tuple[int, ...]


@dataclass(frozen=True)
class FailedTensors(Cause):
    """The result failed because of the tensors in `first`, and `more` other tensors."""

    first: tuple[TensorResult, ...]
    more: int


def failures(tensors: Iterable[TensorResult]) -> tuple[FailedTensors, ...]:
    """Returns one FailedTensors cause if any of `tensors` failed, or else an empty tuple."""
    failed = tuple(tensor for tensor in tensors if not tensor.passed)
    first = failed[:MOST_EXAMPLES]
    return (FailedTensors(first, len(failed) - len(first)),) if failed else ()


@dataclass(frozen=True)
class MissingTensor(Cause):
    """The golden has this tensor, and the actual values do not."""


@dataclass(frozen=True)
class WrongShape(Cause):
    actual: tuple[int, ...]
    golden: tuple[int, ...]


@dataclass(frozen=True)
class WrongDtype(Cause):
    actual: str
    golden: str


@dataclass(frozen=True)
class WrongValues(Cause):
    """Some values are outside the tolerance. `index`, `golden` and `actual` describe the worst."""

    differing: int
    total: int
    index: Index
    golden: np.generic | bytes
    actual: np.generic | bytes
    is_finite: bool = True
    """False if NaN or an infinity is on only one side, so that no rtol or atol could pass."""
    nans: tuple[int, int] | None = None
    """If only NaNs differ: (NaNs only in the golden, NaNs only in the actual tensor)."""
    passes_with: tuple[tuple[str, float], ...] | None = None
    """Settings such as ("atol", 0.01). Each alone makes the tensor pass. None means no advice."""


class RowOrder(Enum):
    """How the actual rows were ordered before their values were compared."""

    CLOSEST = auto()
    SINGLE_ROW = auto()
    MATCHED_BOXES = auto()


@dataclass(frozen=True)
class WrongRows(Cause):
    agreement: Agreement
    values: WrongValues
    order: RowOrder
    axis: int


@dataclass(frozen=True)
class ComparedByValues(Cause):
    """The comparison `compare` cannot apply to this tensor, so its values were compared."""

    values: WrongValues
    compare: str
    error: str
    """The message of the comparison's UnsuitableError."""


@dataclass(frozen=True)
class OutsideBounds(Cause):
    """The comparison `compare` has an `rtol` or `atol` beside it, which some values exceed."""

    values: WrongValues
    compare: str


@dataclass(frozen=True)
class GrossSample(Cause):
    """One sample is so wrong that no share excuses it."""

    sample: int
    is_finite: bool = True
    """False if the sample has NaN or an infinity on only one side."""
    failure: Cause | None = None
    """Why the tensor fails even with its share, if it does."""


@dataclass(frozen=True)
class LowSnr(Cause):
    db: float
    needed: float
    samples: int
    over_samples: bool
    """False if each sample was measured against its own mean."""
    worst_sample: int
    axis: int
    columns: tuple[int, ...]
    """The columns along `axis` that were judged apart and failed. Empty for the whole output."""


@dataclass(frozen=True)
class WrongScale(Cause):
    change: float
    """0.1 means that the actual magnitudes are 10% larger than the golden's."""
    allowed: float


@dataclass(frozen=True)
class LargeLogError(Cause):
    error: float
    allowed: float


@dataclass(frozen=True)
class WrongDecisions(Cause):
    agreement: Agreement
    threshold: float
    examples: tuple[tuple[Index, float, float], ...]
    """For the first wrong samples: the index, the golden score and the actual score."""


@dataclass(frozen=True)
class BestClasses:
    """The k classes with the highest scores in one sample."""

    classes: tuple[int, ...]
    has_nan: bool = False
    all_equal: bool = False
    by_tie: bool = False


@dataclass(frozen=True)
class WrongClasses(Cause):
    agreement: Agreement
    examples: tuple[tuple[Index, BestClasses, BestClasses], ...]
    """For the first wrong samples: the index, the golden's classes and the actual classes."""


@dataclass(frozen=True)
class LowCosine(Cause):
    """The fields after `agreement` describe the sample with the lowest cosine."""

    agreement: Agreement
    sample: Index
    is_finite: bool
    golden_is_zero: bool
    actual_is_zero: bool


@dataclass(frozen=True)
class MaskEncoding:
    """How to read each pixel's class from the values of a tensor."""

    form: str
    """`labels`, `probabilities` or `scores`."""
    axis: int = -1
    """For scores: the axis of the classes."""
    threshold: float = 0.5
    """For probabilities: a pixel above this value has class 1."""


@dataclass(frozen=True)
class LowMaskIou(Cause):
    agreement: Agreement
    mask: int
    """The mask with the lowest mean IoU."""
    worst_class: tuple[float, float] | None
    """The label and the IoU of that mask's worst class. None if NaN is on only one side."""
    encoding: MaskEncoding
    may_be_boxes: bool


@dataclass(frozen=True)
class Box:
    index: Index
    numbers: tuple[float, ...]


@dataclass(frozen=True)
class WrongBoxes(Cause):
    agreement: Agreement
    missing: int
    missing_examples: tuple[Box, ...]
    extra: int
    extra_examples: tuple[Box, ...]
    worst_pair: tuple[Box, Box] | None
    """The golden box and the actual box of the pair with the lowest IoU."""


@dataclass(frozen=True)
class WrongBoxShape(Cause):
    """A detector's output does not have one row for each of the actual boxes."""

    actual: tuple[int, ...]
    needed: tuple[int, ...]


@dataclass(frozen=True)
class ImpossibleCount(Cause):
    """A detector reports a box count that is not a whole number from 0 to `most`."""

    count: float
    most: int


@dataclass(frozen=True)
class WrongCount(Cause):
    """A detector reports another number of boxes than the golden, first in `sample`."""

    sample: int
    golden: int
    actual: int


@dataclass(frozen=True)
class NoBoxCompared(Cause):
    """No sample on either side has a box that needs a partner."""


@dataclass(frozen=True)
class BoxesNotMatched(Cause):
    """This output was not compared, because another output of the same detector is unusable."""

    because_of: str


class WeaknessKind(Enum):
    NO_VALUES = auto()
    ALL_NAN = auto()
    NEARLY_CONSTANT = auto()
    BELOW_ATOL = auto()
    INTEGER_SCORES = auto()
    TIED_SCORES = auto()
    SAME_CLASSES = auto()
    SAME_DECISIONS = auto()
    CONSTANT_REACHES_COSINE = auto()
    ONE_CLASS_REACHES_IOU = auto()
    FIRST_SAMPLE_PASSES = auto()
    NO_BOXES = auto()


@dataclass(frozen=True)
class Weakness:
    """Why a wrong model could match a golden. Each `kind` uses only some of the fields."""

    kind: WeaknessKind
    count: int = 0
    """The number of values or samples that are weak, out of `total`."""
    total: int = 0
    limit: float = 0
    """The tolerance's atol, k, min or threshold."""
    constant: object = None
    """The constant output that would pass, or the encoding of a mask."""


@dataclass(frozen=True)
class WeakGolden(Cause):
    output: str
    weakness: Weakness


@dataclass(frozen=True)
class NoiseTolerances(Cause):
    """Proposed tolerances that allow `margin` times the noise of each output.

    The noise is how far an output changes with TensorFlow's settings, such as the thread count.
    The largest noise is used, out of `count` settings or `count` cases of an entry.
    """

    margin: float
    count: int
    tolerances: Mapping[str, Mapping[str, object]]
    noise: Mapping[str, TensorResult]
    """The noise of each output, by name. Empty if the manifest entry has cases."""


@dataclass(frozen=True)
class SettingsNotMeasured(Cause):
    settings: str
    errors: tuple[Cause, ...]


class Uncalibrated(Enum):
    SUITE = auto()
    SOME_CASES = auto()
    NO_SETTING_RAN = auto()
    UNBOUNDED_NOISE = auto()
    TOO_MANY_CHANGES = auto()


@dataclass(frozen=True)
class NotCalibrated(Cause):
    reason: Uncalibrated
    tensor: TensorResult | None = None
