from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, at_most, seconds
from persistor import Fixture

MOST = 15


def shuffled_rows(count: int) -> Callable[[], None]:
    random = np.random.default_rng(0)
    golden = random.random((count, 4), np.float32)
    actual = random.permutation(golden + random.uniform(-5e-6, 5e-6, golden.shape).astype("f4"))
    return lambda: Fixture({}, {"y": golden}).assert_matches({"y": actual}, compare="unordered")


def shuffled_boxes(count: int) -> Callable[[], None]:
    random = np.random.default_rng(0)
    low = random.uniform(0, 1000, (count, 2))
    golden = np.hstack([low, low + random.uniform(10, 100, (count, 2))]).astype("f4")
    actual = random.permutation(golden + random.uniform(-0.1, 0.1, golden.shape).astype("f4"))
    return lambda: Fixture({}, {"y": golden}).assert_matches({"y": actual}, compare="iou", min=0.9)


def measure(scratch: Path) -> list[Row]:
    rows = []
    for work, make, count in (
        ("`unordered` on 100,000 rows", shuffled_rows, 100_000),
        ("`iou` on 30,000 boxes", shuffled_boxes, 30_000),
    ):
        large, small = seconds(make(count), make(count // 10), rounds=7)
        rows.append(at_most(f"{work}, against a tenth as many", large, small, MOST))
    return rows
