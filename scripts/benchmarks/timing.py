"""Wall time and peak memory of calls and commands."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

Row = tuple[str, str, str, bool]
Command = Sequence[str | Path]

PERSISTOR = (sys.executable, "-m", "persistor")
# Baselines get persistor's own settings, under which TensorFlow also starts and runs fastest.
SETTINGS = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "-1"}


def stock(function: str, *arguments: str | Path, file: str = "stock.py") -> Command:
    """The command that runs a function of that file, which knows nothing of persistor."""
    return (sys.executable, Path(__file__).with_name(file), function, *arguments)


def run(command: Command, folder: Path, allowed: Sequence[int] = (0,)) -> str:
    done = subprocess.run(
        command, cwd=folder, env=os.environ | SETTINGS, capture_output=True, text=True, check=False
    )
    if done.returncode not in allowed:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def seconds(*calls: Callable[[], object], rounds: int = 3) -> list[float]:
    """The median time of each call. They take turns, so that a busy spell hits them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            started = time.perf_counter()
            call()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def faster(work: str, ours: float, baseline: float, least: float) -> Row:
    ratio, word = max((baseline / ours, "faster"), (ours / baseline, "slower"))
    measured = (
        f"{ratio:.{1 if ratio >= 2 else 2}f} times {word} ({ours:.3g} s against {baseline:.3g} s)"
    )
    target = f"{least:g} times faster" if least > 1 else "faster"
    return work, measured, target, baseline / ours >= least


def at_most(work: str, ours: float, baseline: float, most: float, unit: str = "s") -> Row:
    measured = f"{ours / baseline:.2f} times ({ours:.4g} {unit} against {baseline:.4g} {unit})"
    return work, measured, f"at most {most:g} times", ours / baseline <= most


def growth(work: str, small: float, large: float, scale: int) -> Row:
    """For work that is `scale` times as large. A quarter more is room for a busy machine."""
    most = 1.25 * scale
    measured = f"{large / small:.1f} times ({large:.3g} s against {small:.3g} s)"
    return work, measured, f"at most {most:g} times", large / small <= most


def peak_megabytes(command: Command, folder: Path) -> tuple[float, float]:
    """The peak resident memory of a command's process, and of its largest worker. Linux only."""
    peaks: dict[psutil.Process, float] = {}
    workers = set()
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                family = driver.children(recursive=True)
                workers |= {process for process in family if process.ppid() != driver.pid}
                for process in [driver, *family]:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.02)
    if driver.returncode:
        raise RuntimeError(f"{command} failed")
    return peaks[driver], max((peaks.get(worker, 0.0) for worker in workers), default=0.0)


def write_manifest(folder: Path, entries: Sequence[str]) -> None:
    (folder / "models.yaml").write_text("models:\n" + "".join(f"- {{{e}}}\n" for e in entries))
