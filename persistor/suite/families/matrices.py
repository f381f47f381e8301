"""Matrix products, factorisations and diagonals."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict, Unpack

import numpy as np

from persistor.suite.cases import Accuracy, summed
from persistor.suite.definitions import Definition, Variation, case, define, extend
from persistor.suite.labels import COMMON, COMPLEX, FLOATS, INT32, REAL, SIGNED, WIDE_INTEGERS, Edge
from persistor.suite.values import (
    INF,
    NAN,
    arranged,
    const,
    data,
    fed,
    large,
    nan_in_first,
    small,
    unit,
)
from persistor.suite.wiring import Attribute, Node, Operand

_NUMBERS = (*REAL, *COMPLEX)
_PRODUCT = summed(4)
_SOLVED = Accuracy(8, scale=1)
# Diagonally dominant, so well conditioned; the rows are rotated, so that a solver has to pivot.
_dominant = arranged(unit, lambda x: x + 5 * np.eye(x.shape[-1]))
_invertible = arranged(_dominant, lambda x: np.roll(x, 1, axis=-2))
_positive_definite = arranged(_dominant, lambda x: x + np.swapaxes(x, -1, -2))
_ALIGNMENTS = ("LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT")


def _transposed(x: np.ndarray, flag: bool) -> np.ndarray:
    return np.swapaxes(x, -1, -2) if flag else x


def _adjoint(x: np.ndarray, flag: bool) -> np.ndarray:
    return _transposed(x, flag).conj() if flag else x


class _Types(TypedDict, total=False):
    Tb: dict[str, Attribute]
    Tout: dict[str, Attribute]


def _batched(
    ops: str | tuple[str, ...], *others: Variation, **attributes: Unpack[_Types]
) -> Definition:
    return define(
        ops,
        case("values", small(2, 3, 4), unit(2, 4, 5), **attributes),
        case(
            "adjoint_x",
            small(2, 4, 3),
            unit(2, 4, 5),
            adj_x=True,
            on=("float32", "complex64"),
            **attributes,
        ),
        case(
            "adjoint_y",
            small(2, 3, 4),
            unit(2, 5, 4),
            adj_y=True,
            on=("float32", "complex64"),
            **attributes,
        ),
        case(
            "adjoint_both_square",
            small(2, 3, 3),
            unit(2, 3, 3),
            adj_x=True,
            adj_y=True,
            **attributes,
        ),
        case("adjoint_x_square", small(3, 3, 3), unit(3, 3, 3), adj_x=True, **attributes),
        case("adjoint_y_square", small(3, 3, 3), unit(3, 3, 3), adj_y=True, **attributes),
        case("no_batch", small(3, 4), const(unit(4, 2)), edge=Edge.DEFAULTS_LEFT_OUT, **attributes),
        case("rank_5", small(2, 1, 3, 2, 4), unit(2, 1, 3, 4, 3), **attributes),
        case(
            "not_finite",
            fed([[[1.0, NAN], [INF, 2.0], [1.0, 2.0]]]),
            fed([[[0.0, -1.0], [3.0, 2.0]]]),
            **attributes,
        ),
        case("empty_inner", small(2, 3, 0), unit(2, 0, 4), **attributes),
        case("large", large(1, 2, 3), unit(1, 3, 2), on=("int32", "int64"), **attributes),
        *others,
        accuracy=_PRODUCT,
        dtypes=_NUMBERS,
        reference=lambda x, y, adj_x, adj_y: _adjoint(x, adj_x) @ _adjoint(y, adj_y),
    )


def _broadcasts(**attributes: Unpack[_Types]) -> tuple[Variation, ...]:
    return (
        case("broadcast_both", small(2, 1, 3, 4), unit(3, 4, 2), edge=Edge.BROADCAST, **attributes),
        case("broadcast_left", small(3, 4), unit(2, 4, 2), edge=Edge.BROADCAST, **attributes),
        case(
            "constant_weights",
            small(2, 3, 4),
            const(unit(5, 4)),
            adj_y=True,
            edge=Edge.BROADCAST,
            **attributes,
        ),
    )


def _einsum(name: str, equation: str, *shapes: tuple[int, ...]) -> Variation:
    return case(name, tuple(small(*shape) for shape in shapes), equation=equation)


def _band(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    kept = x if lower < 0 else np.triu(x, -int(lower))
    return kept if upper < 0 else np.tril(kept, int(upper))


def _triangular_solve(a: np.ndarray, b: np.ndarray, lower: bool, adjoint: bool) -> np.ndarray:
    return np.linalg.solve(_adjoint(np.tril(a) if lower else np.triu(a), adjoint), b)


def _reconstructed(svd: Node) -> tuple[Operand, ...]:
    """Returns the singular values and U * S * V^T, because the signs of U and V are arbitrary."""
    scaled = Node("Mul", svd.output(1), svd.output(0))
    return svd.output(0), Node("MatMul", scaled, svd.output(2), transpose_b=True)


_SAME_TYPES: _Types = {
    "Tb": {dtype: dtype for dtype in _NUMBERS},
    "Tout": {dtype: dtype for dtype in _NUMBERS} | {"int8": "int32", "uint8": "int32"},
}
_NOT_FINITE_DIAGONAL = case(
    "not_finite_diagonal", fed([[NAN, 1.0, 2.0], [3.0, -INF, 4.0], [5.0, 6.0, 7.0]])
)
_DIAGONALS = (
    case("main", data(2, 3), 0, -1, -1, 0),
    case("above_with_padding", data(2, 3), 1, -1, -1, 9),
    case("main_in_rectangle", data(3), 0, 3, 5, 9),
    case("below_in_rectangle", data(2), -1, 3, 4, 9),
    case("band", data(2, 3, 3), [-1, 1], -1, -1, 9),
)
_DIAGONAL_PARTS = (
    case("main", data(2, 3, 4), 0, 0),
    case("not_finite_diagonal", *_NOT_FINITE_DIAGONAL.operands, 0, 0),
    case("above", data(3, 4), 2, 0),
    case("below", data(4, 3), -1, 0),
    case("band", data(2, 3, 4), [-1, 2], 9),
)
_SET_DIAGONALS = (
    case("main", data(2, 3, 4), data(2, 3), 0),
    case("above", data(3, 4), data(2), 2),
    case("below", data(4, 3), data(3), -1),
    case("band", data(3, 4), data(4, 3), [-1, 2]),
)


def _aligned(variations: tuple[Variation, ...]) -> list[Variation]:
    band = variations[-1]
    return [case(f"band_{align.lower()}", *band.operands, align=align) for align in _ALIGNMENTS]


# Rows, inner size and columns, at which runtimes switch to tiles or to a kernel for vectors.
_LARGE_PRODUCTS = (
    (1, 1031, 5),
    (5, 1031, 1),
    (1, 67, 131),
    (64, 64, 64),
    (131, 3, 67),
    (9, 260, 33),
)


def _large_products(flags: tuple[str, str], *batches: tuple[int, ...]) -> Iterator[Variation]:
    """Yields each large product with fed, constant and transposed operands."""
    for rows, inner, columns in _LARGE_PRODUCTS:
        left, right = (*batches[0], rows, inner), (*batches[1], inner, columns)
        forms: dict[str, tuple[Operand, Operand]] = {
            "fed": (unit(*left), unit(*right)),
            "constant": (unit(*left), const(unit(*right))),
            flags[0]: (unit(*left[:-2], inner, rows), unit(*right)),
            flags[1]: (unit(*left), unit(*right[:-2], columns, inner)),
        }
        for form, operands in forms.items():
            name = "_by_".join("x".join(map(str, shape)) for shape in (left, right))
            sized = case(
                f"{name}_{form}", *operands, edge=Edge.WIDE, accuracy=summed(math.sqrt(inner))
            )
            yield replace(sized, attributes={form: True} if form in flags else {})


def _dense_layer(rows: int, inner: int, columns: int) -> Variation:
    return case(
        f"{rows}x{inner}_by_{inner}x{columns}_bias_relu",
        unit(rows, inner),
        const(unit(inner, columns)),
        then=lambda y: Node("Relu", Node("BiasAdd", y, const(small(columns)))),
        edge=Edge.WIDE,
        accuracy=summed(math.sqrt(inner)),
    )


OPS = [
    # Beyond 65,536, a count of rows or of matrices no longer fits 16 bits.
    extend("MatMul", case("very_long", unit(66001, 1), const([[2, -3]]), on=INT32)),
    extend("BatchMatMulV2", case("very_long", unit(66001, 1, 1), small(66001, 1, 1), on=INT32)),
    extend(
        "BatchMatMulV2",
        case("fewer_batch_axes_right", small(2, 3, 2, 4), unit(3, 4, 2), edge=Edge.BROADCAST),
        case("fewer_batch_axes_left", small(3, 2, 4), unit(2, 3, 4, 2), edge=Edge.BROADCAST),
        *(
            case(
                f"{side}_batch_of_one_{flag}",
                small(left, 3, 3),
                unit(right, 3, 3),
                edge=Edge.BROADCAST,
                adj_x=flag == "adj_x",
                adj_y=flag == "adj_y",
            )
            for side, left, right in (("left", 1, 2), ("right", 2, 1))
            for flag in ("adj_x", "adj_y")
        ),
        accuracy=_PRODUCT,
    ),
    extend("MatMul", *_large_products(("transpose_a", "transpose_b"), (), ())),
    extend("MatMul", *(_dense_layer(*sizes) for sizes in (*_LARGE_PRODUCTS, (129, 130, 131)))),
    extend("BatchMatMulV2", *_large_products(("adj_x", "adj_y"), (2,), (2,))),
    extend("BatchMatMulV2", *list(_large_products(("adj_x", "adj_y"), (2,), (1,)))[::3]),
    define(
        "MatMul",
        case("values", small(3, 4), unit(4, 5)),
        case("transpose_a", small(4, 3), unit(4, 5), transpose_a=True, on=(*COMMON, "complex64")),
        case("transpose_b", small(3, 4), unit(5, 4), transpose_b=True, on=(*COMMON, "complex64")),
        case("transpose_both", small(4, 3), unit(5, 4), transpose_a=True, transpose_b=True),
        case("transpose_both_square", small(4, 4), unit(4, 4), transpose_a=True, transpose_b=True),
        case(
            "zero_times_infinity",
            fed([[0.0, 1.0], [2.0, 0.0]]),
            fed([[INF, 1.0, 2.0], [3.0, NAN, -1.0]]),
            edge=Edge.ZERO,
        ),
        case("transpose_a_square", small(4, 4), unit(4, 4), transpose_a=True),
        case("constant_weights", small(3, 4), const(unit(4, 5)), edge=Edge.DEFAULTS_LEFT_OUT),
        case(
            "constant_weights_transposed_square", small(4, 4), const(unit(4, 4)), transpose_b=True
        ),
        case("constant_left", const(small(3, 4)), unit(4, 2)),
        case("row_by_column", small(1, 7), unit(7, 1)),
        case("column_by_row", small(3, 1), unit(1, 4)),
        case("odd_blocks", small(17, 19), unit(19, 9), accuracy=summed(8)),
        case("long", unit(2, 1031), unit(1031, 3), accuracy=summed(30)),
        case(
            "not_finite",
            fed([[1.0, NAN], [INF, 2.0], [1.0, 2.0]]),
            fed([[0.0, 1.0, -1.0], [3.0, 0.0, 2.0]]),
        ),
        case("large", large(2, 3), unit(3, 2), on=("int32", "int64")),
        case("empty_inner", small(3, 0), unit(0, 4)),
        case("empty_result", small(0, 3), unit(3, 4)),
        accuracy=_PRODUCT,
        dtypes=_NUMBERS,
        reference=lambda a, b, transpose_a, transpose_b: (
            _transposed(a, transpose_a) @ _transposed(b, transpose_b)
        ),
    ),
    _batched("BatchMatMul"),
    _batched("BatchMatMulV2", *_broadcasts()),
    _batched(
        "BatchMatMulV3",
        *_broadcasts(**_SAME_TYPES),
        case(
            "widens_to_int32",
            data(2, 3, 4),
            data(2, 4, 2),
            Tb="int8",
            Tout="int32",
            on=("int8",),
            edge=Edge.LARGE,
        ),
        **_SAME_TYPES,
    ),
    define(
        "Einsum",
        _einsum("batched_product", "bij,bjk->bik", (2, 3, 4), (2, 4, 5)),
        _einsum("transposed_result", "ij,jk->ki", (3, 3), (3, 3)),
        _einsum("attention_scores", "aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4)),
        _einsum("two_contracted", "abcd,cde->abe", (2, 3, 2, 3), (2, 3, 4)),
        _einsum("outer", "i,j->ij", (3,), (4,)),
        _einsum("dot", "i,i->", (5,), (5,)),
        _einsum("elementwise", "ij,ji->ij", (3, 4), (4, 3)),
        _einsum("summed_in_one_operand", "ij,kl->ik", (2, 3), (4, 2)),
        _einsum("permutation", "ijk->kij", (2, 3, 4)),
        _einsum("sum", "ijk->j", (2, 3, 4)),
        _einsum("trace", "ii->", (4, 4)),
        _einsum("diagonal", "bii->bi", (2, 3, 3)),
        _einsum("ellipsis_broadcast", "...ij,...jk->...ik", (2, 1, 3, 4), (3, 4, 2)),
        _einsum("upper_case", "aA,Ab->ba", (2, 3), (3, 4)),
        _einsum("empty", "ij,jk->ik", (2, 0), (0, 3)),
        case(
            "not_finite",
            (fed([[1.0, NAN], [INF, 2.0], [1.0, 2.0]]), fed([3.0, -1.0])),
            equation="ij,j->i",
        ),
        case("large", (large(2, 3), unit(3, 2)), equation="ij,jk->ik", on=WIDE_INTEGERS),
        accuracy=summed(6),
        reference=lambda operands, equation: np.einsum(equation, *operands),
    ),
    define(
        "Cross",
        case("rows", small(4, 3), small(4, 3)),
        case("three_by_three", small(3, 3), small(3, 3)),
        case("vector", small(3), small(3)),
        case("nan_stays_in_its_row", nan_in_first(small)(2, 3), small(2, 3)),
        case("large", large(2, 3), unit(2, 3), on=WIDE_INTEGERS),
        accuracy=summed(2),
        reference=np.cross,
        dtypes=(*FLOATS, *SIGNED),
    ),
    define(
        "MatrixInverse",
        case("batch", _invertible(2, 3, 3)),
        case("adjoint", _invertible(4, 4), adjoint=True, on=("float32", "complex64")),
        case("zero_pivot", fed([[0.0, 2.0], [4.0, 1.0]]), edge=Edge.ZERO),
        case("empty", data(0, 2, 2)),
        accuracy=Accuracy(8, scale=0.1),
        dtypes=_NUMBERS,
        reference=lambda x, adjoint: np.linalg.inv(_adjoint(x, adjoint)),
    ),
    define(
        "BatchMatrixInverse",
        case("batch", _invertible(2, 3, 3)),
        case("adjoint", _invertible(2, 4, 4), adjoint=True),
        accuracy=Accuracy(8, scale=0.1),
        reference=lambda x, adjoint: np.linalg.inv(_adjoint(x, adjoint)),
    ),
    define(
        "MatrixDeterminant",
        case("batch", _invertible(3, 4, 4)),
        case("two_by_two", _invertible(2, 2)),
        case("three_by_three", _invertible(2, 3, 3)),
        case("singular", fed([[1.0, 2.0], [2.0, 4.0]]), uniform=True, edge=Edge.ZERO),
        accuracy=_SOLVED,
        reference=np.linalg.det,
    ),
    define(
        "LogMatrixDeterminant",
        case("both_signs", fed([[[1.0, 4.0], [3.0, 2.0]], [[5.0, 1.0], [2.0, 3.0]]])),
        case("determinant_overflows", fed([[[1e30, 0.0], [1.0, -1e30]]]), edge=Edge.LARGE),
        accuracy=_SOLVED,
        reference=lambda x: tuple(np.linalg.slogdet(x)),
    ),
    define(
        "Cholesky",
        case("batch", _positive_definite(2, 4, 4)),
        case("reads_only_lower_triangle", _dominant(4, 4)),
        accuracy=_SOLVED,
        reference=np.linalg.cholesky,
    ),
    define(
        "MatrixSolve",
        case("batch", _invertible(2, 3, 3), data(2, 3, 2)),
        case("adjoint", _invertible(3, 3), data(3, 4), adjoint=True, on=("float32", "complex64")),
        accuracy=Accuracy(8, scale=0.25),
        dtypes=_NUMBERS,
        reference=lambda a, b, adjoint: np.linalg.solve(_adjoint(a, adjoint), b),
    ),
    define(
        "MatrixTriangularSolve",
        case("lower", _dominant(2, 3, 3), data(2, 3, 2)),
        case("upper", _dominant(3, 3), data(3, 2), lower=False),
        case("adjoint", _dominant(3, 3), data(3, 2), adjoint=True, on=("float32", "complex64")),
        case("adjoint_of_upper", _dominant(3, 3), data(3, 3), adjoint=True, lower=False),
        case("broadcast", _dominant(3, 3), data(2, 3, 2), edge=Edge.BROADCAST),
        accuracy=Accuracy(4, scale=0.25),
        dtypes=_NUMBERS,
        reference=_triangular_solve,
    ),
    define("Lu", case("pivots", _invertible(2, 4, 4)), accuracy=_SOLVED),
    define(
        "Svd",
        case("values_only", data(2, 4, 3), compute_uv=False, then=lambda y: y.output(0)),
        case("reconstructed", data(4, 3), then=_reconstructed),
        case("full_matrices", data(3, 3), full_matrices=True, then=_reconstructed),
        case(
            "full_matrices_shape",
            data(2, 4, 3),
            full_matrices=True,
            then=lambda y: Node("Shape", y.output(1)),
        ),
        accuracy=Accuracy(8, scale=2),
    ),
    define(
        "MatrixBandPart",
        case("band", data(2, 4, 5), 1, 2),
        case("lower_triangle", data(4, 4), -1, 0, on=COMMON),
        case("upper_triangle", data(5, 3), 0, -1),
        case("diagonal", data(3, 4), 0, 0),
        case("everything", data(3, 4), -1, -1),
        case("empty", data(0, 3, 3), 1, 0),
        moves_data=True,
        reference=_band,
    ),
    define(
        "Diag",
        case("vector", data(4)),
        case("matrix", data(2, 3)),
        moves_data=True,
        reference=lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
    ),
    define(
        "DiagPart",
        case("matrix", data(4, 4)),
        case("rank_4", data(2, 3, 2, 3)),
        _NOT_FINITE_DIAGONAL,
        moves_data=True,
    ),
    define(
        "MatrixDiag",
        case("batch", data(2, 3)),
        case("vector", data(4)),
        case("empty", data(0, 2)),
        moves_data=True,
    ),
    define(
        "MatrixDiagPart",
        case("wide", data(2, 3, 4)),
        case("tall", data(4, 2)),
        _NOT_FINITE_DIAGONAL,
        moves_data=True,
        reference=lambda x: np.diagonal(x, axis1=-2, axis2=-1),
    ),
    define(
        "MatrixSetDiag",
        case("wide", data(2, 3, 4), data(2, 3)),
        case("tall", data(4, 2), data(2)),
        moves_data=True,
    ),
    define("MatrixDiagV2", *_DIAGONALS, moves_data=True),
    define("MatrixDiagV3", *_DIAGONALS, *_aligned(_DIAGONALS), moves_data=True),
    define("MatrixDiagPartV2", *_DIAGONAL_PARTS, moves_data=True),
    define("MatrixDiagPartV3", *_DIAGONAL_PARTS, *_aligned(_DIAGONAL_PARTS), moves_data=True),
    define("MatrixSetDiagV2", *_SET_DIAGONALS, moves_data=True),
    define("MatrixSetDiagV3", *_SET_DIAGONALS, *_aligned(_SET_DIAGONALS), moves_data=True),
]
