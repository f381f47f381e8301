"""A target over several runs, with its state carried."""

from dataclasses import replace

import numpy as np
import pytest

from persistor.reports.wording import message
from persistor.results import ResultKey, Status
from persistor.runtimes.interface import Port, Quantisation, Session
from persistor.targets.plan import GoldenTensors, TargetError
from persistor.targets.running import run_case
from persistor.targets.tally import TargetTally
from tests.targets.test_pairing import F32, Computing, plan_for, port

STEPS = np.random.default_rng(0).integers(1, 9, (5, 3, 4)).astype(F32)
SUMS = STEPS.cumsum(0)
HIDDEN = [GoldenTensors({"x": x}, {}, {"y": y}) for x, y in zip(STEPS, SUMS, strict=True)]
EXPLICIT = [
    GoldenTensors({"x": x, "h": y - x}, {}, {"y": -y, "h_next": y})
    for x, y in zip(STEPS, SUMS, strict=True)
]


class Summing(Session):
    def __init__(self, batch=None, sign=1):
        self.inputs, self._sign = [port("x", (batch, 4))], sign

    def run(self, feeds):
        self._total = self._total + feeds["x"]
        return {"y": self._sign * self._total}

    def reset(self):
        self._total = 0


def result(runs, session, keys="", has_state=True):
    plan = plan_for(runs[0].inputs, runs[0].outputs, keys)
    plan = replace(plan, has_state=has_state, state={"h": "h_next"} if runs is EXPLICIT else {})
    tally = TargetTally(plan)
    tally.add(plan.entry, run_case(runs, session, plan))
    return tally.results(ResultKey("net"))[0]


@pytest.mark.parametrize("batch", [None, 1, 2])
def test_state_inside_the_target_is_carried_for_each_sample_of_any_batch(batch):
    assert result(HIDDEN, Summing(batch)).status is Status.PASSED


@pytest.mark.parametrize("batch", [None, 1, 2])
def test_the_targets_own_state_starts_at_zero_and_is_fed_back(batch):
    ports = [port("x", (batch, 4)), port("old", (batch, 4))]
    session = Computing(ports, lambda x, old: {"sum": old + x, "new": old + x})
    assert result(HIDDEN, session, "state: {old: new}").status is Status.PASSED


@pytest.mark.parametrize("keys", ["", "tolerance: {snr: 20}"])
def test_a_target_that_drops_its_state_fails_from_the_second_run(keys):
    found = result(HIDDEN, Computing([port()], lambda x: {"y": x}), keys)
    assert (found.status, found.tensors[0].run) == (Status.FAILED, 1)
    assert message(found).startswith("Run 1 is the first of the 5 runs that differs.")


def test_the_entrys_state_comes_from_the_target_and_not_from_the_golden():
    def cell(forgets):
        return lambda x, h: {"y": -(h + x), "h_next": x if forgets else h + x}

    ports = [port("x", (1, 4)), port("h", (1, 4))]
    assert result(EXPLICIT, Computing(ports, cell(False))).status is Status.PASSED
    found = result(EXPLICIT, Computing(ports, cell(True)))
    assert (found.status, found.tensors[0].run) == (Status.FAILED, 2)
    assert message(found).startswith("Run 1 is the first")


def test_a_target_may_keep_inside_what_the_source_has_as_an_input_and_an_output():
    assert result(EXPLICIT, Summing(sign=-1)).status is Status.PASSED


def test_quantised_state_starts_at_its_zero_point_and_is_rescaled():
    fed, given = Quantisation(1.0, -100), Quantisation(0.5, 3)

    def cell(x, old):
        total = old.astype(F32) + 100 + x
        return {"y": total, "new": np.int8(2 * total + 3)}

    ports = [port(), port("old", dtype=np.int8, quantisation=fed)]
    session = Computing(ports, cell, [Port("y"), Port("new", quantisation=given)])
    assert result(HIDDEN, session, "state: {old: new}").status is Status.PASSED


def test_a_target_is_reset_between_the_runs_of_a_model_without_state():
    runs = [GoldenTensors({"x": x}, {}, {"y": x}) for x in STEPS]
    assert result(runs, Summing(), has_state=False).status is Status.PASSED


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("", "list that input under the target's key `state`"),
        ("state: {olds: new}", "no such input. Did you mean 'old'?"),
        ("state: {old: news}", "no such output. Did you mean 'new'?"),
        ("state: {old: y}", r"'y' is \[3, 4\], so it cannot feed"),
    ],
)
def test_wrong_state_is_an_error(keys, fault):
    outputs = [Port("y"), Port("new")]
    session = Computing([port(), port("old", (1, 2))], lambda x, old: {"y": x, "new": old}, outputs)
    with pytest.raises(TargetError, match=fault):
        result(HIDDEN, session, keys)
