"""Judges a target's cases together: a share is of all their samples, as if they were one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from persistor.compare.differences import pooled
from persistor.compare.verdicts import wrong_dtype
from persistor.errors import listed
from persistor.reports.sentences.comparisons import agreement_text
from persistor.results import Agreement, TensorResult
from persistor.targets.judging import Answer

_CASES_NAMED = 20


@dataclass(frozen=True)
class Measured:
    """An output's verdict in one case, with the part that it adds to a share, if there is one."""

    verdict: TensorResult
    share: Agreement | None


@dataclass(frozen=True)
class Pooled:
    """An output over all the cases."""

    verdict: TensorResult
    text: str
    """Its figure, with the cases that differ."""


def measured(verdicts: Sequence[TensorResult], answer: Answer) -> dict[str, Measured]:
    golden, plan = answer.outputs.golden.outputs, answer.outputs.plan
    comparable = [
        n
        for n, v in golden.items()
        if v.shape == answer.arrays[n].shape
        and not wrong_dtype(v, answer.arrays[n], plan.tolerance_for(n))
    ]

    def share(verdict: TensorResult) -> Agreement | None:
        tolerance, size = plan.tolerance_for(verdict.name), golden[verdict.name].size
        if not tolerance.is_by_value:
            # What follows a box is judged by its values, and not by its count of rows.
            is_own = verdict.agreement and verdict.agreement.measure != "values"
            return verdict.agreement if is_own else None
        if not (tolerance.mismatch and tolerance.reads_values and verdict.name in comparable):
            return None
        return Agreement(
            "values", "places", size - verdict.mismatched, size, 1 - tolerance.mismatch
        )

    return {verdict.name: Measured(verdict, share(verdict)) for verdict in verdicts}


def pool(cases: Mapping[str, Measured]) -> Pooled:
    """Of one output, by the names of the cases. A case without a share is never outweighed."""
    verdicts = [case.verdict for case in cases.values()]
    shares = [case.share for case in cases.values() if case.share]
    share = pooled(shares) if shares else None
    stands_alone = [case.verdict.passed for case in cases.values() if not case.share]
    verdict = TensorResult(
        verdicts[0].name,
        passed=all(stands_alone) and (share is None or share.is_enough),
        max_abs=_largest([verdict.max_abs for verdict in verdicts]),
        max_rel=_largest([verdict.max_rel for verdict in verdicts]),
        mismatched=sum(verdict.mismatched for verdict in verdicts),
        agreement=share,
    )
    differing = [name for name, case in cases.items() if _differs(case)]
    where = f" It differs in {listed(differing, _CASES_NAMED)}." if differing else ""
    text = f"{verdict.name}: {_figure(verdict, verdicts)}.{where if len(cases) > 1 else ''}"
    return Pooled(replace(verdict, message="" if verdict.passed else text), text)


def _differs(case: Measured) -> bool:
    share = case.share
    is_partly = share is not None and share.measure != "values" and share.agreeing < share.total
    return is_partly or not case.verdict.passed


def _figure(whole: TensorResult, cases: Sequence[TensorResult]) -> str:
    if share := whole.agreement:
        needed = f"; {share.needed * 100:.10g}% must" if share.needed < 1 else ""
        return agreement_text(share) + needed
    passed = sum(case.passed for case in cases)
    count = f" in {passed:,} of {len(cases):,} cases" if len(cases) > passed or passed > 1 else ""
    error = "" if whole.max_abs is None else f"; the largest error is {whole.max_abs:.2g}"
    return f"within tolerance{count}{error}"


def _largest(figures: Sequence[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)
