"""Derives more cases from the written ones, by applying the same rules to every op.

A *rule* changes a written case, its *base*, in one way: it may widen an axis or add a Transpose.
Rules know nothing about ops, so a rule yields *candidates*, and some of them are invalid. A derived
case is the first candidate that TensorFlow accepts. To list the suite without TensorFlow,
refused.json stores how many candidates come before that one. `python -m scripts.snapshot_cases`
writes that file.

Each rule makes one case for every op that it fits, from the first base that works. The ops that
models use most also get cases from a share of their other bases. A hash of the names picks those,
so that adding a case never changes the cases that exist.
"""

import fnmatch
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.suite import graph_rules as graphs
from persistor.suite import operand_rules as operands
from persistor.suite.bases import Base, Rule, then
from persistor.suite.cases import OpCase
from persistor.suite.labels import Edge, is_kernel_behaviour
from persistor.suite.values import Bits
from persistor.suite.wiring import signature

REFUSED = Path(__file__).with_name("refused.json")
Candidates = dict[str, Iterator[OpCase]]
"""The candidates for each derived case, by the case's name."""

_MOST_USED = (
    "Conv2D DepthwiseConv2dNative Conv2DBackpropInput MaxPool AvgPool MatMul BatchMatMulV2 "
    "BiasAdd FusedBatchNormV3 Softmax AddV2 Sub Mul RealDiv Maximum Sum Mean Max ArgMax Cumsum "
    "TopKV2 Reshape Transpose Squeeze ExpandDims ConcatV2 Pack Split SplitV Unpack Slice "
    "StridedSlice GatherV2 Tile Pad MirrorPad ResizeBilinear ResizeNearestNeighbor SpaceToBatchND "
    "BatchToSpaceND Einsum SelectV2"
)
# These shares keep the suite under 15,000 cases.
_SHARE_OF_BASES, _SHARE_OF_CHAIN_CHANGES = 0.12, 0.03
# Converters go wrong most often when they move a Transpose through an op.
_SHARE_OF_BASES_BY_RULE = {"between_transposes": 0.4}

# These families have graphs that keep something between nodes, and so perhaps between runs.
_WITH_STATE = ("containers", "control_flow", "stateful")
_ELEMENTWISE = ("unary", "arithmetic", "logic")
# Other values or sizes would be invalid for these ops, or too close to a step, without any error.
_FRAGILE_FAMILIES = ("detection", "recurrent", "signals", "sparse", "strings")
_FRAGILE_OPS = (
    "*Inverse *Determinant *Solve Cholesky Lu Svd *Stitch ImageProjective* CropAndResize Draw* "
    "Fused*D Igamma* Zeta Polygamma Betainc Bitcast *SetOperation Histogram* *Bound "
    "FakeQuant* QuantizeAnd* Dequantize"
)
# A change could expose memory that these ops never write.
_PARTLY_UNINITIALISED = "Empty BlockLSTM*"
# These get few cases, since models rarely have them, or converters treat them as another op.
_RARE_OPS = (
    "Add Inv Concat Gather Reverse BiasAddV1 BatchMatMul BatchMatMulV3 FusedBatchNorm "
    "FusedBatchNormV2 BatchNorm* Snapshot DeepCopy PreventGradient CheckNumerics* Conjugate* "
    "Matrix*V2 Sparse* Unique* TruncateMod X* Bitwise* *Shift *Grad Diag* Matrix*Diag "
    "MatrixDiagPart *Segment[MP][ir]* Cross TensorScatter[SM]* SpaceToBatch BatchToSpace "
    "MaxPoolV2 *BackpropInputV2 Depthwise*Input Bincount NthElement ListDiff EuclideanNorm "
    "ResizeArea StopGradient EnsureShape Placeholder* InTopK Unravel* Invert* Approximate* *NoNan "
    "Rint Erfc Erfinv *gamma A*h IsInf IsNan Truncate* Adjust[HS]*"
)

_ORDINARY_VALUES = {Edge.MIXED_SIGNS, Edge.TIES}
_SPECIAL_CASES = {
    *(Edge.EMPTY, Edge.LARGE, Edge.TINY, Edge.THRESHOLD, Edge.OUT_OF_RANGE, Edge.ZERO, Edge.NAN),
    *(Edge.FED_OPERAND, Edge.WIDE),
}
_COPIES_OF_FIRST_CASE = "*_unknown_sizes *_int32 *_int64"
_MOST_VALUES_OF_BASE = 400
# A rule that fits none of an op's first few bases is unlikely to fit another.
_MOST_BASES_TRIED = 12


def derived_cases(family: str, written: Sequence[OpCase]) -> Iterator[OpCase]:
    """Yields the cases that follow from `written`, which are all written cases of one op."""
    refused = _refused().get(written[0].op, {})
    for name, found in candidates(family, written).items():
        if (count := refused.get(name, 0)) is not None:
            yield from (
                replace(case, name=name) for case in itertools.islice(found, count, count + 1)
            )


@functools.cache
def _refused() -> dict[str, dict[str, int | None]]:
    """Gives the number of refused candidates by op and case, or None if all were refused."""
    refused: dict[str, dict[str, int | None]] = json.loads(REFUSED.read_bytes())
    return refused


def candidates(family: str, written: Sequence[OpCase]) -> Candidates:
    op, dtype = written[0].op, written[0].dtype
    usual = [case for case in written if case.dtype == dtype and _is_ordinary(case)]
    is_fragile = family in _FRAGILE_FAMILIES or _matches(op, _FRAGILE_OPS)
    second_run = functools.partial(operands.second_run, changes_integers=not is_fragile)
    found: Candidates = {
        f"{dtype}_second_run": itertools.chain.from_iterable(
            map(second_run, usual[:3] or written[:1])
        )
    }
    if _matches(op, _PARTLY_UNINITIALISED):
        return found
    if family in _WITH_STATE or any(node.after for node in written[0].wiring.nodes):
        return found | {f"{case.name}_second_run": second_run(case) for case in usual[1:]}
    bases = [Base(case) for case in usual if not _matches(case.name, _COPIES_OF_FIRST_CASE)]
    alone = [base for base in bases if len(base.nodes) == 1 and base.node.op == op]
    for name, rule in _rules(op, family, alone, is_fragile=is_fragile).items():
        found[f"{dtype}_{name}"] = itertools.chain.from_iterable(
            map(rule, alone[:_MOST_BASES_TRIED])
        )
        share = _SHARE_OF_BASES_BY_RULE.get(name, _SHARE_OF_BASES)
        for base in alone[1:] if _matches(op, _MOST_USED) else ():
            if _is_picked(f"{base.case.path}_{name}", share):
                found[f"{base.case.name}_{name}"] = rule(base)
    # The chains of the other ops hide unspecified values, or make operands that must agree.
    if not (is_fragile or op.endswith("Grad")):
        found |= _of_chains([base for base in bases if len(base.nodes) > 1])
    taken = {case.name for case in written}
    return {name: cases for name, cases in found.items() if name not in taken}


@functools.cache
def _matches(name: str, globs: str) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs.split())


def _is_picked(name: str, share: float) -> bool:
    return bool(Bits(name).fractions(1)[0] < share)


def _is_ordinary(case: OpCase) -> bool:
    """Whether `case` has small operands of everyday values, so that a rule may change it freely."""
    if case.needs_repair or case.unordered or is_kernel_behaviour(case.path):
        return False
    return _SPECIAL_CASES.isdisjoint(case.declared_edges) and all(
        _ORDINARY_VALUES.issuperset(values.edges)
        and math.prod(values.shape) <= _MOST_VALUES_OF_BASE
        and not (values.is_fed and 0 in values.shape)
        for node in case.wiring.nodes
        if (values := node.values)
    )


def _rules(op: str, family: str, bases: Sequence[Base], *, is_fragile: bool) -> dict[str, Rule]:
    """Returns the rules for the cases that have only `op`, by the names that they give."""
    rules: dict[str, Rule] = {"second_run_other_sizes": operands.other_sizes}
    if _matches(op, _RARE_OPS):
        return rules if is_fragile else rules | {"vector_tails": _FOR_EVERY_OP["vector_tails"]}
    rules |= {"computed_operands": operands.computed_operands, **_like_op_rules(op, bases)}
    if is_fragile:
        return rules
    rules |= _plain_value_rules(op, is_elementwise=family in _ELEMENTWISE)
    rules |= _FOR_EVERY_OP
    if family not in _ELEMENTWISE or _matches(op, _MOST_USED):
        rules |= _FOR_OPS_WITH_AXES
    return rules


def _as_image(base: Base) -> Iterator[OpCase]:
    """Yields `base` with rank 4 and equal sizes, as far as the op allows."""
    yield from then(operands.with_rank(4), operands.equal_sizes)(base)
    yield from operands.equal_sizes(base)


_BETWEEN_TRANSPOSES = then(_as_image, graphs.transposed(to_channels_last=True, and_back=True))
# The sizes are just above, or exactly, the widths of vectors and tiles: 4, 8, 16, 32 and 64.
_FOR_EVERY_OP: dict[str, Rule] = {
    "vector_tails": operands.widened((67, 17, 33), (35, 17, 19), (67, 17), (19, 17), (67,), (17,)),
    "folded": operands.folded,
    "shared_tensors": graphs.shared_tensors,
    "each_output_read": graphs.each_output_read,
    "same_operand": then(operands.equal_sizes, graphs.same_operand),
    "both_orders": then(operands.equal_sizes, graphs.both_orders),
    "between_transposes": _BETWEEN_TRANSPOSES,
}
_FOR_OPS_WITH_AXES: dict[str, Rule] = {
    "whole_vectors": operands.widened((32, 16, 8), (16, 8), (16,)),
    "long_last_axis": operands.with_size(0, 1031),
    "long_earlier_axis": operands.with_size(1, 1031),
    **{f"size_of_one_{place}": operands.with_size(place, 1) for place in range(3)},
    "high_rank": operands.high_rank,
    "many_operands": operands.many_operands,
    "large_settings": operands.large_settings,
    "batch_fed_weights": then(operands.batched, operands.fed_weights),
    "second_run_fed_operands": then(operands.fed_operands, lambda b: operands.second_run(b.case)),
    "second_run_computed_operands": then(operands.computed_operands, operands.other_sizes),
    "after_transpose": then(_as_image, graphs.transposed(to_channels_last=False, and_back=False)),
    "after_convolution": then(operands.with_rank(4), graphs.after_convolution),
    "shared_constants": lambda base: itertools.chain(
        then(_BETWEEN_TRANSPOSES, graphs.shared_constants)(base), graphs.shared_constants(base)
    ),
    "twice": then(operands.equal_sizes, graphs.twice),
}
_FOR_WHOLE_CHAINS: dict[str, Rule] = {
    "shared_constants": graphs.shared_constants,
    "second_run_other_sizes": operands.other_sizes,
}


def _settings(op: str) -> dict[str, str]:
    """Returns the attributes of `op` that may change its result, each with its type."""
    # The documentation forbids the operands of inference when `is_training` is true.
    fixed = {"is_training", *(p.count for p in (*signature(op).inputs, *signature(op).outputs))}
    kinds = signature(op).attributes.items()
    return {name: kind for name, kind in kinds if "type" not in kind and name not in fixed}


def _like_op_rules(op: str, bases: Sequence[Base]) -> dict[str, Rule]:
    ports = (port.name.lower() for port in signature(op).inputs)
    return {
        **{f"two_{name.lower()}": graphs.two_attributes(name, bases) for name in _settings(op)},
        **{f"two_{port}": graphs.two_constants(port) for port in ports if _matches(op, _MOST_USED)},
    }


def _plain_value_rules(op: str, *, is_elementwise: bool) -> dict[str, Rule]:
    """Returns the rules that set one operand or attribute to 0 or 1."""
    rules: dict[str, Rule] = {}
    inputs = signature(op).inputs
    for word, value in (("zero", 0), ("one", 1)):
        # Equal indices would leave the result of a scatter unspecified.
        for port in (port.name.lower() for port in inputs if port.name != "indices"):
            is_scalar = is_elementwise and len(inputs) > 1
            rules[f"{port}_{word}"] = operands.with_operand(port, value, is_scalar=is_scalar)
        for name, kind in _settings(op).items():
            if kind in ("float", "int") and not name.endswith("_mask"):
                number = float(value) if kind == "float" else value
                rules[f"{name.lower()}_{word}"] = operands.with_attribute(name, number)
    return rules


def _of_chains(chains: Sequence[Base]) -> Candidates:
    """Changes each chain at each node, except where an earlier chain has the same ops there."""
    found: Candidates = {}
    seen = set[tuple[str, ...]]()
    for base in chains:
        is_pair = Edge.NEAR_MISS in base.case.declared_edges  # There are too many to change all.
        for end, likeness, cases in _chain_changes(base):
            name = f"{base.case.name}_{end}"
            if _is_picked(base.case.op + name, _SHARE_OF_CHAIN_CHANGES) or not (
                is_pair or likeness in seen
            ):
                found[name] = cases
            seen.add(likeness)
    return found


def _chain_changes(base: Base) -> Iterator[tuple[str, tuple[str, ...], Iterator[OpCase]]]:
    """Yields the end of each derived name, the change with the ops near it, and the candidates."""
    first_ops = [node.op for node in base.nodes[:2]]
    for end, rule in _FOR_WHOLE_CHAINS.items():
        yield end, (end, *first_ops), rule(base)
    for node in base.nodes:
        readers = [other.op for other in base.nodes if node in other.operands]
        for end, cases in graphs.changes_at(base, node).items():
            yield f"{base.case.wiring.node(node).name}_{end}", (end, node.op, *readers), cases
