"""Sentences for failed tensors and weak goldens.

The sentence for a tensor's cause does not start with the tensor's name. `tensor_line` adds that.
"""

import math
from collections.abc import Iterable

import numpy as np

from persistor.compare import causes
from persistor.compare.causes import Uncalibrated, WeaknessKind
from persistor.compare.differences import FIGURE_ROUNDING
from persistor.compare.kinds.values import MEASURE
from persistor.manifest.editing import flow
from persistor.reports.sentences import sentence, words
from persistor.results import Agreement, TensorResult
from persistor.tensors import shape_text

_BYTES_SHOWN = 80
_CLASSES_SHOWN = 10


def tensor_line(tensor: TensorResult) -> str:
    """Returns the tensor's name and the reason for the failure, or "" if there is no reason."""
    if tensor.cause:
        return f"{tensor.name}: {sentence(tensor.cause)}"
    failed_on = None if tensor.passed else tensor.agreement
    return f"{tensor.name}: {requirement_text(failed_on)}." if failed_on else ""


def failure_text(tensors: Iterable[TensorResult]) -> str:
    """Returns one line for each of the first few failed tensors, or "" if all passed."""
    return "\n".join(map(sentence, causes.failures(tensors)))


def agreement_text(agreement: Agreement) -> str:
    """Returns a phrase such as `top-1 agrees on 16 of 20 samples`."""
    unit = agreement.unit
    if agreement.total == 1:
        unit = "box" if unit == "boxes" else unit.removesuffix("s")
    count = f"{agreement.agreeing:,} of {agreement.total:,} {unit}"
    if agreement.threshold is None:
        verb = "agree" if agreement.measure == MEASURE else "agrees"
        return f"{agreement.measure} {verb} on {count}"
    least = "" if agreement.least is None else f", and the least is {figure_text(agreement.least)}"
    return f"{agreement.measure} reaches {agreement.threshold} on {count}{least}"


def requirement_text(agreement: Agreement) -> str:
    """Returns a phrase such as `top-1 agrees on 16 of 20 samples; 90% must`."""
    needed = f"; {agreement.needed * 100:.10g}% must" if agreement.needed < 1 else ""
    return agreement_text(agreement) + needed


def figure_text(figure: float) -> str:
    """Formats a cosine or an IoU, rounded down, with enough digits to show that it is not 1."""
    if figure >= 1 - FIGURE_ROUNDING:
        return "1"
    digits = max(4, 2 - math.floor(math.log10(1 - figure)))
    rounded = math.floor(figure * 10**digits + 1e-6) / 10**digits
    return f"{rounded:.{digits}f}".rstrip("0").rstrip(".")


def _index_text(index: causes.Index) -> str:
    return str(index[0] if len(index) == 1 else list(index))


def _examples(texts: Iterable[str], total: int) -> str:
    shown = list(texts)
    return "; ".join(shown) + (f"; and {total - len(shown):,} more" if total > len(shown) else "")


@words
def _failed_tensors(cause: causes.FailedTensors) -> str:
    more = [f"{cause.more} more tensors differ."] if cause.more else []
    return "\n".join([*map(tensor_line, cause.first), *more])


@words
def _missing_tensor(_: causes.MissingTensor) -> str:
    return "this tensor is missing, although the golden has it."


@words
def _wrong_shape(cause: causes.WrongShape) -> str:
    return f"shape is {shape_text(cause.actual)}, and the golden's is {shape_text(cause.golden)}."


@words
def _wrong_dtype(cause: causes.WrongDtype) -> str:
    return f"dtype is {cause.actual}, and the golden's is {cause.golden}."


@words
def _wrong_values(cause: causes.WrongValues) -> str:
    sentences = [
        f"{cause.differing:,} of {cause.total:,} values differ; "
        f"worst at {shape_text(cause.index)}: golden {_value_text(cause.golden, cause.actual)}, "
        f"actual {_value_text(cause.actual, cause.golden)}."
    ]
    if cause.nans:
        sentences.append(
            f"The difference is in NaN handling alone: {cause.nans[0]:,} NaN only in the golden, "
            f"{cause.nans[1]:,} only in the actual."
        )
    if cause.passes_with:
        settings = " or ".join(f"{key} {value:g}" for key, value in cause.passes_with)
        sentences.append(f"It would pass with {settings}.")
    elif cause.passes_with is not None:
        sentences.append("No tolerance would pass.")
    return " ".join(sentences)


def _value_text(value: np.generic | bytes, other: np.generic | bytes) -> str:
    """Formats `value`. A long string is cut to the part where it starts to differ from `other`."""
    if not isinstance(value, bytes) or not isinstance(other, bytes):
        return str(value)
    pairs = enumerate(zip(value, other, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), min(len(value), len(other)))
    start = max(0, shared - _BYTES_SHOWN // 2)
    end = start + _BYTES_SHOWN
    before, after = "..." if start else "", "..." if end < len(value) else ""
    return f"{before}{value[start:end]!r}{after}"


@words
def _wrong_rows(cause: causes.WrongRows) -> str:
    notes = {
        causes.RowOrder.CLOSEST: "The rows were put in the closest order.",
        causes.RowOrder.MATCHED_BOXES: "The index above counts only the boxes that were paired.",
        causes.RowOrder.SINGLE_ROW: (
            f"Axis {cause.axis} has size 1, so there is nothing to reorder. In the tolerance, "
            "set `axis` to the axis whose order may differ."
        ),
    }
    return f"{agreement_text(cause.agreement)}. {sentence(cause.values)} {notes[cause.order]}"


@words
def _compared_by_values(cause: causes.ComparedByValues) -> str:
    return (
        f"{sentence(cause.values)} This output was compared by values, because {cause.compare} "
        f"does not suit it: {cause.error}."
    )


@words
def _outside_bounds(cause: causes.OutsideBounds) -> str:
    return (
        f"{sentence(cause.values)} The tolerance has an rtol or an atol beside "
        f"`compare: {cause.compare}`, so every value must be within those bounds too."
    )


@words
def _gross_sample(cause: causes.GrossSample) -> str:
    fault = "is grossly wrong" if cause.is_finite else "has NaN or an infinity on only one side"
    text = f"ample {cause.sample:,} {fault}, and the other samples cannot make up for that."
    return f"{sentence(cause.failure)} S{text}" if cause.failure else f"s{text}"


@words
def _low_snr(cause: causes.LowSnr) -> str:
    where = ""
    if cause.columns:
        shown = ", ".join(map(str, cause.columns[:_CLASSES_SHOWN]))
        more = ", ..." if len(cause.columns) > _CLASSES_SHOWN else ""
        word = "column" if len(cause.columns) == 1 else "columns"
        where = f" in {word} {shown}{more}" + ("" if cause.axis == -1 else f" of axis {cause.axis}")
    text = (
        f"the signal-to-noise ratio{where} is {math.floor(cause.db * 10) / 10:g} dB, and the "
        f"tolerance needs {cause.needed:g} dB."
    )
    if cause.samples > 1:
        text += f" Of the {cause.samples:,} samples, sample {cause.worst_sample:,} is the worst."
    if cause.over_samples and cause.db <= 0:
        text += " A constant answer would do as well."
    return text


@words
def _wrong_scale(cause: causes.WrongScale) -> str:
    return (
        f"the values are {abs(cause.change):.1%} {'larger' if cause.change > 0 else 'smaller'} "
        f"than the golden's on average, and the tolerance's `scale` allows {cause.allowed:.1%}."
    )


@words
def _large_log_error(cause: causes.LargeLogError) -> str:
    return (
        f"the probabilities differ from the golden's by a mean log error of {cause.error:.3g}, and "
        f"the tolerance's `log_error` allows {cause.allowed:g}."
    )


@words
def _wrong_decisions(cause: causes.WrongDecisions) -> str:
    texts = (f"{_index_text(i)} (golden {g:.4g}, actual {a:.4g})" for i, g, a in cause.examples)
    wrong = cause.agreement.total - cause.agreement.agreeing
    return (
        f"{requirement_text(cause.agreement)}. The score is on the other side of "
        f"{cause.threshold:g} at {_examples(texts, wrong)}."
    )


@words
def _wrong_classes(cause: causes.WrongClasses) -> str:
    texts = (
        f"{_index_text(index)} (golden {_classes_text(golden)}, actual {_classes_text(actual)})"
        for index, golden, actual in cause.examples
    )
    wrong = cause.agreement.total - cause.agreement.agreeing
    return f"{requirement_text(cause.agreement)}. It differs in sample {_examples(texts, wrong)}."


def _classes_text(best: causes.BestClasses) -> str:
    if best.has_nan:
        return "has NaN"
    if best.all_equal:
        return "scores all equal"
    shown = ", ".join(map(str, best.classes[:_CLASSES_SHOWN]))
    more = ", ..." if len(best.classes) > _CLASSES_SHOWN else ""
    tie = " by a tie" if best.by_tie else ""
    return f"{'class' if len(best.classes) == 1 else 'classes'} {shown}{more}{tie}"


@words
def _low_cosine(cause: causes.LowCosine) -> str:
    detail = ""
    if not cause.is_finite:
        detail = ", which has NaN or an infinity on only one side"
    elif cause.golden_is_zero or cause.actual_is_zero:
        detail = f", where the {'golden' if cause.golden_is_zero else 'actual'} is all zeros"
    worst = f"The worst is sample {_index_text(cause.sample)}{detail}."
    return f"{requirement_text(cause.agreement)}. {worst}"


@words
def _low_mask_iou(cause: causes.LowMaskIou) -> str:
    detail = "has NaN on one side only"
    if cause.worst_class:
        detail = f"is worst in class {cause.worst_class[0]}, at {figure_text(cause.worst_class[1])}"
    text = f"{requirement_text(cause.agreement)}. Mask {cause.mask} {detail}."
    if cause.may_be_boxes:
        hint = "If the values are boxes, set `of: boxes` in this output's tolerance."
        return f"{text} The values were read as class labels. {hint}"
    if cause.encoding.form != "labels":
        return f"{text} The values were read as {_encoding_text(cause.encoding)}."
    return text


def _encoding_text(encoding: causes.MaskEncoding) -> str:
    return {
        "labels": "labels",
        "probabilities": f"class 1 above {encoding.threshold:g} and class 0 elsewhere",
        "scores": f"scores along axis {encoding.axis}",
    }[encoding.form]


@words
def _wrong_boxes(cause: causes.WrongBoxes) -> str:
    details = [
        f"{count:,} {word}: {_examples(map(_box_text, examples), count)}."
        for word, count, examples in (
            ("missing", cause.missing, cause.missing_examples),
            ("extra", cause.extra, cause.extra_examples),
        )
        if count
    ]
    if cause.worst_pair and not details:
        golden, actual = map(_box_text, cause.worst_pair)
        details = [f"The worst is golden {golden} against actual {actual}."]
    return " ".join([f"{requirement_text(cause.agreement)}.", *details])


def _box_text(box: causes.Box) -> str:
    return f"box {_index_text(box.index)} ({', '.join(f'{n:.6g}' for n in box.numbers)})"


@words
def _wrong_box_shape(cause: causes.WrongBoxShape) -> str:
    return (
        f"shape is {shape_text(cause.actual)}, but {shape_text(cause.needed)} is needed to pair "
        "this output with the boxes."
    )


@words
def _impossible_count(cause: causes.ImpossibleCount) -> str:
    return (
        f"this output reports {cause.count:g} boxes in a sample, which is not a valid count; the "
        f"limit is {cause.most:,}."
    )


@words
def _wrong_count(cause: causes.WrongCount) -> str:
    return (
        f"the number of boxes in sample {cause.sample:,} is {cause.actual:,}, and the golden's is "
        f"{cause.golden:,}."
    )


@words
def _no_box_compared(_: causes.NoBoxCompared) -> str:
    return (
        "no box was compared, because no sample has a box that needs a partner. Choose inputs "
        "that show an object, or lower the tolerance's option `above`."
    )


@words
def _boxes_not_matched(cause: causes.BoxesNotMatched) -> str:
    return (
        "not compared, because the boxes cannot be paired without the output "
        f"'{cause.because_of}', which is missing or has the wrong shape or dtype. Fix that output "
        "first."
    )


_WEAKNESSES = {
    WeaknessKind.NO_VALUES: "it holds no values. Choose inputs for which it is not empty.",
    WeaknessKind.ALL_NAN: "all its values are NaN. Check the inputs' range and the weights.",
    WeaknessKind.NEARLY_CONSTANT: "all its values are within tolerance of one constant, "
    "{constant}. Check the weights and the inputs, or tighten the tolerance.",
    WeaknessKind.BELOW_ATOL: (
        "{count:,} of its {total:,} values are below atol {limit:g}, so zeros would pass in their "
        "place. Lower atol, or remove it from the tolerance to get the default."
    ),
    WeaknessKind.INTEGER_SCORES: (
        "top_k reads its integers as scores. If they are class ids, compare them by values, with "
        "`mismatch`. If they are scores, set the option `axis` to the axis of the classes."
    ),
    WeaknessKind.TIED_SCORES: (
        "in {count:,} of its {total:,} samples, the score in place {limit} ties with the lowest "
        "score, so a wrong class would pass. Check the weights and the inputs, lower the option "
        "`k`, or store the logits."
    ),
    WeaknessKind.SAME_CLASSES: "{count:,} of its {total:,} samples have {constant}, so a constant "
    "output would pass top_k. Use real inputs of several classes.",
    WeaknessKind.SAME_DECISIONS: "{count:,} of its {total:,} samples say {constant} at the "
    "threshold {limit:g}, so a constant output would pass. Use real inputs of both kinds.",
    WeaknessKind.CONSTANT_REACHES_COSINE: (
        "an output that is {constant} throughout would reach a cosine of {limit}, so a broken "
        "model could pass. Check the weights and the inputs, raise the option `min`, or compare by "
        "values."
    ),
    WeaknessKind.ONE_CLASS_REACHES_IOU: (
        "a mask of one class would reach a mean IoU of {limit}, so a broken model could pass. "
        "Choose inputs that show several classes, or raise the option `min`. To make the mask, the "
        "output's values were read as {constant}."
    ),
    WeaknessKind.FIRST_SAMPLE_PASSES: (
        "its {total:,} samples are so alike that a constant output, a copy of the first sample, "
        "would pass. Use real inputs that differ, or raise the option `min`."
    ),
    WeaknessKind.NO_BOXES: "it holds no box with an area that must be found. Choose inputs that "
    "show an object, or lower the option `above`.",
}
_UNCALIBRATED = {
    Uncalibrated.SUITE: "a suite is not calibrated, because it has its own tolerances.",
    Uncalibrated.SOME_CASES: "this entry gets no tolerances, because not all its cases were "
    "calibrated. Fix those cases first.",
    Uncalibrated.NO_SETTING_RAN: (
        "the rounding noise cannot be measured, because the model runs only with TensorFlow's "
        "default settings. Set the tolerance by hand."
    ),
    Uncalibrated.UNBOUNDED_NOISE: (
        "an output changes so much with TensorFlow's settings that no rtol or atol can cover the "
        "change. Choose another output, or set another `compare` in its tolerance."
    ),
    Uncalibrated.TOO_MANY_CHANGES: (
        "too many values change with TensorFlow's settings for any tolerance to be useful. Choose "
        "an earlier output, such as the logits."
    ),
}


@words
def _weak_golden(cause: causes.WeakGolden) -> str:
    match cause.weakness.constant:
        case causes.MaskEncoding() as encoding:
            constant = _encoding_text(encoding)
        case tuple() as classes:
            constant = _classes_text(causes.BestClasses(classes))
        case value:
            constant = f"{value:g}" if isinstance(value, float) else str(value)
    text = _WEAKNESSES[cause.weakness.kind].format_map(
        vars(cause.weakness) | {"constant": constant}
    )
    return f"'{cause.output}' could hardly fail: {text}"


@words
def _noise_tolerances(cause: causes.NoiseTolerances) -> str:
    if not cause.tolerances:
        return "no output is compared value by value, so no tolerance needs to allow for noise."
    over = " over {:,} settings:" if cause.noise else ", in the noisiest of {:,} cases:"
    lines = [f"{cause.margin:g} times the noise{over.format(cause.count)}"]
    for name, keys in cause.tolerances.items():
        comment = ""
        if noise := cause.noise.get(name):
            floats = f"{noise.max_abs:.2g} absolute, {noise.max_rel:.2g} relative"
            seen = f"{noise.mismatched:,} values changed" if "mismatch" in keys else floats
            comment = f"  # noise: {seen}"
        if not keys:
            comment += f"{';' if comment else '  #'} the default tolerance already covers the noise"
        lines.append(f"{flow(name)}: {flow(keys)}{comment}")
    return "\n".join(lines)


@words
def _settings_not_measured(cause: causes.SettingsNotMeasured) -> str:
    errors = " ".join(map(sentence, cause.errors))
    return f"the noise was not measured with {cause.settings}, because that run failed: {errors}"


@words
def _not_calibrated(cause: causes.NotCalibrated) -> str:
    return _UNCALIBRATED[cause.reason] + (f"\n{tensor_line(cause.tensor)}" if cause.tensor else "")
