"""Writes the JSON report. Keys may be added to version 1, but never removed or changed."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from persistor.divergence.causes import SinceBaseline
from persistor.reports.sentences import sentence
from persistor.reports.wording import (
    listed_faulty_ops,
    message,
    op_attributes,
    op_message,
    warning_texts,
)
from persistor.results import Divergence, LayerRow, Result, TensorResult


def json_report(results: Iterable[Result]) -> Iterator[bytes]:
    """Yields the JSON report in chunks, with one result per line so that grep and diff work."""
    yield b'{"version": 1, "results": ['
    for number, result in enumerate(results):
        yield (b",\n" if number else b"\n") + json.dumps(_result(result), allow_nan=False).encode()
    yield b"\n]}\n"


def _result(result: Result) -> dict[str, object]:
    first, every = result.first_faulty_op, listed_faulty_ops(result)
    optional = {
        "repairs": list(map(sentence, result.repairs)) or None,
        "cause": result.root_cause and sentence(result.root_cause),
        "runtime": result.runtime,
        "target": result.target,
        "adaptations": list(map(sentence, result.adaptations)) or None,
        "folded": result.folded,
        "unsupported_ops": result.unsupported_op_types or None,
        "expected_failure": result.expected_failure or None,
        "unexpected_pass": result.unexpected_pass or None,
        "outside_claims": list(result.outside_claims) or None,
        "kernel_behaviour": result.is_kernel_behaviour or None,
        "baseline": (since := result.find(SinceBaseline)) and since.trend,
        **_failure_kinds(result),
        "first_divergence": first and _faulty_op(first),
        "divergences": list(map(_faulty_op, every)) if result.searched_all_ops else None,
        "layers": list(map(_layer, result.layers)) or None,
    }
    return {
        "name": result.name,
        "status": result.status,
        "message": message(result),
        "seconds": round(result.seconds, 4),
        "warnings": warning_texts(result),
        "tensors": list(map(_tensor, result.tensors)),
        **{key: value for key, value in optional.items() if value is not None},
    }


def _tensor(tensor: TensorResult) -> dict[str, object]:
    return {
        "name": tensor.name,
        "passed": tensor.passed,
        "max_abs": tensor.max_abs,
        "max_rel": tensor.max_rel,
        "mismatched": tensor.mismatched,
        **_failure_kinds(tensor),
        **({"agreement": asdict(tensor.agreement)} if tensor.agreement else {}),
        **({"change": tensor.change} if tensor.change else {}),
        **({} if tensor.run is None else {"run": tensor.run}),
        **({} if tensor.snr is None else {"snr": _finite(tensor.snr)}),
    }


def _failure_kinds(found: Result | TensorResult) -> dict[str, bool]:
    """Returns those of the flags `rounding`, `open_order` and `nan_only` that are true."""
    facts = {"rounding": found.rounding, "open_order": found.open_order, "nan_only": found.nan_only}
    return {key: holds for key, holds in facts.items() if holds}


def _faulty_op(op: Divergence) -> dict[str, object]:
    return {
        "node": op.node,
        "op": op.op,
        "attributes": op_attributes(op),
        "dtype": op.dtype,
        "status": op.status,
        "message": op_message(op),
        "confirmed": op.confirmed,
        **({"target_tensor": op.target_tensor} if op.target_tensor else {}),
    }


def _layer(layer: LayerRow) -> dict[str, object]:
    return {
        **asdict(layer),
        "error": _finite(layer.error),
        "added_error": _finite(layer.added_error),
        "explained_error": _finite(layer.explained_error),
        "fault": layer.fault and sentence(layer.fault),
    }


def _finite(number: float) -> float | None:
    """Returns None for an infinity or NaN, which JSON cannot hold."""
    return number if math.isfinite(number) else None
