import hashlib

import pytest

from persistor import PersistorError
from persistor.fixtures.record import Provenance, Record
from persistor.models.replayable import recorded_options
from tests.workspace import write

FILES = {"w.h5": "weights", "layers.py": "Scale = 7"}


@pytest.fixture
def record(tmp_path):
    for name, text in FILES.items():
        write(tmp_path / name, text)
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in FILES.items()}
    entry = {"signature": "other", "tags": [], "weights": "w.h5"}
    entry["custom_objects"] = {"Scale": "layers.py:Scale"}
    return Record(Provenance(entry, {"model": digests}), (), {})


def test_a_download_is_opened_as_its_entry_said(tmp_path, record):
    options = recorded_options(tmp_path / "golden/m", record, trust=True)
    assert (options.signature, options.tags, options.weights) == ("other", (), tmp_path / "w.h5")
    assert options.custom_objects == {"Scale": 7}


def test_a_record_runs_no_code_without_trust_and_takes_no_changed_file(tmp_path, record):
    with pytest.raises(PersistorError, match="Pass --trust"):
        recorded_options(tmp_path / "golden/m", record, trust=False)
    write(tmp_path / "w.h5", "retrained")
    with pytest.raises(PersistorError, match="w.h5, which is missing or has changed"):
        recorded_options(tmp_path / "golden/m", record, trust=True)
