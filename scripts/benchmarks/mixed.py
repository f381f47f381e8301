import uuid
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, run, seconds, stock, write_manifest

MOST = 1.5


def measure(scratch: Path) -> list[Row]:
    run(stock("make_mixed"), scratch)
    models = sorted(path.name for path in scratch.iterdir())
    write_manifest(scratch, [f"name: {model}, model: {model}, outputs: [y]" for model in models])
    ours, limit = seconds(
        lambda: run([*PERSISTOR, "generate", "-j", "1", "--golden", uuid.uuid4().hex], scratch),
        lambda: run(stock("mixed_limit"), scratch),
    )
    return [
        (
            f"generate {len(models)} mixed models, `-j 1`, against the TensorFlow work alone",
            f"{ours / limit:.2f} times its time ({ours:.3g} s against {limit:.3g} s)",
            f"at most {MOST} times",
            ours / limit <= MOST,
        )
    ]
