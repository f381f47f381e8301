"""Plants a fault in one layer of each trained model, and counts how often `check` names that layer.

    PERSISTOR_TEST_DATA=/path/to/data python -m scripts.layer_faults FOLDER [MODEL...]

The files stay in FOLDER, and a second run uses them again. It exits 1 unless the right layer is
named for 9 in 10 faults in each format, and no layer is named in any right file.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from scripts.layer_faults_files import MODELS, TRUTH, make

LEAST_FOUND = 0.9


def named_layers(folder: Path, files: list[str]) -> dict[str, str | None]:
    """Checks each of `files` against the source, and returns the node that is blamed in each."""
    entry = {
        "name": "net",
        "model": "source.pb",
        "inputs": {"x": {"file": "samples.npy"}},
        "outputs": ["y"],
        # So strict that the right files fail too, and their layers are searched.
        "targets": {f: {"model": f, "tolerance": {"rtol": 0, "atol": 0}} for f in files},
    }
    (folder / "models.yaml").write_text(json.dumps({"models": [entry]}, indent=1))
    for words in (["generate"], ["check", "--target", "*", "--json", "results.json"]):
        command = [sys.executable, "-m", "persistor", *words, "-j", "1"]
        subprocess.run(command, cwd=folder, check=words == ["generate"], capture_output=True)
    results = json.loads((folder / "results.json").read_text())["results"]
    return {
        r["target"]: r.get("first_divergence", {}).get("node")
        if "layers" in r or r["status"] == "passed"
        else "nothing, as the layers were not compared"
        for r in results
    }


def main() -> int:
    if len(sys.argv) < 2 or "PERSISTOR_TEST_DATA" not in os.environ:
        print(__doc__, file=sys.stderr)
        return 2
    right, totals = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
    for model in sys.argv[2:] or MODELS:
        folder = Path(sys.argv[1]).absolute() / model
        if not (folder / TRUTH).exists():
            make(model, Path(os.environ["PERSISTOR_TEST_DATA"]), folder)
        truth = json.loads((folder / TRUTH).read_text())
        for file, node in named_layers(folder, list(truth)).items():
            key = file.partition(".")[2], bool(truth[file])
            is_right = node in truth[file] if truth[file] else node is None
            totals[key], right[key] = totals[key] + 1, right[key] + is_right
            if not is_right:
                print(f"{model}/{file}: named {node}, planted in {truth[file][:1] or 'no layer'}")
    print("| format | faults named | right files without blame |\n|---|---|---|")
    for kind in sorted({kind for kind, _ in totals}, key=lambda kind: kind.split(".")[::-1]):
        counts = (f"{right[kind, faulty]} of {totals[kind, faulty]}" for faulty in (True, False))
        print(f"| {kind} | {' | '.join(counts)} |")
    return int(any(right[key] < (LEAST_FOUND if key[1] else 1) * totals[key] for key in totals))


if __name__ == "__main__":
    sys.exit(main())
