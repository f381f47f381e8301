"""The fixtures that `--only` and `--op` choose."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from persistor.downloads.stored_models import find_model
from persistor.errors import UsageError, did_you_mean
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.request import OpsRequest
from persistor.manifest.names import covers
from persistor.results import Result, ResultKey, Status
from persistor.suite.labels import labels_of
from persistor.workers.running import run_tasks
from persistor.workers.tasks import Task


def by_name(fixtures: Mapping[str, Path], patterns: Sequence[str]) -> dict[str, Path]:
    """Each pattern is a name, a folder of names or a glob, and must match something."""
    chosen = set() if patterns else set(fixtures)
    for pattern in (pattern.removeprefix("./") for pattern in patterns):
        found = [pattern] if pattern in fixtures else [n for n in fixtures if covers(pattern, n)]
        if not found:
            hint = did_you_mean(pattern, fixtures) or " Names start below the folder given."
            raise UsageError(f"--only: '{pattern}' matches no fixture.{hint}")
        chosen.update(found)
    return {name: folder for name, folder in fixtures.items() if name in chosen}


def by_op(
    fixtures: Mapping[str, Path], globs: Sequence[str], options: JobOptions
) -> dict[str, Path]:
    """Those that compute with such an op. One that cannot be read stays, to be reported."""
    if not globs:
        return dict(fixtures)

    def steps() -> Iterator[Task | Result]:
        for name, folder in fixtures.items():
            stored = find_model(key := ResultKey(name), folder, options.fetch)
            if isinstance(stored, Result):
                yield stored
            else:
                yield Task(key, OpsRequest(key, stored, options.trust))

    with contextlib.closing(run_tasks(steps(), options.execution)) as results:
        held = {
            result.name: set(result.ops) for result in results if result.status is Status.PASSED
        }
    for name, label in labels_of(fixtures).items():
        held.get(name, set()).add(label.op)  # The suite also tests ops that only hand values on.
    known = {op for ops in held.values() for op in ops}
    wanted: set[str] = set()
    for glob in globs:
        if not (found := {op for op in known if fnmatchcase(op, glob)}):
            hint = did_you_mean(glob, known) or " `persistor coverage` lists the ops of a folder."
            raise UsageError(f"--op: no fixture computes with an op '{glob}'.{hint}")
        wanted |= found
    return {name: path for name, path in fixtures.items() if held.get(name, wanted) & wanted}
