import itertools
from pathlib import Path

import pytest
import tensorflow as tf
from junitparser import Error, Failure, JUnitXml, Skipped

from persistor.reports.junit import junit_report
from persistor.results import Divergence, Raised, Result, Status
from tests.stored_fixtures import store


def read(results, strict=False):
    return JUnitXml.fromstring(junit_report(results, strict=strict))


def cases(document):
    return [case for suite in document for case in suite]


@pytest.mark.parametrize(
    ("fields", "lenient", "strict"),
    [
        ({"status": Status.PASSED}, None, None),
        ({"status": Status.CREATED}, None, None),
        ({"status": Status.PASSED, "warnings": (Raised("weak"),)}, None, Failure),
        ({"status": Status.FAILED}, Failure, Failure),
        ({"status": Status.ERROR}, Error, Error),
        ({"status": Status.UNSUPPORTED}, Error, Error),
        ({"status": Status.SKIPPED}, Skipped, Failure),
        ({"status": Status.FAILED, "expected_failure": True}, Skipped, Skipped),
    ],
)
def test_each_result_gets_the_outcome_that_ci_servers_count(fields, lenient, strict):
    results = [Result("one", **fields), Result("other", Status.PASSED)]
    for is_strict, expected in ((False, lenient), (True, strict)):
        outcomes = [type(outcome) for outcome in cases(read(results, is_strict))[0].result]
        assert outcomes == ([expected] if expected else [])


def test_totals_and_suites_follow_the_runtimes():
    statuses = [Status.PASSED, Status.FAILED, Status.FAILED, Status.ERROR, Status.SKIPPED]
    pairs = itertools.product(enumerate(statuses), ["litert", "openvino"])
    document = read([Result(f"f{n}", s, seconds=0.5, runtime=r) for (n, s), r in pairs])
    assert (document.tests, document.failures, document.errors, document.time) == (10, 4, 2, 5)
    assert [(s.name, s.tests, s.failures, s.errors, s.skipped) for s in document] == [
        ("persistor.litert", 5, 2, 1, 1),
        ("persistor.openvino", 5, 2, 1, 1),
    ]


def test_a_failure_gives_its_cause_divergence_and_warnings():
    result = Result(
        "conv", Status.FAILED, (Raised("y differs.\nz differs."),),
        warnings=(Raised("weak"), Raised("weak")),
        root_cause=Raised("numpy 1 is now 2"), faulty_ops=(Divergence("conv1", "Conv2D"),),
    )  # fmt: skip
    [case] = cases(read([result]))
    assert case.result[0].message == "y differs."
    assert case.result[0].text.splitlines()[1:] == [
        "z differs.",
        "Cause: numpy 1 is now 2.",
        "First divergence: 'conv1' (Conv2D).",
    ]
    assert case.system_out == "warning: weak"


def test_text_that_xml_cannot_carry_is_spelt_out():
    text = '<a>&"]]> é😀\x00\x1b\udcff\uffff'
    [case] = cases(
        read(
            [
                Result(
                    text,
                    Status.ERROR,
                    causes=(Raised(text),),
                    warnings=(Raised(text),),
                    runtime=text,
                )
            ]
        )
    )
    assert case.name == case.result[0].text == '<a>&"]]> é😀\\x00\\x1b\\udcff\\uffff'


@pytest.mark.parametrize(
    "results", [[], [Result("remote", Status.SKIPPED, causes=(Raised("not downloaded"),))]]
)
def test_a_run_that_looked_at_nothing_is_an_error(results):
    assert read(results).errors == 1


@pytest.mark.parametrize(("value", "status"), [(1.0, 0), (2.0, 1)])
def test_the_command_writes_a_report_that_agrees_with_its_exit_status(persistor, value, status):
    store("old/a", predictions={"y": [1.0]})
    store("new/a", predictions={"y": [value]})
    assert persistor("diff", "old", "new", "--junit", "out/junit.xml").status == status
    assert JUnitXml.fromfile("out/junit.xml").failures == status


def test_strict_reaches_the_report(persistor, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/y.prediction.csv").write_text("3\n")
    (tmp_path / "a/y.prediction.shape").write_text("1\n")
    command = ("export", "a", "--format", "npz", "-o", "out", "--junit", "junit.xml")
    for flags in ([], ["--strict"]):
        status = persistor(*command, *flags).status
        assert status == JUnitXml.fromfile("junit.xml").failures == len(flags)


@pytest.mark.parametrize(
    ("line", "flags", "status"), [("a", [], 1), ("gone", [], 0), ("gone", ["--strict"], 1)]
)
def test_an_outdated_list_of_known_failures_reaches_the_report(persistor, line, flags, status):
    with tf.Graph().as_default() as graph:
        tf.negative(tf.compat.v1.placeholder(tf.int64, name="x"), "y")
    data = graph.as_graph_def().SerializeToString()
    store("golden/a", inputs={"x": [1]}, predictions={"y": [-1]}, graph=data)
    Path("known.txt").write_text(line)
    outcome = persistor("replay", "golden", "--expect", "known.txt", "--junit", "j.xml", *flags)
    report = JUnitXml.fromfile("j.xml")
    assert outcome.status == report.failures + report.errors == status
