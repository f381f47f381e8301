"""What `calibrate` proposes or refuses, on targets that are NumPy with added noise."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.special import expit, softmax

from persistor.compare.tolerance import NO_OVERRIDE
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Provenance, Record, TensorRecord
from persistor.manifest.editing import flow
from persistor.manifest.loading import parse_specs
from persistor.reports.sentences import sentence
from persistor.reports.wording import message
from persistor.results import ResultKey, Status
from persistor.runtimes.file_graph import Precision
from persistor.runtimes.interface import Port, Quantisation, Session
from persistor.targets.accuracy import AccuracyMeter
from persistor.targets.causes import NoThreshold, Score
from persistor.targets.plan import GoldenTensors, StoredCase, TargetError, make_plan
from persistor.targets.running import run_case
from persistor.targets.tally import TargetTally
from persistor.targets.thresholds import propose

RANDOM = np.random.default_rng(0)
PICTURES = np.float32(RANDOM.random((40, 8, 8, 3)) * RANDOM.random((40, 1, 1, 3)))
WEIGHTS = RANDOM.normal(size=(192, 6))


def logits(x):
    return (x.reshape(len(x), -1) - 0.25) @ WEIGHTS


def classifier(x):
    return {"y": softmax(logits(x), -1)}


def picture(x):
    return {"y": np.uint8(np.clip(x * 255, 0, 255))}


def detector(x, rows=6):
    """Six boxes on a diagonal. Those with a score above 0.3 come first, and zeros follow."""
    scores, low = expit(logits(x)), np.arange(6)[:, None] * 9 + x[:, 0, :6, :2] * 4
    boxes, order = np.concatenate([low, low + 8], -1), np.argsort(-scores, 1)
    scores, boxes = (
        np.take_along_axis(scores, order, 1),
        np.take_along_axis(boxes, order[..., None], 1),
    )
    kept, spare = scores > 0.3, ((0, 0), (0, rows - 6))
    return {
        "a": np.pad(boxes * kept[..., None], (*spare, (0, 0))),
        "b": np.pad(scores * kept, spare),
        "c": np.pad(np.float32(order % 3 * kept), spare),
        "d": np.int32(kept.sum(1)),
    }


def as_float32(outputs):
    return {n: np.float32(v) if v.dtype == np.float64 else v for n, v in outputs.items()}


class Noisy(Session):
    """Stands for a quantised file. Another `seed` is another conversion."""

    def __init__(self, model, seed=0, noise=0.01, precision=Precision.INT8):
        self._model, self._noise, self._precision = model, noise, precision
        self._random = np.random.default_rng(seed)

    @property
    def precision(self):
        return self._precision

    def run(self, feeds):
        noisy = (x + self._random.normal(0, self._noise, x.shape) for x in feeds.values())
        return as_float32(self._model(*noisy))


class Entry:
    def __init__(self, model, inputs=PICTURES, keys="inputs: {x: {file: x.npy}}"):
        inputs = inputs if isinstance(inputs, dict) else {"x": inputs}
        self._golden, self._keys = (
            GoldenTensors(inputs, {}, as_float32(model(*inputs.values()))),
            keys,
        )

    def _run(self, session, pasted):
        target = flow({"model": "t", **(yaml.safe_load(pasted) or {})})
        text = f"models:\n- {{name: net, model: m, {self._keys}, targets: {{t: {target}}}}}"
        [spec], golden = parse_specs(text, Path("models.yaml")), self._golden
        tensors = [
            TensorRecord(role, name, "", values.dtype.name, values.shape, None)
            for role, arrays in ((Role.INPUT, golden.inputs), (Role.PREDICTION, golden.outputs))
            for name, values in arrays.items()
        ]
        case = StoredCase(spec, Path(), Record(Provenance(), tensors, {}))
        plan = make_plan(spec, spec.targets[0], [case.record], NO_OVERRIDE)
        return case, run_case([golden], session, plan), plan

    def calibrate(self, session, pasted=""):
        case, runs, plan = self._run(session, pasted)
        return propose([(case, runs)], session, plan)

    def check(self, session, pasted=""):
        case, runs, plan = self._run(session, pasted)
        tally = TargetTally(plan)
        tally.add(case.spec, runs)
        return tally.results(ResultKey("net"))[0]


@pytest.mark.parametrize(
    ("model", "compare"),
    [
        (classifier, "top_k"),
        (lambda x: {"y": expit(logits(x)[:, :1])}, "decisions"),
        (lambda x: {"predictions": 100 + 10 * logits(x)}, None),
        (lambda x: {"y": softmax(20 * x, -1)}, "iou"),
        (lambda x: {"y": np.complex64(np.fft.rfft(x.reshape(len(x), -1)))}, None),
        (picture, None),
    ],
    ids=["classes", "one sigmoid", "coordinates", "masks", "spectrum", "uint8"],
)
def test_a_proposal_has_an_snr_and_the_tasks_measure_and_passes_another_conversion(model, compare):
    entry = Entry(model)
    pasted = sentence(entry.calibrate(Noisy(model)))
    tolerance = yaml.safe_load(pasted)["tolerance"]
    assert tolerance["snr"] > 10
    assert tolerance.get("compare") == compare
    for seed in range(1, 6):
        assert entry.check(Noisy(model, seed), pasted).status is Status.PASSED
    assert entry.check(Noisy(model, noise=0.05), pasted).status is Status.FAILED


def test_classes_get_a_share_even_if_all_of_them_agree_this_time():
    def model(x):
        return {"y": logits(x).argmax(1)}

    assert Entry(model).calibrate(Noisy(model, noise=0)).keys == {"tolerance": {"mismatch": 0.075}}


def with_nan(x):
    return np.where(np.arange(len(x))[:, None] == 7, np.nan, classifier(x)["y"])


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda x: classifier(x)["y"] * 255, "The values are 25"),
        (lambda x: classifier(x)["y"] * 1.1, "the scale is wrong"),
        (logits, "a softmax is missing"),
        (lambda x: softmax(classifier(x)["y"], -1), "one softmax too many"),
        (lambda x: expit(logits(x)), "does not end in a softmax"),
        (lambda x: classifier(x)["y"][:, [0, 4, 2, 3, 1, 5]], "are swapped: 1, 4."),
        (lambda x: np.full((len(x), 6), 1 / 6), "the same values for every sample"),
        (with_nan, "6 of 240 values are NaN"),
        (lambda x: classifier(x)["y"] + [0.2, -0.2, 0, 0, 0, 0], "systematic, not noise"),
        (lambda x: classifier(x[:, ::-1])["y"], "reaches at least 8 dB"),
        (lambda x: classifier(x[..., ::-1])["y"], "Red and blue are swapped"),
        (lambda x: classifier((x + 1) / 2)["y"], "rescaled from 0..1 to -1..1"),
    ],
)
def test_a_broken_target_is_refused_and_fails_the_right_ones_threshold(wrong, reason):
    entry, broken = Entry(classifier), Noisy(lambda x: {"y": wrong(x)})
    refusal = entry.calibrate(broken)
    assert refusal.is_broken
    assert reason in sentence(refusal)
    assert entry.check(broken, sentence(entry.calibrate(Noisy(classifier)))).status is Status.FAILED


def test_exchanged_inputs_are_named():
    entry = Entry(lambda a, b: {"y": a - 2 * b}, {"a": PICTURES, "b": PICTURES[::-1]})
    refusal = entry.calibrate(Noisy(lambda a, b: {"y": b - 2 * a}))
    assert "The inputs 'a' and 'b' are exchanged" in sentence(refusal)


def test_exchanged_outputs_are_named():
    refusal = Entry(lambda x: {"y": x, "z": -x}).calibrate(Noisy(lambda x: {"z": x, "y": -x}))
    assert "the target's 'z', so outputs may be exchanged" in sentence(refusal)


def test_swapped_colours_are_found_from_a_mask_alone():
    entry = Entry(lambda x: {"y": x.argmax(-1)})
    refusal = entry.calibrate(Noisy(lambda x: {"y": x[..., ::-1].argmax(-1)}, noise=0.001))
    assert "Red and blue are swapped" in sentence(refusal)


def test_one_wrong_sample_among_right_ones_is_not_noise():
    def wrong(x):
        return {"y": logits(x) * (np.arange(len(x)) != 7)[:, None]}

    refusal = Entry(lambda x: {"y": logits(x)}).calibrate(Noisy(wrong, noise=0.001))
    assert "sample 7 is far more wrong" in sentence(refusal)


def test_a_clipped_input_is_named_beside_the_sample_that_it_spoils():
    class Quantised(Noisy):
        inputs = (Port("x", np.dtype(np.uint8), None, quantisation=Quantisation(1 / 255, 0)),)

    pictures = PICTURES * np.float32(1 + 4 * (np.arange(40) == 7))[:, None, None, None]
    target = Quantised(lambda levels: {"y": logits(levels / 255)}, noise=0)
    refusal = sentence(Entry(lambda x: {"y": logits(x)}, pictures).calibrate(target))
    assert "the input 'x' lie outside 0..1, so the target clips them" in refusal


def test_a_small_column_is_not_hidden_by_a_large_one():
    def model(sign):
        return lambda x: {
            "y": np.stack([3e5 + 1e4 * logits(x)[:, 0], expit(sign * logits(x)[:, 1])], 1)
        }

    assert Entry(model(1)).calibrate(Noisy(model(-1))).is_broken


def test_noise_that_suits_int8_is_too_much_for_a_float_file():
    refusal = Entry(classifier).calibrate(Noisy(classifier, precision=Precision.FLOAT32))
    assert "reaches at least 60 dB" in sentence(refusal)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (Entry(classifier, keys="seed: 0"), "inputs are random"),
        (Entry(classifier, keys="inputs: {x: {random: uniform}}"), "inputs are random"),
        (Entry(classifier, PICTURES[:3]), "too few different samples: 3"),
        (Entry(classifier, PICTURES[:2].repeat(10, 0)), "too few different samples: 2"),
        (Entry(classifier, PICTURES[0] + PICTURES / 100), "too alike"),
    ],
)
def test_goldens_that_cannot_tell_get_no_threshold(entry, reason):
    refusal = entry.calibrate(Noisy(classifier))
    assert not refusal.is_broken
    assert reason in sentence(refusal)


def test_more_samples_give_a_smaller_margin():
    def margin(count):
        inputs = np.float32(np.random.default_rng(1).random((count, 8, 8, 3)) / 2)
        proposal = Entry(classifier, inputs).calibrate(Noisy(classifier)).proposals["y"]
        return proposal.snr - proposal.keys["snr"]

    assert 2 <= margin(2000) < margin(100) < margin(10)


def test_a_loose_tolerance_does_not_vouch_for_a_broken_target():
    found = Entry(classifier).calibrate(
        Noisy(lambda x: {"y": logits(x)}, noise=0), "tolerance: {compare: top_k}"
    )
    assert isinstance(found, NoThreshold)


def test_a_detector_with_other_rows_gets_a_threshold_that_one_bad_box_does_not_set():
    def with_bad_box(x):
        outputs = detector(x, rows=10)
        outputs["a"][0, 0, 2:] -= 2
        return outputs

    entry = Entry(detector)
    pasted = sentence(entry.calibrate(Noisy(with_bad_box, noise=0.005)))
    outputs = yaml.safe_load(pasted)["outputs"]
    assert (outputs["a"]["with"], outputs["a"]["count"]) == (["b", "c"], "d")
    assert outputs["a"]["min"] >= 0.95
    assert outputs["a"]["snr"] > 10 < outputs["b"]["snr"]
    assert entry.check(Noisy(detector, 1, 0.005), pasted).status is Status.PASSED
    assert entry.check(Noisy(lambda x: detector(x[::-1])), pasted).status is Status.FAILED
    assert entry.calibrate(Noisy(lambda x: detector(x[::-1]))).is_broken


def labelled(labels):
    return Entry(classifier, keys=f"inputs: {{x: {{file: x.npy}}}}, labels: {{value: {labels}}}")


def test_labels_give_both_accuracies_and_accuracy_drop_bounds_them():
    labels = logits(PICTURES).argmax(1)
    rare = np.flatnonzero(labels == labels[0])

    def wrong_twice(x):
        scores = classifier(x)["y"]
        scores[rare[:2]] = np.roll(scores[rare[:2]], 1, 1)
        return {"y": scores}

    entry, keys = (
        labelled(labels.tolist()),
        "tolerance: {{compare: top_k, min: 0.9, accuracy_drop: {}}}",
    )
    assert entry.check(Noisy(wrong_twice, noise=0), keys.format(0.05)).status is Status.PASSED
    failed = entry.check(Noisy(wrong_twice, noise=0), keys.format(0.04))
    assert failed.status is Status.FAILED
    assert "100.0% in the source and 95.0% in the target (40 labels)" in message(failed)
    assert (
        f"worst class, {labels[0]}, it is 100.0% in the source and {1 - 2 / len(rare):.1%}"
        in message(failed)
    )
    assert entry.calibrate(Noisy(classifier)).keys["tolerance"]["accuracy_drop"] < 0.2


def test_a_small_logit_is_not_taken_for_a_probability_in_a_case_of_its_own():
    text = "models: [{name: net, model: m, labels: {value: 1}, targets: {t: t}}]"
    [spec] = parse_specs(text, Path("models.yaml"))
    record = Record(
        Provenance(), [TensorRecord(Role.PREDICTION, "y", "", "float32", (1,), None)], {}
    )
    meter = AccuracyMeter(make_plan(spec, spec.targets[0], [record], NO_OVERRIDE), spec.labels)
    for logit in (0.2, 3.5, -1.5):
        meter.add(spec, [({"y": np.float32([logit])}, {"y": np.float32([-logit])})])
    assert meter.result().overall == Score(source=2, target=1, total=3)


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        (labelled([1, 2]), r"the labels \[2\] do not fit"),
        (labelled([6] * 40), "has only 6 classes"),
        (labelled([-1] * 40), "no sample has a label"),
        (labelled([0.5] * 40), "whole numbers"),
        (labelled(["cat"] * 40), "whole numbers"),
        (Entry(classifier), "the entry has no `labels`"),
    ],
)
def test_wrong_labels_are_an_error(entry, fault):
    with pytest.raises(TargetError, match=fault):
        entry.check(Noisy(classifier), "tolerance: {snr: 10, accuracy_drop: 0.1}")
