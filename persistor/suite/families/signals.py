"""Complex numbers, Fourier transforms and audio features."""

import numpy as np

from persistor.suite.cases import (
    EXACT,
    FUNCTION,
    ROUNDED,
    Accuracy,
    ArrayFunction,
    Reference,
    summed,
)
from persistor.suite.definitions import Definition, Variation, case, define
from persistor.suite.labels import COMPLEX, FLOAT32, Edge
from persistor.suite.values import data, fed, not_finite, positive, small, unit
from persistor.suite.wiring import Attributes, Node

_SPECTRUM = summed(8)
_REAL_OF = {"complex64": "float32", "complex128": "float64"}
_COMPLEX_OF = {real: whole for whole, real in _REAL_OF.items()}
_AXES = fed([1 + 0j, -2 + 0j, 3j, -4j, 0j])


def _part(op: str, reference: Reference, accuracy: Accuracy, *others: Variation) -> Definition:
    return define(
        op,
        case("values", data(3, 5), Tout=_REAL_OF),
        case("on_the_axes", _AXES, edge=Edge.ZERO),
        case("scalar", data()),
        *others,
        dtypes=COMPLEX,
        accuracy=accuracy,
        reference=reference,
    )


def _complex_transform(op: str, rank: int, function: ArrayFunction) -> Definition:
    return define(
        op,
        case("powers_of_two", small(2, *(2, 4, 8)[-rank:])),
        case("other_sizes", small(*(2, 3, 7)[-rank:])),
        dtypes=COMPLEX,
        accuracy=_SPECTRUM,
        reference=lambda x: function(x, axes=range(-rank, 0)),
    )


def _real_transform(op: str, rank: int) -> Definition:
    shape = (2, 4, 8)[-rank:]
    return define(
        op,
        case("even_length", small(2, *shape), list(shape), Tcomplex=_COMPLEX_OF),
        case("odd_length", small(*(2, 3, 7)[-rank:]), [2, 3, 7][-rank:]),
        case("cropped", small(2, *shape), [2, 3, 6][-rank:]),
        accuracy=_SPECTRUM,
        reference=lambda x, sizes: np.fft.rfftn(x, sizes.tolist(), range(-rank, 0)),
    )


def _inverse_real_transform(op: str, rank: int) -> Definition:
    """Defines the tests of an inverse real FFT. Only a real signal's spectrum is a valid input."""

    def of_signal(name: str, *shape: int) -> Variation:
        lengths = list(shape[-rank:])
        types: Attributes = {"Treal": "float32", "Tcomplex": "complex64"}
        spectrum = Node(op.removeprefix("I"), small(*shape), lengths, **types)
        return case(name, spectrum, lengths)

    # Real and constant along the leading axes, which makes it the spectrum of a real signal.
    spectrum = fed(
        np.broadcast_to([3.0, 1 - 2j, -0.5 + 1j, 2.5j, -1.5], (*(2, 3)[: rank - 1], 5)).tolist()
    )
    return define(
        op,
        case("even_length", spectrum, [*(2, 3)[: rank - 1], 8], Treal=_REAL_OF),
        case("odd_length", spectrum, [*(2, 3)[: rank - 1], 9]),
        of_signal("round_trip", 2, 2, 3, 6),
        dtypes=COMPLEX,
        accuracy=summed(2),
        reference=lambda x, sizes: np.fft.irfftn(x, sizes.tolist(), range(-rank, 0)),
    )


OPS = [
    define(
        "Complex",
        case("values", data(3, 5), data(3, 5), Tout=_COMPLEX_OF),
        case("broadcast", data(3, 1), data(4), edge=Edge.BROADCAST),
        case("not_finite", not_finite(3, 4), data(3, 4)),
        reference=lambda real, imaginary: real + 1j * imaginary,
    ),
    _part("Real", np.real, EXACT),
    _part("Imag", np.imag, EXACT),
    _part("Angle", np.angle, FUNCTION),
    _part(
        "ComplexAbs",
        np.abs,
        ROUNDED,
        case(
            "squares_overflow", fed([3e30 + 4e30j, -5e-30 + 12e-30j]), edge=(Edge.LARGE, Edge.TINY)
        ),
    ),
    define("Conj", case("values", data(3, 5)), dtypes=COMPLEX, reference=np.conj),
    *(
        _complex_transform(f"FFT{suffix}", rank, np.fft.fftn)
        for rank, suffix in enumerate(("", "2D", "3D"), 1)
    ),
    *(
        _complex_transform(f"IFFT{suffix}", rank, np.fft.ifftn)
        for rank, suffix in enumerate(("", "2D", "3D"), 1)
    ),
    *(_real_transform(f"RFFT{suffix}", rank) for rank, suffix in enumerate(("", "2D", "3D"), 1)),
    *(
        _inverse_real_transform(f"IRFFT{suffix}", rank)
        for rank, suffix in enumerate(("", "2D", "3D"), 1)
    ),
    define(
        "AudioSpectrogram",
        case("magnitudes", unit(40, 2), window_size=16, stride=8),
        case(
            "squared_window_padded", unit(41, 1), window_size=12, stride=5, magnitude_squared=True
        ),
        accuracy=summed(4),
        dtypes=FLOAT32,
    ),
    define(
        "Mfcc",
        case("defaults", positive(1, 2, 257), 16000),
        case(
            "every_attribute",
            positive(2, 2, 65),
            8000,
            upper_frequency_limit=3500.0,
            lower_frequency_limit=100.0,
            filterbank_channel_count=10,
            dct_coefficient_count=6,
        ),
        accuracy=summed(4),
        dtypes=FLOAT32,
    ),
]
