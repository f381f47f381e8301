"""What a comparison of layers found. The text is in `reports.sentences.layers`."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from persistor.results import Cause, Divergence, LayerRow, Result, Status


class SymptomKind(Enum):
    """What can be seen in a faulty layer. Each comment lists the arguments of `of`."""

    NOT_FINITE = auto()  # the largest absolute value in the source
    CLIPPED = auto()  # the share of clipped values, the file's two limits, the source's two
    RANGE_UNUSED = auto()  # the share that is used, the file's two limits, the source's two
    TOO_COARSE = auto()  # the precision
    WRONG_SCALE = auto()  # the factor
    STALE_SCALE = auto()  # the factor
    INPUT_RANGE = auto()  # the factor and the offset that the file applies to the input
    OTHER_BIAS = auto()
    OTHER_CHANNEL_SCALES = auto()
    OTHER_ACTIVATION = auto()  # the source's op
    MISSING_OP = auto()  # the source's op
    EXTRA_OP = auto()  # the file's op
    OTHER_OP = auto()  # the source's op, the file's op
    FEW_BITS = auto()  # the number of levels that the weights use
    OTHER_WEIGHTS = auto()
    OTHER_VALUES = auto()

    def of(self, *facts: float | str) -> "LayerSymptom":
        return LayerSymptom(self, facts)


@dataclass(frozen=True)
class LayerSymptom(Cause):
    kind: SymptomKind
    facts: tuple[float | str, ...]


@dataclass(frozen=True)
class LayerComparison(Cause):
    """The result of comparing a target's inner tensors with those of its source model."""

    layers: tuple[LayerRow, ...] = ()
    obstacle: Cause | None = None
    """Why the layers could not be compared. `layers` is then empty."""
    lists_all: bool = False
    """Whether the text lists every layer, and not only those near the worst one."""

    @property
    def fault(self) -> LayerRow | None:
        """The first layer that adds more error than its precision explains, if there is one."""
        return next((layer for layer in self.layers if layer.fault), None)

    def added_to(self, result: Result) -> Result:
        """Returns `result` with these layers. If the result passed, no layer is blamed."""
        shown, faulty_ops = self, result.faulty_ops
        if result.status is Status.PASSED:
            shown = replace(self, layers=tuple(replace(row, fault=None) for row in self.layers))
        elif (first := self.fault) and first.fault:
            blamed = Divergence(first.node, first.op, causes=(first.fault,), is_first=True)
            faulty_ops = (replace(blamed, target_tensor=first.target_tensor),)
        causes = (*result.causes, shown)
        return replace(result, causes=causes, layers=shown.layers, faulty_ops=faulty_ops)
