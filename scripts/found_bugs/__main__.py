import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

Bug = Callable[[], tuple[np.ndarray, np.ndarray]]

_REPORTS = Path(__file__).parents[2] / "build/found-bugs"
_SETTINGS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "CUDA_VISIBLE_DEVICES": "-1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
}


def runtimes() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name for module in modules if not module.name.startswith("_")]


def bugs_of(runtime: str) -> dict[str, Bug]:
    module = importlib.import_module(f"{__package__}.{runtime}")
    return {
        name: member
        for name, member in vars(module).items()
        if inspect.isfunction(member) and member.__module__ == module.__name__
        if not name.startswith("_")
    }


def differ(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Returns whether the shapes differ, or the values differ by far more than rounding."""
    if expected.shape != actual.shape:
        return True
    if expected.dtype.kind not in "fc":
        return not np.array_equal(expected, actual)
    return not np.allclose(actual, expected, rtol=1e-3, atol=0, equal_nan=True)


def show(runtime: str, name: str, bug: Bug) -> bool:
    """Prints both results, and returns whether they still differ."""
    expected, actual = map(np.asarray, bug())
    is_there = differ(expected, actual)
    print(f"{runtime}.{name}{'' if is_there else ' (NO LONGER DIFFERS)'}")
    for source, values in (("tensorflow", expected), (runtime, actual)):
        print(f"  {source:<12}", " ".join(np.array2string(values, separator=", ").split()))
    return is_there


def main(choices: Sequence[str]) -> int:
    os.environ.update(_SETTINGS)
    # It loads TensorFlow, which needs those settings.
    from scripts.found_bugs._reports import GRAPHS, show_report, why_missing

    shown = []
    for choice in choices or runtimes():
        runtime, _, only = choice.partition(".")
        if runtime not in runtimes():
            sys.exit(f"There is no runtime '{runtime}'. They are {', '.join(runtimes())}.")
        try:
            bugs = bugs_of(runtime)
        except ImportError as error:
            print(f"{runtime} is skipped: {error}")
            continue
        names = [*bugs, *GRAPHS.get(runtime, ())]
        if only and only not in names:
            sys.exit(f"{runtime} has no '{only}'. It has {', '.join(names)}.")
        for name in [only] if only else names:
            if name in bugs:
                shown.append(show(runtime, name, bugs[name]))
            elif reason := why_missing(runtime):
                print(f"{runtime}.{name} is skipped: {reason}")
            else:
                shown.append(show_report(runtime, name, _REPORTS))
    print(f"{sum(shown)} of {len(shown)} differ from TensorFlow.")
    return 0 if shown and all(shown) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
