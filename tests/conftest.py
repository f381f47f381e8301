import hashlib
import json
import os
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from persistor.cli import main
from tests.cluster import dask_cluster

# The tests' own TensorFlow gives expected values, so it runs as the workers' does.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
# Set before any worker starts, and away from the user's own downloads.
_cache = tempfile.TemporaryDirectory(prefix="persistor-cache-")
os.environ["PERSISTOR_CACHE"] = _cache.name

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """The folder of real models and published fixtures."""
    folder = os.environ.get("PERSISTOR_TEST_DATA")
    if not folder:
        pytest.skip("PERSISTOR_TEST_DATA does not name the folder of real models and fixtures")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def published(test_data):
    """Deeplearning4j's published graphs/ and keras/, unpacked once into a cache. Do not write."""
    archive = test_data / "dl4j-fixtures.tar.xz"
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()[:16]
    cache = Path(tempfile.gettempdir()) / f"persistor-published-{digest}"
    if not cache.exists():
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive) as tar:
            tar.extractall(Path(scratch) / "tree", filter="data")
            try:
                (Path(scratch) / "tree").rename(cache)
            except OSError:
                assert cache.exists(), "another test process should have unpacked it"
    return cache


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The address of a real Dask scheduler that has one worker."""
    with dask_cluster(tmp_path_factory.mktemp("dask")) as (address, start_worker):
        start_worker()
        yield address


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    results: list

    @property
    def text(self):
        return self.out + self.err

    @property
    def statuses(self):
        return {result["name"]: result["status"] for result in self.results}

    def __getitem__(self, name):
        [result] = [result for result in self.results if result["name"] == name]
        return result


@pytest.fixture
def persistor(tmp_path, tmp_path_factory, monkeypatch, capsys):
    """Runs the command in `tmp_path`, in this process, which keeps the fork server warm."""
    monkeypatch.chdir(tmp_path)
    reports = tmp_path_factory.mktemp("reports")

    def run(*words):
        words = [str(word) for word in words]
        report = reports / "report.json"
        report.unlink(missing_ok=True)
        if words[0] not in ("add", "inspect", "embed", "reduce") and "--json" not in words:
            words += ["--json", str(report)]
        capsys.readouterr()
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        results = json.loads(report.read_text()).get("results", []) if report.exists() else []
        return Outcome(status, *capsys.readouterr(), results)

    return run
