"""What a result says about the ops at fault. Needs no TensorFlow."""

from dataclasses import replace

from persistor.results import Divergence, Result, Status


def faults_of(result: Result) -> list[Divergence]:
    """Each op that a result blames. One that is known only by its type has no node."""
    first = result.first_divergence
    found = list(result.divergences or ([replace(first, status=result.status)] if first else []))
    lacking = sorted(set(result.unsupported_ops) - {divergence.op for divergence in found})
    return [*found, *(Divergence("", op, status=Status.UNSUPPORTED) for op in lacking)]


def doubted(result: Result) -> Result:
    """With the op named as a mere suspect, so that a search puts it to the test."""
    first = result.first_divergence
    return replace(result, first_divergence=replace(first, confirmed=False)) if first else result


def lacks_culprit(result: Result) -> bool:
    """Whether a runtime gave no values for a graph, and no op is known to be the reason."""
    gave_none = result.status in (Status.ERROR, Status.UNSUPPORTED)
    # An error without ops came before the runtime got the graph.
    got_graph = bool(result.ops) or result.crashed
    first = result.first_divergence
    return gave_none and got_graph and not (result.unsupported_ops or (first and first.confirmed))


def needs_search(result: Result, *, all_ops: bool) -> bool:
    is_refused = result.status in (Status.ERROR, Status.UNSUPPORTED) and bool(result.ops)
    return result.has_fault or lacks_culprit(result) or (all_ops and is_refused)
