import re
import shutil

from tests.workspace import ROOT, write


def test_the_example_of_cases_generates(persistor):
    shutil.copytree(ROOT / "scripts", "scripts")
    page = (ROOT / "docs/reference/cases.md").read_text()
    write("models.yaml", re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    names = ["classifier/chelsea", "classifier/coffee", "digits/single", "digits/batch"]
    assert persistor("generate").statuses == dict.fromkeys(names, "created")
    assert persistor("check", "classifier/coffee").statuses == {"classifier/coffee": "passed"}
