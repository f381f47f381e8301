"""Non-maximum suppression."""

from typing import TypedDict, Unpack

from persistor.suite.cases import FUNCTION
from persistor.suite.definitions import Variation, case, define
from persistor.suite.labels import FLOAT32, Edge
from persistor.suite.values import INF, Values, data, fed, fraction
from persistor.suite.wiring import Node, Operand

# Two clusters and a lone box. Box 1 overlaps 0 and 2, but those two overlap little.
_BOXES = [
    [0.0, 0.0, 1.0, 1.0],
    [0.0, 0.25, 1.0, 1.25],
    [0.0, 0.5, 1.0, 1.5],
    [2.0, 2.0, 4.0, 3.0],
    [2.125, 2.0, 4.125, 3.0],
    [5.0, 0.0, 5.5, 0.5],
]
_SCORES = [0.875, 0.75, 0.625, 0.375, 0.9375, 0.25]
_FLIPPED = [
    [box[2], box[1], box[0], box[3]] if place % 2 else box[2:] + box[:2]
    for place, box in enumerate(_BOXES)
]
_HALF_COVERED = [[0.0, 0.0, 1.0, 2.0], [0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 1.0, 1.5]]
_WITHOUT_AREA = [[0.0, 0.0, 1.0, 1.0], [0.5, 0.5, 0.5, 0.5], [0.5, 0.25, 0.5, 0.75]]
# A row of 130 boxes. Each overlaps its neighbours by 0.6, and the boxes beyond those by a third.
_ROW = [[0.0, place / 4, 1.0, 1 + place / 4] for place in range(130)]
_ROW_SCORES = [(1 + place * 37 % 131) / 256 for place in range(130)]
# Each test's boxes, scores, max_output_size, IoU threshold and edge cases, by name.
_SCENES: dict[str, tuple[Values, Values, int, float, tuple[Edge, ...]]] = {
    "clusters": (fed(_BOXES), fed(_SCORES), 6, 0.5, ()),
    "limited": (fed(_BOXES), fed(_SCORES), 2, 0.5, ()),
    "loose_threshold": (fed(_BOXES), fed(_SCORES), 9, 0.75, ()),
    "zero_threshold": (fed(_BOXES), fed(_SCORES), 6, 0.0, (Edge.ZERO,)),
    "flipped_corners": (fed(_FLIPPED), fed(_SCORES), 6, 0.5, ()),
    "negative_scores": (
        fed(_BOXES),
        fed([score - 0.8 for score in _SCORES]),
        6,
        0.5,
        (Edge.MIXED_SIGNS,),
    ),
    "equal_scores": (fed(_BOXES), fed([0.5] * 6), 6, 0.5, (Edge.TIES,)),
    "overlap_at_threshold": (fed(_HALF_COVERED), fed([0.75, 0.5, 0.25]), 3, 0.5, (Edge.THRESHOLD,)),
    "close_scores": (fed(_BOXES), fed([0.5 + score / 2**16 for score in _SCORES]), 6, 0.5, ()),
    "boxes_without_area": (fed(_WITHOUT_AREA), fed([0.25, 0.5, 0.75]), 3, 0.5, (Edge.ZERO,)),
    "many_boxes": (fed(_ROW), fed(_ROW_SCORES), 100, 0.5, (Edge.WIDE,)),
    "limit_of_zero": (fed(_BOXES), fed(_SCORES), 0, 0.5, (Edge.EMPTY,)),
    "no_boxes": (data(0, 4), data(0), 3, 0.5, ()),
}


def _scenes(*rest: float) -> list[Variation]:
    return [
        case(
            name,
            *scene[:4],
            *rest,
            edge=scene[4],
            uniform=Edge.TIES in scene[4] or name == "close_scores",
        )
        for name, scene in _SCENES.items()
    ]


def _score_thresholds(*rest: float) -> list[Variation]:
    return [
        case("score_threshold", fed(_BOXES), fed(_SCORES), 6, 0.5, 0.5, *rest),
        case(
            "score_at_threshold",
            fed(_BOXES),
            fed(_SCORES),
            6,
            0.5,
            0.625,
            *rest,
            edge=Edge.THRESHOLD,
        ),
        case("nothing_left", fed(_BOXES), fed(_SCORES), 6, 0.5, 2.0, *rest, edge=Edge.EMPTY),
    ]


def _half_threshold(*rest: float) -> Variation:
    return case(
        "float16_thresholds",
        fed(_BOXES),
        fed(_SCORES),
        6,
        0.5,
        *rest,
        T_threshold="float16",
        on=("float16",),
    )


def _padded(*rest: float) -> Variation:
    """Returns a test of padded output. It ignores the padding, whose values are unspecified."""

    def specified(y: Node) -> tuple[Operand, ...]:
        count = y.output(1 + len(rest))
        return Node("Slice", y, [0], [4]), Node("Shape", y), count

    operands: tuple[Operand, ...] = (fed(_BOXES), fed(_SCORES), 6, 0.5, 0.0, *rest)
    return case("padded", *operands, pad_to_max_output_size=True, then=specified)


class _CombinedAttributes(TypedDict, total=False):
    clip_boxes: bool
    pad_per_class: bool


def _combined(
    name: str,
    per_class: int,
    total: int,
    classes_share_boxes: bool = True,
    **options: Unpack[_CombinedAttributes],
) -> Variation:
    scaled = [[corner / 4 for corner in box] for box in _BOXES]
    others = [] if classes_share_boxes else [scaled[::-1]]
    boxes = [list(group) for group in zip(scaled, *others, strict=True)]
    return case(
        name,
        fed([boxes, boxes[::-1]]),
        fraction(2, 6, 2),
        per_class,
        total,
        0.5,
        0.2,
        uniform=True,
        **options,
    )


OPS = [
    define(
        "NonMaxSuppression",
        *(
            case(name, *scene[:3], iou_threshold=scene[3], edge=scene[4])
            for name, scene in _SCENES.items()
        ),
        dtypes=FLOAT32,
    ),
    define("NonMaxSuppressionV2", *_scenes(), _half_threshold()),
    define("NonMaxSuppressionV3", *_scenes(-INF), *_score_thresholds(), _half_threshold(0.3125)),
    define(
        "NonMaxSuppressionV4",
        *_scenes(-INF),
        *_score_thresholds(),
        _half_threshold(0.3125),
        _padded(),
    ),
    define(
        "NonMaxSuppressionV5",
        *_scenes(-INF, 0.0),
        *_score_thresholds(0.0),
        _padded(0.0),
        case("soft", fed(_BOXES), fed(_SCORES), 6, 1.0, 0.125, 0.5, accuracy=FUNCTION),
    ),
    define(
        "NonMaxSuppressionWithOverlaps",
        case(
            "overlaps",
            fed([[1.0, 0.7, 0.2], [0.7, 1.0, 0.6], [0.2, 0.6, 1.0]]),
            fed([0.5, 0.25, 0.75]),
            3,
            0.5,
            0.0,
        ),
        case(
            "next_to_threshold",
            fed([[1.0, 0.5001, 0.4999], [0.5001, 1.0, 0.0], [0.4999, 0.0, 1.0]]),
            fed([0.75, 0.5, 0.25]),
            3,
            0.5,
            0.0,
            edge=Edge.THRESHOLD,
        ),
        dtypes=FLOAT32,
    ),
    define(
        "CombinedNonMaxSuppression",
        _combined("shared_boxes", 3, 5),
        _combined("boxes_by_class", 2, 6, classes_share_boxes=False),
        _combined("unclipped", 4, 8, clip_boxes=False),
        _combined("padded_by_class", 2, 9, pad_per_class=True),
        dtypes=FLOAT32,
    ),
]
