"""Pairing and adapting, on sessions that are one line of NumPy behind declared ports."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.compare.tolerance import NO_OVERRIDE
from persistor.errors import InputError
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Provenance, Record, TensorRecord
from persistor.manifest.loading import parse_specs
from persistor.reports.sentences import sentence
from persistor.reports.sentences.comparisons import failure_text
from persistor.results import ResultKey, Status
from persistor.runtimes.interface import Port, Quantisation, Session
from persistor.targets.plan import GoldenTensors, TargetError, make_plan
from persistor.targets.running import UnpairedError, run_case
from persistor.targets.tally import TargetTally

F32 = np.dtype(np.float32)
A, B = np.random.default_rng(0).random((2, 3, 4), F32)
IMAGES = np.random.default_rng(1).random((2, 5, 6, 3), F32)


class Computing(Session):
    """It refuses what its ports do not declare, as a real runtime would."""

    def __init__(self, inputs, function, outputs=()):
        self.inputs, self.outputs, self._function, self.fed = inputs, outputs, function, []

    def run(self, feeds):
        for port in self.inputs:
            values = feeds[port.name]
            assert values.dtype == port.dtype
            assert all(size in (None, n) for size, n in zip(port.shape, values.shape, strict=True))
        self.fed.append(feeds)
        return self._function(*(feeds[port.name] for port in self.inputs))


def plan_for(inputs, outputs, keys=""):
    text = f"models:\n- name: net\n  model: m\n  targets:\n    t: {{model: t, {keys}}}"
    [spec] = parse_specs(text, Path("models.yaml"))
    tensors = [
        TensorRecord(role, name, "", values.dtype.name, values.shape, None)
        for role, arrays in ((Role.INPUT, inputs), (Role.PREDICTION, outputs))
        for name, values in arrays.items()
    ]
    return make_plan(spec, spec.targets[0], [Record(Provenance(), tensors, {})], NO_OVERRIDE)


def judge(inputs, outputs, session, keys=""):
    """The failures' messages, and the adaptations."""
    plan = plan_for(inputs, outputs, keys)
    golden = GoldenTensors(inputs, {}, {name: outputs[name] for name in plan.tolerances})
    [run], tally = run_case([golden], session, plan), TargetTally(plan)
    tally.add(plan.entry, [run])
    said = "\n".join(map(sentence, [*run.adaptations, *run.run.warnings]))
    return failure_text(tally.outputs().values()), said


def misfit(*arguments):
    with pytest.raises(TargetError) as raised:
        judge(*arguments)
    if isinstance(raised.value, UnpairedError):
        return sentence(raised.value.cause)
    assert raised.value.place == "models.yaml:5"
    return str(raised.value)


def port(name="x", shape=(None, 4), dtype=F32, **more):
    return Port(name, np.dtype(dtype), shape, **more)


def test_the_only_tensors_that_fit_are_paired_and_that_is_said():
    session = Computing([port("in")], lambda x: {"sum": x.sum(1), "twice": 2 * x})
    failures, said = judge({"x": A}, {"y": 2 * A, "z": A.sum(1)}, session)
    assert not failures
    assert "input 'x': paired with 'in', the only one that fits" in said
    assert "output 'z': paired with 'sum', the only one that fits" in said


def test_equal_names_are_paired_although_the_values_are_swapped():
    session = Computing([port()], lambda x: {"y:0": -x, "z:0": 2 * x})
    failures, said = judge({"x": A}, {"y": 2 * A, "z": -A}, session)
    assert "The golden's values match the target's 'z:0', so outputs may be exchanged" in failures
    assert "`names: {y: z:0}`" in failures
    assert not said


def test_a_signatures_prefix_is_no_other_name():
    ports = [port("serving_default_b:0"), port("serving_default_a:0")]
    session = Computing(ports, lambda b, a: {"y": a - b})
    assert judge({"a": A, "b": B}, {"y": A - B}, session) == ("", "")


def test_ambiguous_outputs_get_the_names_that_make_them_pass():
    outputs, session = {"y": 2 * A, "z": -A}, Computing([port()], lambda x: {"p": -x, "q": 2 * x})
    names = misfit({"x": A}, outputs, session).splitlines()[-1]
    assert names == "names: {y: q, z: p}"
    assert judge({"x": A}, outputs, session, names)[0] == ""


def test_ambiguous_inputs_get_the_names_that_make_them_pass():
    session = Computing([port("p"), port("q")], lambda p, q: {"u": q - p, "v": q * p})
    golden = {"a": A, "b": B}, {"y": A - B, "z": A * B}
    names = misfit(*golden, session).splitlines()[-1]
    assert names == "names: {b: p, a: q, y: u, z: v}"
    assert judge(*golden, session, names)[0] == ""


def test_values_that_match_nothing_suggest_nothing():
    session = Computing([port()], lambda x: {"p": x + 5, "q": x - 5})
    assert "Comparing the values did not settle" in misfit({"x": A}, {"y": A, "z": -A}, session)


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("names: {y: outt}", "no output 'outt'. Did you mean 'out'?"),
        ("names: {x: out}", "no input 'out'. Use one of the target's inputs: 'x' (float32 [?, 4])"),
        ("names: {out: y}", "the golden has no 'out'"),
        ("outputs: [x]", "the golden has no 'x'"),
        ("layout: {q: channels_first}", "the golden has no 'q'"),
    ],
)
def test_a_name_that_neither_side_has_is_refused(keys, fault):
    assert fault in misfit({"x": A}, {"y": A}, Computing([port()], lambda x: {"out": x}), keys)


def test_two_inputs_cannot_feed_one():
    session = Computing([port("p"), port("q")], None)
    assert "both feed 'p'" in misfit({"a": A, "b": B}, {"y": A}, session, "names: {a: p, b: p}")


def test_an_output_that_the_target_lacks_must_be_left_out_in_so_many_words():
    golden, session = ({"x": A}, {"y": A, "z": A.sum(1)}), Computing([port()], lambda x: {"y": x})
    assert "no output of the target is named or shaped like 'z'" in misfit(*golden, session)
    assert judge(*golden, session, "outputs: [y]") == (
        "",
        "these outputs are not compared, as the target's `outputs` list omits them: z",
    )


def test_an_input_of_another_shape_does_not_fit():
    with pytest.raises(TargetError, match=r"takes the input 'in' \(float32 \[1, 5\]\)"):
        judge({"x": A}, {"y": A}, Computing([port("in", (1, 5))], None))
    with pytest.raises(InputError, match=r"takes 'x' \(float32 \[1, 5\]\).* is \[3, 4\]"):
        judge({"x": A}, {"y": A}, Computing([port("x", (1, 5))], None))


def test_an_input_that_the_target_lacks_is_an_error_unless_it_is_meant_or_a_switch():
    session, outputs = Computing([port()], lambda x: {"y": x}), {"y": A}
    assert "has no input for mask" in misfit({"x": A, "mask": B}, outputs, session)
    assert judge({"x": A, "mask": B}, outputs, session, "without: [mask]") == (
        "",
        "input 'mask' is not fed, because the target has no input for it.",
    )
    assert not judge({"x": A, "training": np.array(False)}, outputs, session)[0]


def test_axes_that_are_neither_channels_first_nor_last_do_not_fit():
    session = Computing([port("x", (2, 6, 3, 5))], lambda x: {"y": x.mean((1, 2, 3))})
    with pytest.raises(InputError, match=r"\[2, 6, 3, 5\]"):
        judge({"x": IMAGES}, {"y": IMAGES.mean((1, 2, 3))}, session)


def test_equal_names_do_not_pair_renumbered_outputs_but_exchanged_names_fail():
    outputs = {"output_1": A, "output_2": A[:, :2]}
    renumbered = Computing([port()], lambda x: {"output_0": x, "output_1": x[:, :2]})
    assert not judge({"x": A}, outputs, renumbered)[0]
    exchanged = Computing([port()], lambda x: {"output_2": x, "output_1": x[:, :2]})
    assert "`names: {output_1: output_2}`" in judge({"x": A}, outputs, exchanged)[0]


def test_another_order_by_index_is_told():
    inputs, outputs = [port("b", index=0), port("a", index=1)], [Port("y", index=0)]
    said = judge(
        {"a": A, "b": B}, {"y": A - B}, Computing(inputs, lambda b, a: {"y": a - b}, outputs)
    )
    assert said[1].startswith("the target's inputs are in another order than the source's")
    assert said[1].endswith("'a' has index 1 (source: 0), 'b' has index 0 (source: 1)")


@given(count=st.integers(1, 7), batch=st.integers(1, 4))
def test_any_batch_runs_through_any_fixed_batch(count, batch):
    x = np.arange(count * 4, dtype=F32).reshape(count, 4)
    ports = [port("x", (batch, 4)), port("w", (None,)), port("scale", ())]
    session = Computing(ports, lambda x, w, scale: {"y": x * w[:, None] * scale})
    inputs = {"x": x, "w": x[:, 0], "scale": np.array(3, F32)}
    failures, said = judge(inputs, {"y": x * x[:, :1] * 3}, session)
    assert not failures
    assert len(session.fed) == -(-count // batch)
    assert ("fixed batch" in said) == (count != batch)


@pytest.mark.parametrize(("function", "largest"), [(np.negative, 8), (lambda x: x.cumsum(0), 42)])
def test_a_large_batch_is_split_only_if_its_samples_are_independent(function, largest):
    x = np.random.default_rng(0).random((42, 2**16), F32)
    session = Computing([port("x", (None, 2**16))], lambda x: {"y": function(x[:, :4])})
    assert judge({"x": x}, {"y": function(x[:, :4])}, session) == ("", "")
    assert max(len(feeds["x"]) for feeds in session.fed) == largest


def test_a_target_without_a_batch_axis_takes_one_sample_at_a_time():
    session = Computing([port("x", (4,))], lambda x: {"y": x[:2], "top": x.max()})
    assert judge({"x": A}, {"y": A[:, :2], "top": A.max(1)}, session)[0] == ""


def test_channels_first_is_seen_from_the_input_and_leaves_a_square_mask_alone():
    images = IMAGES[:, :, :5]
    session = Computing([port("x", (1, 3, 5, 5))], lambda x: {"y": 2 * x, "mask": x.argmax(1)})
    outputs = {"y": 2 * images, "mask": images.argmax(3).astype(np.int32)}
    failures, said = judge({"x": images}, outputs, session)
    assert not failures
    assert "input 'x': channels-first" in said
    assert "output 'mask': cast from int64 to int32" in said


def test_a_channels_first_golden_feeds_a_channels_last_target():
    first = IMAGES.transpose(0, 3, 1, 2)
    session = Computing([port("x", (None, 5, 6, 3))], lambda x: {"y": -x})
    assert judge({"x": first}, {"y": -first}, session)[0] == ""


@pytest.mark.parametrize("images", [IMAGES, IMAGES[:, :3, :3]], ids=["oblong", "cube"])
def test_a_transposed_output_fails_with_the_layout_that_makes_it_pass(images):
    session = Computing([port("x", images.shape)], lambda x: {"y": x.transpose(0, 3, 1, 2)})
    failures, _ = judge({"x": images}, {"y": images}, session)
    assert "The golden's values match the target's 'y', transposed by [0, 2, 3, 1]" in failures
    assert judge({"x": images}, {"y": images}, session, failures.split("`")[-2])[0] == ""


def test_a_renamed_and_transposed_output_is_recognised_but_not_paired():
    session = Computing([port()], lambda x: {"out": x.T})
    assert "match the target's 'out', transposed by [1, 0]" in misfit({"x": A}, {"y": A}, session)


def test_wrong_values_get_no_hint():
    failures, _ = judge({"x": A}, {"y": A}, Computing([port()], lambda x: {"y": B, "z": -x}))
    assert "12 of 12 values differ" in failures
    assert "match" not in failures


def test_inputs_are_quantised_and_outputs_dequantised():
    steps = Quantisation(0.5, -3)
    x = np.array([[-1.3, 0.2, 0.3, 99.0]], F32)
    session = Computing(
        [port("x", dtype=np.int8, quantisation=steps)],
        lambda x: {"y": x},
        [Port("y", quantisation=steps)],
    )
    failures, said = judge({"x": x}, {"y": np.array([[-1.5, 0, 0.5, 65]], F32)}, session)
    assert session.fed[0]["x"].tolist() == [[-6, -3, -2, 127]]
    assert not failures
    assert "over 10% of 'x' lies outside -62.5..65" in said


def test_integers_are_cast_only_where_each_keeps_its_value():
    ids = np.array([[1, 2, 3, 2**40]])
    with pytest.raises(InputError, match="1099511627776"):
        judge({"x": ids}, {"y": ids}, Computing([port(dtype=np.int32)], None))
    wrapping = Computing([port(dtype=np.int64)], lambda x: {"y": x + 2**32})
    small = ids[:, [0, 1, 2, 2]].astype(np.int32)
    assert "dtype is int64" in judge({"x": small}, {"y": small}, wrapping)[0]


def test_scores_become_a_mask_where_the_golden_holds_one():
    session = Computing([port("x", IMAGES.shape)], lambda x: {"logits": x})
    failures, said = judge({"x": IMAGES}, {"mask": IMAGES.argmax(3)}, session)
    assert not failures
    assert "its scores become a mask" in said


@pytest.mark.parametrize(("offset", "passes"), [(0, True), (3, False)])
def test_a_mask_is_held_to_the_goldens_best_classes_under_iou(offset, passes):
    session = Computing([port("x", IMAGES.shape)], lambda x: {"mask": x.argmax(3) + offset})
    scores = IMAGES if passes else IMAGES + np.array([9, 0, 0], F32)
    failures, _ = judge({"x": scores}, {"logits": scores}, session, "tolerance: {compare: iou}")
    assert (not failures) == passes


def test_a_tolerance_that_cannot_fail_or_cannot_apply_is_told():
    golden = GoldenTensors({"x": A}, {}, {"y": A})
    loose = plan_for({"x": A}, {"y": A}, "tolerance: {atol: 5}")
    session = Computing([port()], lambda x: {"y": x})
    tally = TargetTally(loose)
    tally.add(loose.entry, run_case([golden], session, loose))
    assert "'y' could hardly fail" in sentence(*tally.weaknesses()[0])
    assert "k is 9" in misfit({"x": A}, {"y": A}, session, "tolerance: {compare: top_k, k: 9}")


@pytest.mark.parametrize(
    ("answers", "passed"),
    [([[1], [1], [1], [0]], True), ([[1], [1], [0], [0]], False), ([[1]] * 9 + [[1, 1]], False)],
    ids=["enough", "too few", "another shape"],
)
def test_mismatch_is_a_share_of_all_cases_but_no_share_outweighs_a_shape(answers, passed):
    golden = GoldenTensors({"x": A}, {}, {"y": np.array([1])})
    plan = plan_for(golden.inputs, golden.outputs, "tolerance: {mismatch: 0.25}")
    tally = TargetTally(plan)
    for number, ids in enumerate(answers):
        session = Computing([port()], lambda _, y=ids: {"y": np.array(y)})
        tally.add(replace(plan.entry, name=f"net/{number}"), run_case([golden], session, plan))
    assert (tally.results(ResultKey("net"))[0].status is Status.PASSED) == passed


def test_a_float_that_overflows_the_goldens_dtype_does_not_become_its_infinity():
    golden = np.float16([[np.inf, 1, 2, 3]])
    session = Computing([port()], lambda _: {"y": np.float32([[70_000, 1, 2, 3]])})
    assert judge({"x": A}, {"y": golden}, session)[0]
    steps = [Port("y", quantisation=Quantisation(1000, 0))]
    session = Computing([port()], lambda _: {"y": np.int8([[70]])}, steps)
    assert judge({"x": A}, {"y": golden[:, :1]}, session)[0]


def test_a_best_class_does_not_wrap_around_to_the_goldens_label():
    scores = np.eye(300, dtype=F32)[np.full((1, 2, 2), 290)]
    session = Computing([port()], lambda _: {"mask": scores})
    assert judge({"x": A}, {"mask": np.full((1, 2, 2), 290 - 256, np.uint8)}, session)[0]
    assert not judge({"x": A}, {"mask": np.full((1, 2, 2), 290, np.int16)}, session)[0]


@pytest.mark.parametrize("keys", ["", "tolerance: {dtype: any}"])
def test_scores_that_are_nan_do_not_become_the_background(keys):
    mask = np.int64([[[0, 1], [0, 2]]])
    scores = np.where(mask[..., None] == 0, np.nan, np.eye(3, dtype=F32)[mask])
    assert judge({"x": A}, {"mask": mask}, Computing([port()], lambda _: {"mask": scores}), keys)[0]


def test_no_output_stands_in_for_one_that_is_declared_and_not_returned():
    session = Computing([port()], lambda x: {"debug": x}, [Port("y"), Port("debug")])
    assert "no output of the target is named" in misfit({"x": A}, {"y": A}, session)


def test_an_optional_input_is_fed_only_by_name():
    class Scaling(Session):
        inputs = (port(), port("gain", (), is_optional=True))

        def run(self, feeds):
            return {"y": feeds["x"] * feeds.get("gain", 1)}

    three = np.array(3, F32)
    assert judge({"x": A, "gain": three}, {"y": 3 * A}, Scaling()) == ("", "")
    assert "has no input for other" in misfit({"x": A, "other": three}, {"y": A}, Scaling())


def test_state_is_reset_between_the_batches_of_one_case():
    class Summing(Session):
        inputs, total = (port("x", (1, 4)),), 0

        def run(self, feeds):
            self.total = self.total + feeds["x"]
            return {"y": self.total}

        def reset(self):
            self.total = 0

    assert judge({"x": A}, {"y": A}, Summing())[0] == ""
