import shutil
from pathlib import Path

import pytest

from persistor.compare import Tolerance
from persistor.fixtures.store import Store
from persistor.jobs import JobOptions
from persistor.jobs.calibrate import trial_settings
from persistor.jobs.check import check
from persistor.jobs.listing import load_specs
from persistor.results import Status
from persistor.workers.tasks import Execution, Numerics
from tests.workspace import ROOT, write

UNSEEN = Numerics(threads=3, onednn=True, instruction_set="AVX")


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def check_under(numerics, manifest, golden):
    options = JobOptions(Execution(numerics=numerics))
    results = check(load_specs(manifest).specs, Store(golden.absolute()), options)
    return [result for result in results if result.status is not Status.SKIPPED]


def test_a_calibrated_tolerance_holds_on_an_unseen_setting_and_catches_real_faults(persistor):
    shutil.copytree(ROOT / "scripts/builders", "builders")
    write("models.yaml", """
        models:
          - name: net  # A comment that must stay.
            builder: builders/mobilenet.py:classifier
            outputs: [logits, probabilities]
            tolerance: {atol: 1}  # The default would cover the noise, and so would be kept.
          - name: exact
            builder: builders/ops.py:reverse
            args: {dtype: float32}
            tolerance: {rtol: 0, atol: 0}
    """)  # fmt: skip
    outcome = persistor("calibrate", "--write", "-j", 1)
    net, exact = load_specs(Path("models.yaml")).specs
    noise = outcome["net"]["tensors"][0]["max_abs"]
    assert (outcome.status, outcome["net"]["warnings"]) == (0, [])
    assert 0 < 10 * noise <= net.tolerances({})("logits").atol <= 11.1 * noise
    assert exact.tolerances({})("output") == Tolerance(0, 0)
    assert "# A comment that must stay." in Path("models.yaml").read_text()

    assert persistor("generate", "net", "--strict").status == 0
    assert UNSEEN not in trial_settings()
    [unseen] = (
        r for r in check_under(UNSEEN, Path("models.yaml"), Path("golden")) if r.name == "net"
    )
    assert unseen.status is Status.PASSED
    assert unseen.tensors[0].max_abs > 0

    source = "builders/mobilenet.py"
    for old, new in [
        ("epsilon=self.epsilon", "epsilon=self.epsilon * 1.1"),
        ('stride, "SAME", dilations=rate', "stride, [[0, 0], *[[size // 2] * 2] * 2, [0, 0]]"),
    ]:
        edit(source, old, new)
        assert persistor("check", "net").statuses == {"net": "failed"}
        edit(source, new, old)


@pytest.mark.parametrize("numerics", [UNSEEN, Numerics(instruction_set="AVX")], ids=str)
def test_the_projects_own_tolerances_hold_on_settings_that_calibrate_did_not_see(numerics):
    results = check_under(numerics, ROOT / "models.yaml", ROOT / "golden")
    assert [r for r in results if r.status is not Status.PASSED] == []
    assert any(tensor.max_abs for result in results for tensor in result.tensors)
