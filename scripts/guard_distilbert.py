"""Guards a trained DistilBERT at three lengths, and shows that a changed layer fails.

It downloads 268 MB from Hugging Face (Apache-2.0), and needs an older transformers: version 5 has
no TensorFlow models, and 4.57 cannot load safetensors into them.

    pip install transformers==4.48.3
    python -m scripts.guard_distilbert FOLDER [FACTOR]

The change multiplies one feed-forward kernel by FACTOR, which is 1.01 by default.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from persistor import load_fixture

if TYPE_CHECKING:
    from tf_keras import Model

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [
    "A warm, funny film that earns every one of its tears. " * 12,
    "The plot drags, and the actors look as bored as I was.",
]
LENGTHS = {"short": 16, "medium": 64, "long": 128}
CHANGED_LAYER = 3
MOST_BYTES = 1_000_000


def export(model: "Model", folder: Path) -> None:
    import tensorflow as tf

    def serve(input_ids: tf.Tensor, attention_mask: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": model(input_ids=input_ids, attention_mask=attention_mask).logits}

    specs = [tf.TensorSpec([None, None], tf.int32)] * 2
    tf.saved_model.save(model, folder, signatures=tf.function(serve, specs, autograph=False))


def persistor(command: str, folder: Path) -> dict[str, str]:
    """The status of each case."""
    report = folder / f"{command}.json"
    words = [sys.executable, "-m", "persistor", command, "-m", str(folder / "models.yaml")]
    report.unlink(missing_ok=True)
    subprocess.run([*words, "--json", str(report)], check=False)
    return {
        result["name"]: result["status"] for result in json.loads(report.read_text())["results"]
    }


def main(folder: Path, factor: float = 1.01) -> int:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # As in persistor's workers.
    transformers = importlib.import_module("transformers")
    model = transformers.TFDistilBertForSequenceClassification.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    (folder / "texts").mkdir(parents=True)
    expected = {}
    for case, length in LENGTHS.items():
        tokens = tokenizer(REVIEWS, max_length=length, padding="max_length", truncation=True)
        arrays = {name: np.array(ids, np.int32) for name, ids in tokens.items()}
        np.savez(
            folder / f"texts/{case}.npz",
            input_ids=arrays["input_ids"],
            attention_mask=arrays["attention_mask"],
        )
        expected[case] = model(**arrays).logits.numpy()
    export(model, folder / "export")
    (folder / "models.yaml").write_text(
        "models:\n"
        "  - name: sentiment\n"
        "    model: export\n"
        "    store_graph: false\n"
        "    inputs: {input_ids: {each: texts/*.npz}, attention_mask: {each: texts/*.npz}}\n"
    )

    persistor("generate", folder)
    size = sum(path.stat().st_size for path in (folder / "golden").rglob("*") if path.is_file())
    logits = {
        c: load_fixture(folder / "golden/sentiment" / c).predictions["logits"] for c in LENGTHS
    }
    error = max(float(np.abs(logits[case] - expected[case]).max()) for case in LENGTHS)
    same = persistor("check", folder)

    kernel = model.distilbert.transformer.layer[CHANGED_LAYER].ffn.lin1.kernel
    kernel.assign(kernel * factor)
    export(model, folder / "export")
    changed = persistor("check", folder)

    passed = sum(status == "passed" for status in same.values())
    failed = sum(status == "failed" for status in changed.values())
    print(f"goldens: {size:,} bytes; largest difference from transformers' logits: {error:.2g}")
    print(f"as trained, {passed} of {len(LENGTHS)} pass; with one kernel changed, {failed} fail")
    return 0 if size < MOST_BYTES and error < 1e-5 and passed == failed == len(LENGTHS) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(float, sys.argv[2:3])) if sys.argv[1:] else __doc__)
