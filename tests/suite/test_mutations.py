"""A sample of what `scripts/mutate` tries."""

import csv
import re

import numpy as np
import pytest

from persistor.suite.catalogue import cases_of, family_of, op_names
from scripts.mutations import generic, reported, reported_by_class
from scripts.mutations.call import Call
from scripts.mutations.equivalents import reason_to_set_apart
from scripts.mutations.kinds import specific_mutants
from scripts.mutations.mutant import Mutant, result
from scripts.mutations.right_kernels import right_kernels
from scripts.mutations.trials import Trial, Verdict, attempt, verdicts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def missed(mutants):
    counted = [mutant for mutant in mutants if not reason_to_set_apart(mutant)]
    assert counted
    return [mutant.name for mutant in counted if attempt(mutant).verdict is not Verdict.CAUGHT]


def test_every_reported_bug_is_caught():
    assert missed(reported.MUTANTS) == []


@pytest.mark.parametrize("report", ["tfjs 7012", "tf2onnx 854", "tf2onnx 172", "tensorflow 22377"])
def test_bugs_that_need_a_size_several_ops_or_a_second_run_are_caught(report):
    mutants = [mutant for kind in reported_by_class.KINDS.values() for mutant in kind]
    assert missed([mutant for mutant in mutants if report in mutant.mistake]) == []


def test_every_public_report_has_a_mutant(test_data):
    with (test_data / "importer-bugs.tsv").open(encoding="utf-8") as file:
        reports = {row["report"].rpartition("/")[2] for row in csv.DictReader(file, delimiter="\t")}
    cited = {number for mutant in reported.MUTANTS for number in re.findall(r"\d+", mutant.mistake)}
    assert reports - cited == set()


def test_a_mutant_of_every_family_is_caught():
    first = {family_of(mutant.op): mutant for mutant in reversed(specific_mutants())}
    assert set(first) == {family_of(op) for op in op_names()}
    assert missed(first.values()) == []


@pytest.mark.parametrize("kind", generic.KINDS)
def test_generic_mutants_are_caught(kind):
    ops = ("Cumsum", "SpaceToBatch", "Sub", "TopKV2")
    assert missed([mutant for op in ops for mutant in generic.KINDS[kind](op)]) == []


def test_no_case_fails_a_right_kernel():
    ops = {"MaxPool", "Softplus", "Sum", "TopKV2"}
    kernels = [kernel for kernel in right_kernels() if kernel.op in ops]
    outcomes = [outcome for kernel in kernels for outcome in verdicts(kernel)]
    assert [outcome.case.path for outcome in outcomes if outcome.verdict is Verdict.CAUGHT] == []
    assert {outcome.case.op for outcome in outcomes if outcome.verdict is Verdict.SURVIVED} == ops


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [
        (Call.run, Verdict.SURVIVED),
        (result(lambda out, x: out * (1 + 1e-6)), Verdict.SURVIVED),
        (result(lambda out, x: out * (1 + 1e-4)), Verdict.CAUGHT),
        (result(lambda out, x: out + 0 * np.ones_like(x).max()), Verdict.RAISED),
        (result(lambda out, x: out.reshape(999)), Verdict.NEVER_RUNS),
    ],
)
def test_only_a_value_outside_the_stored_tolerance_is_a_catch(kernel, verdict):
    assert attempt(Mutant("Tanh", "", kernel)).verdict is verdict


def test_a_case_that_fails_without_a_mutant_stops_the_run(monkeypatch):
    (case, *_) = cases_of("Tanh")
    monkeypatch.setattr(Call, "outputs", lambda call: [call[0]])
    with pytest.raises(RuntimeError, match="Tanh/float32_values fails without a mutant"):
        Trial(case).verdict(Mutant("Tanh", "", Call.run))
