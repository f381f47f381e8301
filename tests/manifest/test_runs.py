from pathlib import Path

import pytest

from persistor.errors import ManifestError
from persistor.manifest.loading import parse_specs


def specs(keys, defaults="{}"):
    text = f"defaults: {defaults}\nmodels:\n  - name: m\n    model: m.pb\n    {keys}\n"
    return parse_specs(text, Path("models.yaml"))


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("runs: 0", "runs must be a whole number, 1 or more"),
        ("runs: 2.5", "runs must be a whole number"),
        ("runs: [a.npy, b.npy]", "not a list"),
        ("runs: 1e9", "the limit is 100,000"),
        ("state: h", "as in `state: {h: h_next}`"),
        ("state: {h: }", "the output that feeds 'h' must be text"),
        ("state: {h: a, 'h:0': b}", "already listed"),
        ("inputs: {x: {file: a.npy, per_run: 3}}", "per_run must be true or false"),
        ("inputs: {x: {random: normal, per_run: true}}", "drawn anew for each run"),
        ("inputs: {x: {random: ranges, high: 3}}", "cannot be used with `ranges`"),
        ("labels: y.npy", "{file: test.npz, key: y}"),
        ("targets: {t: {model: [a.tflite, b.tflite]}}", "needs a function that joins them"),
        ("targets: {t: {model: []}}", "`model` is an empty list"),
    ],
)
def test_a_wrong_key_names_its_line_and_fault(keys, fault):
    with pytest.raises(ManifestError) as raised:
        specs(keys)
    assert str(raised.value).startswith("models.yaml:5: ") and fault in str(raised.value)


def test_runs_and_state_make_a_golden_stale_and_labels_do_not():
    variants = ("seed: 0", "runs: 3", "state: {h: h_next}", "labels: {value: [1]}")
    plain, runs, state, labels = (specs(keys)[0].describe() for keys in variants)
    assert plain == labels and plain not in (runs, state)


@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ("seed: 0", 9),
        ("inputs: {x: {file: a.npy, per_run: true}}", None),
        ("cases: {a: {x: {file: a.npy, per_run: true}}}", None),
    ],
)
def test_data_with_a_row_for_each_run_outranks_the_default_count(keys, runs):
    assert [spec.runs for spec in specs(keys, "{runs: 9}")] == [runs]
