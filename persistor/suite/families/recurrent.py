"""Recurrent cells, and the decoding of their outputs."""

from persistor.suite.cases import Accuracy, summed
from persistor.suite.definitions import Definition, Variation, case, define
from persistor.suite.labels import WIDE_FLOATS, Edge
from persistor.suite.values import (
    Sampler,
    Values,
    between,
    const,
    either_sign,
    fed,
    nan_in_first,
    small,
    unit,
)

_STEPS, _BATCH, _INPUTS, _CELLS = 4, 2, 5, 3
_GATED = summed(2)


def _lstm_operands(*steps: int, state: Sampler = unit) -> tuple[Values, ...]:
    weights = (
        unit(_INPUTS + _CELLS, 4 * _CELLS),
        unit(_CELLS),
        unit(_CELLS),
        unit(_CELLS),
        unit(4 * _CELLS),
    )
    return (
        unit(*steps, _BATCH, _INPUTS),
        state(_BATCH, _CELLS),
        unit(_BATCH, _CELLS),
        *map(const, weights),
    )


def _lstm(op: str, length: tuple[int, ...], *others: Variation) -> Definition:
    large_state = _lstm_operands(*length, state=either_sign(between(5, 20)))
    return define(
        op,
        case("values", *length, *_lstm_operands(*length)),
        case("peepholes", *length, *_lstm_operands(*length), use_peephole=True),
        case("clipped", *length, *_lstm_operands(*length), cell_clip=0.25),
        case(
            "default_clip", *length, *large_state, edge=Edge.DEFAULTS_LEFT_OUT, accuracy=summed(8)
        ),
        case("unclipped", *length, *large_state, cell_clip=-1.0, accuracy=summed(8)),
        case(
            "nan_stays_in_its_row",
            *length,
            *_lstm_operands(*length, state=nan_in_first(unit)),
            cell_clip=-1.0,
            then=lambda y: y.output(6),
        ),
        case("last_output_only", *length, *_lstm_operands(*length), then=lambda y: y.output(6)),
        *others,
        accuracy=_GATED,
    )


def _logits(*best: list[int]) -> Values:
    """Returns logits of four classes. Each list in `best` has one sequence's top class per step."""
    return fed(
        [
            [
                [2.0 + step / 4 + row[0] if label == row[step] else label / 8 for label in range(4)]
                for row in best
            ]
            for step in range(len(best[0]))
        ]
    )


_REPEATS = _logits([0, 0, 3, 0, 1, 1], [2, 3, 3, 1, 1, 2])
_LABELS = (fed([[0, 0], [0, 1], [1, 0], [1, 1]]), fed([1, 1, 2, 0]))
_GRU_WEIGHTS = (
    unit(_INPUTS + _CELLS, 2 * _CELLS),
    unit(_INPUTS + _CELLS, _CELLS),
    unit(2 * _CELLS),
    unit(_CELLS),
)

OPS = [
    _lstm("LSTMBlockCell", (), case("forget_bias", *_lstm_operands(), forget_bias=-0.5)),
    _lstm(
        "BlockLSTM",
        (_STEPS,),
        case("forget_bias", _STEPS, *_lstm_operands(_STEPS), forget_bias=-0.5),
        case("stops_early", 2, *_lstm_operands(_STEPS), then=lambda y: y.output(6)),
    ),
    _lstm("BlockLSTMV2", (_STEPS,)),
    define(
        "GRUBlockCell",
        case("values", unit(_BATCH, _INPUTS), unit(_BATCH, _CELLS), *map(const, _GRU_WEIGHTS)),
        case(
            "nan_stays_in_its_row",
            nan_in_first(unit)(_BATCH, _INPUTS),
            unit(_BATCH, _CELLS),
            *map(const, _GRU_WEIGHTS),
        ),
        accuracy=_GATED,
    ),
    define(
        "CTCGreedyDecoder",
        case("repeats_merged", _REPEATS, fed([6, 5]), merge_repeated=True, edge=Edge.DUPLICATES),
        case("repeats_kept", _REPEATS, fed([6, 4]), edge=Edge.DEFAULTS_LEFT_OUT),
        case("any_logits", small(9, 2, 4), fed([9, 7]), on=WIDE_FLOATS),
        case("blank_first", _REPEATS, fed([6, 6]), merge_repeated=True, blank_index=0),
        accuracy=summed(4),
    ),
    define(
        "CTCLoss",
        case("values", small(5, 2, 4), *_LABELS, fed([5, 3])),
        case(
            "labels_collapsed",
            small(5, 2, 4),
            *_LABELS,
            fed([5, 3]),
            preprocess_collapse_repeated=True,
        ),
        case("repeats_kept", small(5, 2, 4), *_LABELS, fed([5, 3]), ctc_merge_repeated=False),
        case(
            "too_short_is_ignored",
            small(5, 2, 4),
            *_LABELS,
            fed([5, 1]),
            ignore_longer_outputs_than_inputs=True,
        ),
        accuracy=Accuracy(4, scale=1, computed_in_float32=True),
    ),
]
