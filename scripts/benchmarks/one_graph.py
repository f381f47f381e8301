import sys
import uuid
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, faster, run, seconds, stock, write_manifest

WORK = "one frozen graph, against `polygraphy run --tf --save-outputs`"


def measure(scratch: Path) -> list[Row]:
    run(stock("make_graphs", "1"), scratch)
    write_manifest(scratch, ["name: g, model: graph0.pb"])
    polygraphy = (sys.executable, Path(sys.executable).with_name("polygraphy"), "run", "graph0.pb")
    command = (*polygraphy, "--model-type", "frozen", "--tf", "--save-outputs", "outputs.json")
    try:
        run(command, scratch)
    except RuntimeError as error:
        return [(WORK, f"polygraphy does not run: {str(error).splitlines()[-1]}", "faster", False)]
    ours, theirs = seconds(
        lambda: run([*PERSISTOR, "generate", "--golden", uuid.uuid4().hex], scratch),
        lambda: run(command, scratch),
        rounds=5,
    )
    return [faster(WORK, ours, theirs, 1)]
