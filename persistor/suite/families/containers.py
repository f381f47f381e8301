"""Tensor list and TensorArray ops, each in the smallest graph that outputs its result."""

from collections.abc import Callable

from persistor.suite.cases import summed
from persistor.suite.definitions import Definition, Variation, case, chain, define, extend
from persistor.suite.labels import COMMON, FLOAT32, REAL, WIDE_INTEGERS, Dtypes, Edge
from persistor.suite.values import (
    Sampler,
    Values,
    const,
    data,
    fed,
    full_range,
    not_finite,
    small,
    unknown,
)
from persistor.suite.wiring import Argument, Attribute, Function, Node, Operand

_SOME = ("float32", "int32", "int64", "float16", "float64", "bool", "uint8")


def _list(rows: Values | None = None) -> Node:
    return Node("TensorListFromTensor", rows or data(4, 3), [3])


def _stacked(handle: Operand, **attributes: Attribute) -> Node:
    return Node("TensorListStack", handle, [3], **attributes)


def _reserved(count: int) -> Node:
    return Node("TensorListReserve", [3], count)


def _set(handle: Operand, index: int, **attributes: Attribute) -> Node:
    return Node("TensorListSetItem", handle, fed(index), data(3), **attributes)


def _set_twice() -> tuple[Node, ...]:
    """Writes to one list twice. Neither write may change the list that the other one reads."""
    rows = _list()
    return _stacked(_set(rows, 1)), _stacked(_set(rows, 2)), _stacked(rows)


def _pushed(handle: Operand) -> Node:
    return Node("TensorListPushBack", handle, data(3))


def _on_lists(op: str, first: Variation, *others: Variation, dtypes: Dtypes = _SOME) -> Definition:
    return define(op, first, *others, dtypes=dtypes)


def _filling_list(op: str, first: Variation, *others: Variation) -> Definition:
    return define(op, first, *others, dtypes=_SOME, moves_data=True)


def _untouched(make_list: Callable[[Sampler], Node]) -> list[Variation]:
    """Returns tests that a tensor list keeps NaN, infinities and large integers unchanged."""
    return [
        chain("not_finite", _stacked(make_list(not_finite))),
        chain("full_range", _stacked(make_list(full_range)), on=WIDE_INTEGERS),
    ]


def _blocks() -> Node:
    return Node("TensorListSplit", data(6, 2), [-1, 2], fed([1, 3, 2]))


def _collected_in_loop() -> Node:
    """Builds a loop like a Keras RNN's: it reads a step, updates the state and writes the state."""
    step, state = Argument("step", "int32"), Argument("state")
    inputs, outputs = Argument("inputs", "variant"), Argument("outputs", "variant")
    arguments = (step, state, inputs, outputs)
    updated = Node("Sub", Node("TensorListGetItem", inputs, step, [3]), state)
    written = Node("TensorListSetItem", outputs, step, updated)
    body = Function(
        "body", arguments, (Node("AddV2", step, 1), updated, Node("Identity", inputs), written)
    )
    goes_on = Function("goes_on", arguments, (Node("Less", step, 4),))
    start = (const(0, "int32"), small(3), _list(small(4, 3)), _reserved(4))
    return _stacked(Node("While", start, cond=goes_on, body=body).output(3))


def _array(size: int = 3, /, **attributes: Attribute) -> Node:
    return Node("TensorArrayV3", size, **attributes)


def _filled(array: Node, *indices: int) -> Node:
    return Node(
        "TensorArrayScatterV3", array, fed(list(indices)), data(len(indices), 2), array.output(1)
    )


def _gathered(array: Node, flow: Operand, *indices: int, **attributes: Attribute) -> Node:
    return Node("TensorArrayGatherV3", array, list(indices), flow, **attributes)


def _scattered_and_gathered(
    element_shape: list[int] | None = None, **attributes: Attribute
) -> Node:
    array = _array(element_shape=element_shape, **attributes)
    return _gathered(array, _filled(array, 2, 0, 1), 1, 2, element_shape=element_shape)


def _written(array: Node, *indices: int) -> Operand:
    flow: Operand = array.output(1)
    for index in indices:
        flow = Node("TensorArrayWriteV3", array, fed(index), data(2), flow)
    return flow


def _written_and_gathered(array: Node, *indices: int) -> Node:
    return _gathered(array, _written(array, *indices), 0, 1, 2)


def _read(*indices: int, **attributes: Attribute) -> tuple[Node, ...]:
    array = _array(**attributes)
    flow = _filled(array, 2, 0, 1)
    return tuple(Node("TensorArrayReadV3", array, fed(index), flow) for index in indices)


def _size(*written: int, **attributes: Attribute) -> Node:
    array = _array(**attributes)
    return Node("TensorArraySizeV3", array, _written(array, *written))


def _split(*lengths: int) -> tuple[Node, Node]:
    array = _array(len(lengths))
    return array, Node(
        "TensorArraySplitV3", array, data(sum(lengths), 2), fed(list(lengths)), array.output(1)
    )


def _second_block() -> Node:
    array, flow = _split(1, 3, 2)
    return Node("TensorArrayReadV3", array, 1, flow)


def _closed() -> Node:
    (item,) = _read(1)
    return Node("Identity", item).waiting_for(
        Node("TensorArrayCloseV3", item.operands[0]).waiting_for(item)
    )


OPS = [
    extend("TensorListSetItem", chain("shared_list", *_set_twice(), edge=Edge.SHARED)),
    _on_lists(
        "TensorListFromTensor",
        chain("stacked", _stacked(_list())),
        chain("unknown_length", _stacked(_list(unknown(data(4, 3), 0)))),
        case("int64_shape", data(4, 3), const([3], "int64"), then=_stacked),
        *_untouched(lambda values: _list(values(4, 3))),
        dtypes=REAL,
    ),
    _on_lists(
        "TensorListStack",
        chain("known_length", _stacked(_list(), num_elements=4)),
        chain("empty", _stacked(_list(data(0, 3)))),
        chain("after_a_loop", _collected_in_loop(), accuracy=summed(4)),
        dtypes=REAL,
    ),
    _on_lists(
        "TensorListReserve",
        chain("unset_items_are_zero", _stacked(_set(_reserved(3), 1))),
        case("int64_shape", const([3], "int64"), 2, then=lambda y: _stacked(_set(y, 0))),
    ),
    _on_lists(
        "TensorListGetItem",
        case("item", _list(), fed(2), [3]),
        case("last", _list(), 3, [-1]),
        case("unset", _set(_reserved(3), 1), fed(0), [3], uniform=True),
        dtypes=REAL,
    ),
    _on_lists(
        "TensorListSetItem",
        chain("replaces", _stacked(_set(_list(), 2))),
        *_untouched(lambda values: Node("TensorListSetItem", _list(), 1, values(3))),
        chain("twice", _stacked(_set(_set(_list(), 0), 0)), edge=Edge.DUPLICATES),
        chain(
            "grows",
            _stacked(_set(_list(), 5, resize_if_index_out_of_bounds=True)),
            edge=Edge.OUT_OF_RANGE,
        ),
        dtypes=REAL,
    ),
    _on_lists(
        "TensorListLength",
        chain("after_push", Node("TensorListLength", _pushed(_list()))),
        chain("unknown_length", Node("TensorListLength", _list(unknown(data(4, 3), 0)))),
        dtypes=COMMON,
    ),
    _on_lists(
        "TensorListResize",
        chain("longer", _stacked(Node("TensorListResize", _list(), 6))),
        chain("shorter", _stacked(Node("TensorListResize", _list(), fed(2)))),
    ),
    _on_lists(
        "EmptyTensorList",
        chain("pushed_twice", _stacked(_pushed(_pushed(Node("EmptyTensorList", [3], -1))))),
        case("int64_shape_and_limit", const([3], "int64"), 2, then=lambda y: _stacked(_pushed(y))),
    ),
    _on_lists(
        "TensorListPushBack",
        chain("appends", _stacked(_pushed(_list()))),
        *_untouched(lambda values: Node("TensorListPushBack", _list(), values(3))),
    ),
    _on_lists(
        "TensorListPopBack",
        case("last_and_rest", _list(), [3], then=lambda y: (y.output(1), _stacked(y))),
        dtypes=COMMON,
    ),
    _on_lists(
        "TensorListGather", case("duplicates", _list(), fed([3, 0, 3]), [3], edge=Edge.DUPLICATES)
    ),
    _filling_list(
        "TensorListScatter", case("permuted", data(3, 3), fed([2, 0, 1]), [3], then=_stacked)
    ),
    _filling_list(
        "TensorListScatterV2", case("with_gaps", data(2, 3), fed([2, 0]), [3], 4, then=_stacked)
    ),
    _filling_list(
        "TensorListScatterIntoExistingList",
        case("replaces", _list(), data(2, 3), fed([3, 1]), then=_stacked),
    ),
    _filling_list(
        "TensorListSplit",
        case(
            "uneven",
            data(6, 2),
            [-1, 2],
            fed([1, 3, 2]),
            then=lambda y: Node("TensorListGetItem", y, 1, [-1, 2]),
        ),
        case(
            "not_finite_joined_again",
            not_finite(6, 2),
            [-1, 2],
            fed([1, 3, 2]),
            then=lambda y: Node("TensorListConcat", y),
        ),
    ),
    _on_lists(
        "TensorListConcat",
        case("uneven", _blocks()),
        case("element_shape", _blocks(), element_shape=[-1, 2]),
    ),
    _on_lists("TensorListConcatV2", case("uneven", _blocks(), [-1, 2], [])),
    _on_lists(
        "TensorArrayV3",
        chain("fixed_size", _scattered_and_gathered()),
        chain(
            "known_elements",
            _scattered_and_gathered([2], identical_element_shapes=True, tensor_array_name="rows"),
        ),
        chain("dynamic_size", _written_and_gathered(_array(1, dynamic_size=True), 2, 0, 1)),
        chain("read_twice", *_read(1, 1, clear_after_read=False), edge=Edge.DUPLICATES),
        dtypes=REAL,
    ),
    _on_lists("TensorArrayScatterV3", chain("permuted", _scattered_and_gathered())),
    _on_lists(
        "TensorArrayGatherV3",
        chain("some", _scattered_and_gathered()),
        chain("known_elements", _scattered_and_gathered([2])),
    ),
    _on_lists(
        "TensorArrayWriteV3",
        chain("out_of_order", _written_and_gathered(_array(), 2, 0, 1)),
        chain("unwritten_are_zero", _written_and_gathered(_array(element_shape=[2]), 1)),
    ),
    _on_lists("TensorArrayReadV3", chain("two_items", *_read(2, 0))),
    _on_lists(
        "TensorArraySizeV3",
        chain("partly_written", _size(1)),
        chain("grown", _size(5, dynamic_size=True)),
        dtypes=COMMON,
    ),
    _on_lists("TensorArraySplitV3", chain("uneven", _second_block())),
    _on_lists(
        "TensorArrayConcatV3",
        case("uneven", *_split(1, 3, 2)),
        case("known_elements", *_split(2, 1), element_shape_except0=[2]),
    ),
    _on_lists("TensorArrayCloseV3", chain("after_read", _closed()), dtypes=FLOAT32),
]
