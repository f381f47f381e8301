"""The report for scripts. Keys may be added to version 1, but never removed or changed."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from persistor.reports.wording import full_message
from persistor.results import Divergence, Result, TensorResult


def json_report(results: Iterable[Result]) -> Iterator[bytes]:
    """One result a line, so that thousands of them can be searched and compared."""
    yield b'{"version": 1, "results": ['
    for number, result in enumerate(results):
        yield (b",\n" if number else b"\n") + json.dumps(_as_json(result), allow_nan=False).encode()
    yield b"\n]}\n"


def _findings(found: Result | TensorResult) -> dict[str, bool]:
    """Each is written only where it holds."""
    facts = {"rounding": found.rounding, "open_order": found.open_order, "nan_only": found.nan_only}
    return {key: holds for key, holds in facts.items() if holds}


def _divergence(divergence: Divergence) -> dict[str, object]:
    named = {
        "node": divergence.node,
        "op": divergence.op,
        "attributes": dict(divergence.attributes),
    }
    if divergence.confirmed is None:
        return {**named}
    keys = ("dtype", "status", "message", "confirmed")
    return named | {key: getattr(divergence, key) for key in keys}


def _as_json(result: Result) -> dict[str, Any]:
    first, every = result.first_divergence, result.divergences
    optional = {
        "repairs": result.repairs or None,
        "cause": result.cause or None,
        "runtime": result.runtime,
        "target": result.target,
        "adaptations": result.adaptations or None,
        "folded": result.folded,
        "unsupported_ops": result.unsupported_ops or None,
        "expected_failure": result.expected_failure or None,
        "unexpected_pass": result.unexpected_pass or None,
        **_findings(result),
        "first_divergence": first and _divergence(first),
        "divergences": None if every is None else list(map(_divergence, every)),
    }
    return {
        "name": result.name,
        "status": result.status,
        "message": full_message(result),
        "seconds": round(result.seconds, 4),
        "warnings": result.warnings,
        "tensors": [
            {
                key: getattr(tensor, key)
                for key in ("name", "passed", "max_abs", "max_rel", "mismatched")
            }
            | _findings(tensor)
            | ({"agreement": asdict(tensor.agreement)} if tensor.agreement else {})
            | ({"change": tensor.change} if tensor.change else {})
            for tensor in result.tensors
        ],
        **{key: value for key, value in optional.items() if value is not None},
    }
