import hashlib
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The tests' own TensorFlow gives expected values, so it runs as the workers' does.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"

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
