"""How the projector export's time and memory grow with the number of vectors."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from persistor.embeddings import save_embedding

SMALL, LARGE, WIDTH = 25_000, 100_000, 128
# The largest thumbnail of which 100,000 fit a sprite, so that both sizes do the same work for each.
THUMBNAIL = (25, 25, 3)
# Linear growth gives 4 and quadratic 16. The rest is room for a busy machine.
MOST_GROWTH = 1.25 * LARGE / SMALL


def measure(scratch: Path) -> list[tuple[str, str, str, bool]]:
    """Rows of (work, measured, target, met)."""
    small, large = (_in_fresh_process(n, scratch / f"embedding-{n}") for n in (SMALL, LARGE))
    work = f"export {LARGE:,} vectors of {WIDTH} with thumbnails, against {SMALL:,}"
    return [
        (
            f"{work}: {quantity}",
            f"{after / before:.1f} times ({after:.{digits}f} {unit} against {before:.{digits}f})",
            f"at most {MOST_GROWTH:g} times",
            after / before <= MOST_GROWTH,
        )
        for quantity, unit, digits, before, after in [
            ("CPU time", "s", 1, small[0], large[0]),
            ("peak memory added", "MB", 0, small[1], large[1]),
        ]
    ]


def _in_fresh_process(count: int, logdir: Path) -> tuple[float, float]:
    # A spawned process would inherit its parent's peak memory; a fork server's children do not.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_export, count, logdir).result()


def _export(count: int, logdir: Path) -> tuple[float, float]:
    """CPU seconds, and the megabytes by which the export raises the peak above its inputs."""
    random = np.random.default_rng(0)
    vectors = random.standard_normal((count, WIDTH), np.float32)
    images = random.integers(0, 256, (count, *THUMBNAIL), np.uint8)
    labels = [f"sample {index}" for index in range(count)]
    peak, start = _peak_megabytes(), time.process_time()
    save_embedding(vectors, logdir, metadata=labels, images=images)
    return time.process_time() - start, _peak_megabytes() - peak


def _peak_megabytes() -> float:
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_a_unit / 1e6
