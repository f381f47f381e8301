"""Ops on text."""

from typing import TypedDict, Unpack

from persistor.suite.definitions import Definition, Variation, case, define
from persistor.suite.labels import FLOAT64, INT32, INT64, STRING, Edge
from persistor.suite.values import data, fed

_SENTENCES = ["one two  three", " lead", "", "a,b;c,,d", "trail "]
_MIXED_CASE = ["Hello World", "MiXeD 123", "", "ÉCOLE été"]
_NUMBERS = fed([0.5, -12.25, 1234.0625, 0.0])


def _on_text(ops: str | tuple[str, ...], *variations: Variation) -> Definition:
    return define(ops, *variations, dtypes=STRING)


class _NGramAttributes(TypedDict, total=False):
    separator: str
    ngram_widths: list[int]
    left_pad: str
    right_pad: str
    pad_width: int
    preserve_short_sequences: bool


def _ngrams(name: str, **attributes: Unpack[_NGramAttributes]) -> Variation:
    plain: _NGramAttributes = {
        "separator": " ",
        "ngram_widths": [2],
        "left_pad": "",
        "right_pad": "",
        "pad_width": 0,
        "preserve_short_sequences": False,
    }
    return case(name, data(6), fed([0, 3, 4, 6]), **(plain | attributes))


OPS = [
    _on_text(
        ("StringLower", "StringUpper"),
        case("ascii_only", fed(_MIXED_CASE)),
        case("utf_8", fed(_MIXED_CASE), encoding="utf-8"),
        case("empty", data(0, 2)),
    ),
    _on_text(
        "StringJoin",
        case("separator", (data(2, 3), data(2, 3), data(2, 3)), separator=", "),
        case("scalar_is_repeated", (data(3), "-x"), edge=Edge.BROADCAST),
    ),
    _on_text(
        "ReduceJoin",
        case("last_axis", data(2, 3), -1, separator="-"),
        case("axes_in_given_order", data(2, 3), [1, 0]),
        case("second_axis", data(2, 3), 1),
        case("keep_dims", data(2, 3), [0], keep_dims=True),
    ),
    _on_text(
        "StringSplit",
        case("spaces", fed(_SENTENCES), " "),
        case("any_of_several", fed(_SENTENCES), ",;"),
        case("keeps_empty", fed(_SENTENCES), ", ", skip_empty=False),
        case("into_bytes", fed(["abc", "de"]), ""),
    ),
    _on_text(
        "StringSplitV2",
        case("separator", fed(_SENTENCES), ","),
        case("long_separator", fed(["a<>b<c", "<>d<>e"]), "<>"),
        case("runs_of_white_space", fed(_SENTENCES), ""),
        case("maxsplit", fed(_SENTENCES), ",", maxsplit=1),
        case("maxsplit_2", fed(_SENTENCES), ",", maxsplit=2),
    ),
    _on_text(
        "StaticRegexReplace",
        case("everywhere", fed(_SENTENCES), pattern="[aeiou]", rewrite="_"),
        case("first_only", fed(_SENTENCES), pattern="[aeiou]", rewrite="_", replace_global=False),
        case("groups", fed(_SENTENCES), pattern=r"(\w+) (\w+)", rewrite=r"\2 \1"),
    ),
    _on_text(
        "StaticRegexFullMatch",
        case("whole_text", fed(["abc", "abcd", "xabc", "ac"]), pattern="ab?c"),
        case("alternatives", fed(["a", "ab", "b", "c"]), pattern="a|b"),
    ),
    _on_text(
        "StringToHashBucketFast",
        case("words", data(2, 4), num_buckets=1000),
        # The hash function switches algorithm at lengths of 4, 8, 17, 33 and 65 bytes.
        case(
            "every_length",
            fed(
                [
                    ("abcdefghijk" * 14)[:size]
                    for size in (0, 1, 3, 4, 8, 16, 17, 32, 33, 64, 65, 150)
                ]
            ),
            num_buckets=2**40 + 15,
            edge=Edge.LARGE,
        ),
        case("not_ascii", fed(_MIXED_CASE), num_buckets=97),
    ),
    _on_text(
        "StringToNumber",
        case("to_float32", fed(["1.5", "-2e3", "7", ".25", "inf"])),
        case("to_float64", fed(["0.1", "1e300"]), out_type="float64"),
        case("to_int32", fed(["12", "-7", "2147483647"]), out_type="int32"),
        case("to_int64", fed(["9007199254740993", "-1"]), out_type="int64", edge=Edge.LARGE),
    ),
    _on_text(
        "StringNGrams",
        _ngrams("pairs"),
        _ngrams(
            "padded", ngram_widths=[1, 3], separator="|", left_pad="<", right_pad=">", pad_width=-1
        ),
        _ngrams("short_are_kept", ngram_widths=[3], preserve_short_sequences=True),
    ),
    define(
        "AsString",
        case("values", fed([3, 0, 100, 17])),
        case("precision", _NUMBERS, precision=4),
        case("scientific", _NUMBERS, scientific=True, precision=7),
        case("large", fed([2**53 + 1, -(2**40)]), on=INT64, edge=Edge.LARGE),
        case("many_digits", fed([123456789.125, -0.5]), on=FLOAT64, edge=Edge.LARGE),
        case("shortest", _NUMBERS, shortest=True),
        case("width_and_fill", fed([3, -12, 12345]), width=4, fill="0", on=INT32),
    ),
]
