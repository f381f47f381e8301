"""The floors that pyproject.toml declares are those that scripts/test-floor installs."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.workspace import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def versions(requirements, operator):
    return {
        requirement.name: Version(bound.version)
        for requirement in map(Requirement, requirements)
        for bound in requirement.specifier
        if bound.operator == operator
    }


def test_everything_that_users_install_has_a_floor_that_is_tested():
    extras = PROJECT["optional-dependencies"]
    for_users = [extras[extra] for extra in extras.keys() - {"all", "test", "dev"}]
    declared = [line for group in (PROJECT["dependencies"], *for_users) for line in group]
    lines = (ROOT / "constraints-floor.txt").read_text().splitlines()
    pins = versions([line for line in lines if not line.startswith("#")], "==")
    names = [Requirement(line).name for line in declared]
    assert versions(declared, ">=") == {name: pins.get(name) for name in names}


def test_tensorflow_comes_first_so_that_uv_takes_its_newest():
    assert Requirement(PROJECT["dependencies"][0]).name == "tensorflow"
