"""`replay --baseline`: compares each result with the one in an earlier JSON report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from persistor.divergence.causes import SinceBaseline, Trend
from persistor.errors import UsageError, describe, listed
from persistor.files import check_exists, read_text, shown
from persistor.jobs.known_failures import Scope, did_not_start
from persistor.reports.wording import Outcome, plain_outcome
from persistor.results import Result, ResultKey, Status, TensorResult
from persistor.runtimes.redaction import runtime_name
from persistor.runtimes.spec import meant_by

MAX_BYTES = 2**30

# A result has regressed if its outcome moved up this scale. Silently wrong values are the worst.
_SEVERITY = {
    **dict.fromkeys([Outcome.PASSED, Outcome.FOLDED], 0),
    **dict.fromkeys([Outcome.ROUNDING, Outcome.ORDER_ONLY, Outcome.NAN_ONLY], 1),
    Outcome.UNSUPPORTED: 1,
    Outcome.ERROR: 2,
    Outcome.FAILED: 3,
}


class _ResultJson(msgspec.Struct):
    name: str
    status: Status
    runtime: str | None = None
    folded: bool | None = None
    rounding: bool = False
    open_order: bool = False
    nan_only: bool = False
    kernel_behaviour: bool = False
    outside_claims: tuple[str, ...] = ()


class _ReportJson(msgspec.Struct):
    results: list[_ResultJson]


def read_report(path: Path) -> list[Result]:
    """Reads the outcomes in a JSON report. Each result has only what `outcome_of` needs."""
    check_exists(path, UsageError)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{shown(path)} is over {MAX_BYTES >> 30} GiB, which is the limit.")
        entries = msgspec.json.decode(read_text(path), type=_ReportJson).results
    except OSError as error:
        raise UsageError(f"cannot read {describe(error)}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"{shown(path)} is not a JSON report ({error}). Pass a file that "
            "`persistor replay --json` wrote."
        ) from error
    return list(map(_result, entries))


def _result(entry: _ResultJson) -> Result:
    tensor = TensorResult(
        "", False, rounding=entry.rounding, open_order=entry.open_order, nan_only=entry.nan_only
    )
    return Result(
        entry.name,
        entry.status,
        runtime=entry.runtime and runtime_name(entry.runtime),
        tensors=(tensor,),
        folded=entry.folded,
        outside_claims=entry.outside_claims,
        is_kernel_behaviour=entry.kernel_behaviour,
    )


class BaselineReport:
    def __init__(self, path: Path, scope: Scope, keys: Sequence[ResultKey]) -> None:
        """Reads the report at `path`. Raises if one of the runtimes has no result to compare."""
        old = [result for result in read_report(path) if plain_outcome(result) in _SEVERITY]
        names = {result.runtime for result in old if result.runtime}
        meant = meant_by(names, scope.runtimes)
        if len(names) == len(scope.runtimes) == 1:  # They may be two builds of one importer.
            meant = dict.fromkeys(names, scope.runtimes[0].name)
        old.sort(key=lambda result: result.name in scope.fixtures)  # An exact name wins.
        self._before = {
            ResultKey(name, meant.get(result.runtime, result.runtime)): plain_outcome(result)
            for result in old
            if result.runtime
            for name in scope.fixtures.called(result.name).names
        }
        compared = {key.runtime for key in keys if key in self._before}
        if lacking := [key.runtime for key in keys if key.runtime not in compared]:
            raise UsageError(
                f"--baseline: {shown(path)} has no result for these fixtures on {lacking[0]}. Its "
                f"runtimes: {listed(sorted(names), 4)}. Pass a report of the same fixtures and "
                "runtimes."
            )

    def compared(self, result: Result) -> Result:
        """Notes a change since the baseline. A failure that is no regression becomes expected."""
        before, now = self._before.get(result.key), _SEVERITY.get(plain_outcome(result))
        if now is None or result.outside_claims or did_not_start(result):
            return result
        if before is None:
            trend = Trend.NEW if now else None
        elif now > _SEVERITY[before]:
            trend = Trend.REGRESSED
        else:
            trend = Trend.FIXED if _SEVERITY[before] and not now else None
        since = (SinceBaseline(trend, before or ""),) if trend else ()
        is_expected = bool(now) and trend is not Trend.REGRESSED
        return replace(result, causes=(*result.causes, *since), expected_failure=is_expected)
