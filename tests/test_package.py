"""persistor as others get it: its public names, its imports and its installation."""

import importlib
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from persistor import load_fixture
from tests.workspace import ROOT, manifest, run_python, save_dense

# Released names. Add to these lists, and never take from them.
PUBLIC = {
    "persistor": "BASE_DIR Fixture PersistorError TensorFlowPersistor load_fixture",
    "persistor.embeddings": "get_tensor_output save_as_embedding save_embedding",
    "persistor.graphs": "Fingerprint ParameterCounts Summary asset_annotations collection_defs "
    "count_parameters fingerprints node_names_in_collections summary train_ops variables_to_save",
    "persistor.runtimes": "Folded Reply Runtime UnsupportedError",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_module_offers_exactly_its_listed_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, public) for public in module.__all__)


def test_reading_comparing_and_help_load_no_tensorflow():
    done = run_python(f"""
        import contextlib, sys
        from persistor import TensorFlowPersistor, load_fixture
        from persistor.cli import main
        fixture = load_fixture({str(ROOT / "golden/digits")!r})
        fixture.assert_matches(fixture.predictions)
        with contextlib.suppress(SystemExit):
            main(["--help"])
        print(sorted({{"tensorflow", "keras", "h5py", "ml_dtypes"}} & set(sys.modules)))
    """)
    assert "calibrate" in done.stdout
    assert done.stdout.endswith("[]\n")


def shipped_sources(root):
    files = (root / "persistor/runtimes/shipped").rglob("*.*")
    return sorted(file.relative_to(root) for file in files if file.suffix != ".pyc")


def sh(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_a_manifest_outside_the_checkout(persistor, tmp_path, route):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "persistor", source / "persistor")
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    if route == "wheel":
        sh(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        [requirement] = (source / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Release"]):
            sh("git", *words, cwd=source)
        requirement = f"git+{source.as_uri()}"
    # The new environment borrows TensorFlow from this one, but not the editable persistor.
    venv.create(environment)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    sh(environment / "bin/python", "-m", "pip", "install", *options, requirement)
    shutil.rmtree(source)

    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    where = sh(
        environment / "bin/python", "-c", "import persistor as p; print(p.__file__)", env=clean
    )
    assert Path(where.strip()).is_relative_to(packages)
    assert shipped_sources(packages) == shipped_sources(ROOT) != []
    save_dense()
    manifest("name: dense, model: dense.pb")
    assert "1 created" in sh(
        environment / "bin/persistor", "generate", "--html", "r.html", env=clean
    )
    assert sorted(load_fixture("golden/dense").predictions) == ["y", "z"]
