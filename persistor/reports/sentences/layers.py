"""Sentences about the layer at fault in a converted model, and the table of its layers."""

import math
from collections.abc import Sequence

from persistor.layers.causes import LayerComparison, LayerSymptom, SymptomKind
from persistor.reports.sentences import sentence, words
from persistor.reports.tables import Cell, Span, Table, as_text, code
from persistor.results import LayerRow

_RECALIBRATE = "Quantise the model again, with calibration data that is prepared like these inputs."
_RECONVERT = "Check that the file was converted from this version of the model."
_SYMPTOMS = {
    SymptomKind.NOT_FINITE: (
        "The file has infinite or NaN values here, where the source's values reach {0:.3g}. If "
        "the layer computes in float16, which overflows above 65,504, keep the layer in float32."
    ),
    SymptomKind.CLIPPED: (
        "The file clips {0:.1%} of the values: it holds only {1:.3g} to {2:.3g}, and the source's "
        "values span {3:.3g} to {4:.3g}. " + _RECALIBRATE
    ),
    SymptomKind.RANGE_UNUSED: (
        "The quantised range is mostly unused: it spans {1:.3g} to {2:.3g}, and the values span "
        "only {3:.3g} to {4:.3g}, which is {0:.1%} of that range. " + _RECALIBRATE
    ),
    SymptomKind.TOO_COARSE: (
        "Rounding to {0} destroys the values here, as when the channels have very different "
        "sizes. Keep this layer in float, or normalise the inputs before they reach the model."
    ),
    SymptomKind.WRONG_SCALE: (
        "The scale is wrong: the file's values are {0:.4g} times the source's. Check the scale of "
        "this tensor and of the layer's weights."
    ),
    SymptomKind.STALE_SCALE: (
        "The scale is wrong: it is {0:.4g} times the scale that the next layer's bias was "
        "quantised for. Quantise the model again."
    ),
    SymptomKind.INPUT_RANGE: (
        "The file expects another input range: it multiplies the input by {0:.4g} and adds "
        "{1:.4g}, which the source does not. Convert the model without that step."
    ),
    SymptomKind.OTHER_BIAS: (
        "The layer has another bias: each channel is shifted by a constant. " + _RECONVERT
    ),
    SymptomKind.OTHER_CHANNEL_SCALES: (
        "Each channel has a wrong scale of its own, as with other weights in a batch norm or wrong "
        "per-channel scales. " + _RECONVERT
    ),
    SymptomKind.OTHER_ACTIVATION: (
        "The weights are right, but the file applies another activation than the source's {0}. "
        + _RECONVERT
    ),
    SymptomKind.MISSING_OP: "The source's {0} is missing from the file. " + _RECONVERT,
    SymptomKind.EXTRA_OP: "The file applies {0}, which the source does not. " + _RECONVERT,
    SymptomKind.OTHER_OP: "The file applies {1} where the source has {0}. " + _RECONVERT,
    SymptomKind.FEW_BITS: (
        "The layer's weights have too few bits: they use only {0} levels. Quantise this layer to "
        "8 bits, or keep it in float."
    ),
    SymptomKind.OTHER_WEIGHTS: (
        "The layer has other weights than the source, or other settings such as its padding. "
        + _RECONVERT
    ),
    SymptomKind.OTHER_VALUES: (
        "The file computes other values from the same inputs. Compare this op and its settings in "
        "the two models."
    ),
}
_HEADINGS = ("", "Source node", "Op", "Precision", "Error", "Added", "Explained", "Target tensor")
# The terminal shows this many layers on each side of the layer at fault.
_NEIGHBOURS = 3
_LONGEST_NAME = 40


@words
def _symptom(symptom: LayerSymptom) -> str:
    return _SYMPTOMS[symptom.kind].format(*symptom.facts)


@words
def _comparison(found: LayerComparison) -> str:
    if not (layers := found.layers):
        return comparison_verdict(found)
    centre = layers.index(found.fault or _noisiest(layers))
    start = max(0, centre - _NEIGHBOURS)
    shown = layers if found.lists_all else layers[start : centre + _NEIGHBOURS + 1]
    note = f"{len(shown)} of {len(layers)} layers; --layers lists all" * (len(shown) < len(layers))
    table = layer_table(shown, 1 if found.lists_all else start + 1, note)
    return f"{comparison_verdict(found)}\n{as_text([table])}"


def comparison_verdict(found: LayerComparison) -> str:
    """Returns the text about the layer at fault, without the table of layers."""
    if found.obstacle or not found.layers:
        reason = sentence(found.obstacle) if found.obstacle else "no tensors could be paired."
        return f"The layers could not be compared with the source's: {reason}"
    if (first := found.fault) is None or first.fault is None:
        return (
            f"No layer is blamed. Of the {len(found.layers)} that were paired with the source's, "
            f"'{_noisiest(found.layers).node}' adds the most error."
        )
    kind = "input" if first.op.startswith("Placeholder") else "layer"
    later = sum(layer.fault is not None for layer in found.layers) - 1
    errors = (
        f"adds an error of {percent(first.added_error)}, and its precision explains "
        f"{percent(first.explained_error)}"
    )
    if first.added_error < 2 * first.explained_error:  # The symptom gives the reason for blame.
        errors = f"is at fault, and adds an error of {percent(first.added_error)}"
    lines = [
        f"The {kind} '{first.node}' {errors}.",
        sentence(first.fault),
        f"Later layers that also add too much error: {later}." if later else "",
    ]
    return "\n".join(filter(None, lines))


def _noisiest(layers: Sequence[LayerRow]) -> LayerRow:
    # A tensor that is nearly zero, such as the mean of centred values, is all rounding.
    return max(layers, key=lambda layer: layer.added_error * (layer.explained_error < 1))


def layer_table(layers: Sequence[LayerRow], first: int = 1, note: str = "") -> Table:
    """Returns a table with a row for each of `layers`, numbered from `first`."""
    rows = [_row(number, layer) for number, layer in enumerate(layers, first)]
    return Table(_HEADINGS, rows, note=note, style="layers")


def _row(number: int, layer: LayerRow) -> list[Cell]:
    style = "failed" if layer.fault else ""
    return [
        Span(f"{number}{' >' if layer.fault else ''}", style=style),
        _name(layer.node),
        layer.op,
        layer.precision,
        percent(layer.error),
        Span(percent(layer.added_error), style=style),
        percent(layer.explained_error),
        _name(layer.target_tensor),
    ]


def _name(name: str) -> Span:
    """Shortens a long name to its end. LiteRT joins the names of fused ops with semicolons."""
    first, joint, _ = name.partition(";")
    short = first if len(first) <= _LONGEST_NAME else f"...{first[3 - _LONGEST_NAME :]}"
    short += ";..." if joint else ""
    return code(name) if short == name else Span(short, is_code=True, tooltip=name)


def percent(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "infinite"
    if fraction < 1e-5:
        return "<0.001%"
    return f"{fraction:,.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
