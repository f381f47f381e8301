"""How `list` grows with the number of outputs that an entry names."""

from functools import partial
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, growth, run, seconds, stock, write_manifest

FEW, MANY = 500, 5000


def measure(scratch: Path) -> list[Row]:
    run(stock("make_fan", str(MANY)), scratch)
    folders = [scratch / str(count) for count in (FEW, MANY)]
    for folder, count in zip(folders, (FEW, MANY), strict=True):
        folder.mkdir()
        outputs = ", ".join(f"y{number}" for number in range(count))
        write_manifest(folder, [f"name: fan, model: ../fan.pb, outputs: [{outputs}]"])
        run([*PERSISTOR, "generate"], folder)
    few, many = seconds(*(partial(run, [*PERSISTOR, "list"], folder) for folder in folders))
    return [growth(f"`list` an entry of {MANY:,} outputs, against {FEW}", few, many, MANY // FEW)]
