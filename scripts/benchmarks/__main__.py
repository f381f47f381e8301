"""Runs the benchmarks named on the command line, or all, and prints one table."""

import compileall
import importlib
import sys
import tempfile
from pathlib import Path

import persistor

NAMES = (
    *("codec", "small_graphs", "one_graph", "mixed", "replay", "intermediates", "up_to_date"),
    *("large_output", "many_entries", "embedding", "many_outputs", "changed_chain", "suite"),
    *("cases", "binary", "large_model", "target", "command", "start_up", "matching", "mismatch"),
    *("default_golden", "runs", "layers", "fuzz"),
)


def main() -> int:
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - set(NAMES):
        print(f"no benchmark {', '.join(unknown)}. They are: {', '.join(NAMES)}.", file=sys.stderr)
        return 2
    # As pip does for an installed package. An editable one may have no bytecode.
    compileall.compile_dir(Path(persistor.__file__).parent, quiet=1)
    print("| work | measured | target | met |\n|---|---|---|---|", flush=True)
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="persistor-benchmark-") as scratch:
            rows = importlib.import_module(f"benchmarks.{name}").measure(Path(scratch))
        for work, measured, target, met in rows:
            print(f"| {work} | {measured} | {target} | {'yes' if met else 'NO'} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
