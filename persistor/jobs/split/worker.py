"""Splits one fixture, in a worker."""

import re
from collections import Counter
from collections.abc import Callable

from persistor.atomic import recover
from persistor.compare import Tolerance
from persistor.divergence.single_ops import SingleOp, distinct_ops
from persistor.errors import FixtureError, ModelError, listed
from persistor.execution.session import current_settings
from persistor.execution.subgraphs import on_tensorflow
from persistor.files import shown
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.folders import files_in
from persistor.fixtures.record import read_record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import refuse_damage
from persistor.goldens.provenance import Findings, make_provenance
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.serialising import graph_bytes
from persistor.jobs.split.request import SplitRequest
from persistor.models.replayable import load_replayable
from persistor.results import Result, Status
from persistor.runtimes.preparing import prepare
from persistor.suite.accuracy import FUNCTION
from persistor.tensors import dtype_name

# How the note of such a fixture starts. The record has no other way to tell one.
_MARK = "Made by `persistor split`"
_DIGEST_DIGITS = 8


def split_one(request: SplitRequest) -> Result:
    store, options = request.store, request.options
    source = load_replayable(request.stored, trust=options.trust, intermediates=False)
    refuse_damage("the fixture", source.damage)
    whole = prepare(source.graph, source.fixture.inputs, list(source.fixture.predictions))
    recover(store.root)
    written: Counter[str] = Counter()
    warnings = []
    for single in distinct_ops(whole):
        name, node = _name(single), single.node
        if not request.overwrite:
            _refuse_taken(store, name)
        try:
            fixture = _fixture(single, options.tolerance.over)
        except ModelError as error:
            warnings.append(f"'{node.name}' ({node.op}) is left out, since alone {error}")
            continue
        findings = Findings(notes=[f"{_MARK} from '{node.name}'."])
        store.put(name, fixture, make_provenance(current_settings(), findings))
        written[node.op] += 1
    if not written:
        raise FixtureError(f"the graph has no op that can stand alone. {listed(warnings, 1)}")
    store.protect_line_ends()
    message = (
        f"{shown(store.root)} holds {written.total():,} fixtures of {len(written):,} op types."
    )
    return Result(
        request.key.name, Status.CREATED, message, warnings=tuple(warnings), repairs=whole.repairs
    )


def _name(single: SingleOp) -> str:
    """Such as `Conv2D/float32_1x8x8x3_5f0c2a1e`."""
    shape = "" if single.shape is None else "x".join(map(str, single.shape)) or "scalar"
    words = filter(None, [single.dtype, shape[:60], single.digest[:_DIGEST_DIGITS]])
    op = re.sub(r"\W", "_", single.node.op)[:100]
    return f"{op}/{'_'.join(words)}"


def _fixture(single: SingleOp, overrule: Callable[[Tolerance], Tolerance]) -> Fixture:
    piece = single.piece
    values = on_tensorflow(piece)
    is_random = bool(random_nodes(piece.graph, piece.outputs, piece.inputs))
    tolerances = {
        name: overrule(Tolerance(compare="shape") if is_random else _tolerance(dtype_name(v.dtype)))
        for name, v in values.items()
    }
    return Fixture(piece.inputs, values, {}, graph_bytes(piece.graph), None, tolerances)


def _tolerance(dtype: str) -> Tolerance:
    """The default, or for a 16-bit float what its own rounding needs."""
    own, default = FUNCTION.tolerance(dtype), Tolerance()
    return own if own.rtol > default.rtol else default


def _refuse_taken(store: Store, name: str) -> None:
    folder = store.folder(name)
    record = read_record(folder)
    is_ours = record is not None and any(n.startswith(_MARK) for n in record.provenance.notes)
    if not is_ours and any(files_in(folder)):
        raise FixtureError(
            f"{shown(folder)} exists, and `persistor split` did not write it. "
            "Name another folder with -o, or pass --overwrite."
        )
