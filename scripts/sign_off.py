"""Measures how often `calibrate` and `check` sign off a spoilt int8 file, or refuse a right one.

    PERSISTOR_TEST_DATA=/path/to/data python -m scripts.sign_off FOLDER [MODEL...] [--sets N]

It needs the program espeak-ng. FOLDER keeps the converted files for the next run.

A spoilt file counts as signed off if `calibrate` proposes a threshold that the file then passes,
or if it passes the threshold of the first right file. A right file counts as refused if
`calibrate` refuses it, or if it fails the threshold of the first right file.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import TypedDict

import yaml

# The rules of `calibrate` were developed on the first five.
MODELS = (
    *("digits", "resnet", "emotions", "upscaler", "keywords"),
    *("faces", "landmarks", "denoiser", "edges", "rotations", "tumours"),
)
FIRST, DEFAULT = "right_0", "default"
MOST_SIGNED_OFF = 1 / 25

Targets = dict[str, dict[str, object]]


class Outcome(TypedDict):
    status: str
    message: str
    tensors: list[dict[str, float]]


def persistor(
    folder: Path, entries: dict[str, Targets], *words: str
) -> dict[tuple[str, str], Outcome]:
    """Runs a command on `entries`, which are sets of samples. Returns the targets' results."""
    models = [
        {"name": name, "model": "source.pb", "storage": "binary", "store_graph": False}
        | ({} if name == DEFAULT else {"inputs": {"x": {"file": f"{name}.npy"}}})
        | ({"targets": targets} if targets else {})
        for name, targets in entries.items()
    ]
    (folder / "models.yaml").write_text(json.dumps({"models": models}, indent=1))
    report = folder / f"{words[0]}.json"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "persistor", *words, "-j", "1", "--json", report.name]
    subprocess.run(command, cwd=folder, check=False, stdout=subprocess.DEVNULL)
    results = json.loads(report.read_text())["results"]
    if errors := [result["message"] for result in results if result["status"] == "error"]:
        raise RuntimeError(f"`{' '.join(words)}` in {folder}: {errors[0]}")
    return {(result["name"], result.get("target", "")): result for result in results}


def measure(folder: Path, sets: int) -> dict[str, dict[str, bool]]:
    """Returns, for each question, whether the wrong verdict was given for each file and set."""
    files: Targets = {file.stem: {"model": file.name} for file in sorted(folder.glob("*.tflite"))}
    entries = dict.fromkeys([DEFAULT, *(f"samples_{number}" for number in range(sets))], files)
    persistor(folder, entries, "generate")
    proposed = {
        key: yaml.safe_load(result["message"]) or {}
        for key, result in persistor(folder, entries, "calibrate", "--target", "*").items()
        if result["status"] == "passed"
    }
    # Without a proposal for the first right file, the others meet the default tolerance.
    checked = {
        entry: {name: keys | proposed.get((entry, FIRST), {}) for name, keys in files.items()}
        | {f"{n}.own": k | proposed[entry, n] for n, k in files.items() if (entry, n) in proposed}
        for entry in entries
    }
    snrs: dict[tuple[str, str], float] = {}
    # The first round spares the search for a faulty layer in the files whose outputs fail.
    for options in (["--no-layers"], []):
        results = persistor(folder, checked, "check", "--target", "*", *options)
        passed = {key for key, result in results.items() if result["status"] == "passed"}
        checked = {
            entry: {name: keys for name, keys in targets.items() if (entry, name) in passed}
            for entry, targets in checked.items()
        }
        snrs |= {
            (entry, name.removesuffix(".own")): results[entry, name]["tensors"][0]["snr"]
            for entry, name in passed
        }
        if not passed:
            break
    wrong: dict[str, dict[str, bool]] = defaultdict(dict)
    for entry in entries:
        rights = (snrs.get((entry, name), math.inf) for name in files if name.startswith("right"))
        least = min(rights)
        for name in files:
            own, first = (entry, f"{name}.own") in passed, (entry, name) in passed
            label = f"{folder.name}/{name} on {entry}"
            if name.startswith("spoilt") and entry == DEFAULT:
                wrong["spoilt, signed off on the default input"][label] = own or first
            elif name.startswith("spoilt"):
                wrong["spoilt, signed off under its own threshold"][label] = own
                wrong["spoilt, signed off under the right file's threshold"][label] = first
                wrong["spoilt, signed off in either way"][label] = own or first
                # A mistake can be harmless: noise may happen to give the right ranges.
                is_noisier = (own or first) and snrs[entry, name] < least
                wrong["spoilt, signed off, and noisier than every right file"][label] = is_noisier
            elif entry != DEFAULT:
                wrong["right, refused by calibrate"][label] = not own
                if name != FIRST:
                    wrong["right, fails the first right file's threshold"][label] = not first
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument(
        "--sets", type=int, default=1, choices=range(1, 6), help="sets of 20 samples"
    )
    arguments = parser.parse_args()
    if "PERSISTOR_TEST_DATA" not in os.environ or not set(arguments.models) <= set(MODELS):
        parser.error(f"set PERSISTOR_TEST_DATA, and choose models from {', '.join(MODELS)}")
    wrong: dict[str, dict[str, bool]] = defaultdict(dict)
    for model in arguments.models or MODELS:
        if not (arguments.folder / model / "source.pb").exists():
            from scripts.sign_off_files import make  # This loads TensorFlow.

            make(model, Path(os.environ["PERSISTOR_TEST_DATA"]), arguments.folder / model)
        for question, verdicts in measure(arguments.folder / model, arguments.sets).items():
            wrong[question] |= verdicts
    is_met = True
    for question, verdicts in sorted(wrong.items()):
        labels = [label for label, is_wrong in verdicts.items() if is_wrong]
        print(f"{question}: {len(labels)} of {len(verdicts)}", *labels, sep="\n    ")
        is_strict = question.startswith("right") or DEFAULT in question
        is_met &= len(labels) <= (0 if is_strict else MOST_SIGNED_OFF * len(verdicts))
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
