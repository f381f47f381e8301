import argparse
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from persistor.cli import embed
from persistor.errors import FixtureError, InputError, UsageError
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from tests.projector import only, pictures, points, saved

IMAGES = pictures(3, 5, 5, 3)
MEANS = IMAGES.mean(axis=(1, 2))
FILES = ["cats/a.png", "cats/b.png", "dogs/a.png"]
MODEL = "model.pb --tensor means:0 --feed gain=2"


def run(line):
    parser = argparse.ArgumentParser()
    embed.add_arguments(parser)
    arguments = parser.parse_args(["-o", "my logs", *line.split()])
    return embed.run(arguments)


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tf.Graph().as_default() as graph:
        pixels = tf.compat.v1.placeholder(tf.float32, (None, 5, 5, 3), "pixels")
        gain = tf.compat.v1.placeholder(tf.float32, (), "gain")
        tf.multiply(tf.reduce_mean(pixels, (1, 2)), gain, "means")
    (tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    for file, image in zip(FILES, IMAGES, strict=True):
        (tmp_path / "photos" / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / file)
    fixture = FixtureData({"pixels": IMAGES}, {"out": points(1)}, {"block/hidden": points(3)})
    Store(tmp_path / "golden").put("model", fixture, Provenance())
    return tmp_path / "my logs"


def test_folder_is_labelled_by_subfolder_and_the_tensorboard_command_comes_last(logs, capsys):
    assert run(f"{MODEL} --data photos --preprocess hub") == 0
    printed = capsys.readouterr()
    assert (printed.out.splitlines()[-1], printed.err) == ("tensorboard --logdir 'my logs'", "")
    found = saved(logs)["means:00000"]
    np.testing.assert_allclose(found.vectors(), MEANS * 2 / 255, rtol=1e-5)
    assert found.lines() == ["label\tfile", *(f"{file[:4]}\t{file}" for file in FILES)]
    np.testing.assert_array_equal(found.cell(2), IMAGES[2])


def test_labels_follow_their_file_names_and_warnings_are_printed(logs, capsys):
    (logs.parent / "l.csv").write_text("file;who\ndogs/a.png;Rex\nb.png;Kit\ncats/a.png;Tom\n")
    run(f"{MODEL} --data photos --labels l.csv --limit 2 --tag pets --step 3")
    lines = ["file\twho\tfolder", "cats/a.png\tTom\tcats", "b.png\tKit\tcats"]
    assert saved(logs)["pets:00003"].lines() == lines
    assert capsys.readouterr().err.startswith("warning: 'pixels' gets the pixels as 0..255")


def test_drawings_on_transparency_need_a_background_and_get_visible_thumbnails(logs):
    ink = np.eye(5, dtype=bool)
    for file, mask in zip(FILES, (ink, ink[::-1], ~ink), strict=True):
        rgba = np.zeros((5, 5, 4), np.uint8)
        rgba[mask, 3] = 255
        Image.fromarray(rgba).save(f"photos/{file}")
    with pytest.raises(InputError, match="`background: white`"):
        run(f"{MODEL} --data photos --preprocess hub")
    run(f'{MODEL} --data photos --preprocess {{"preset":"hub","background":"white"}}')
    np.testing.assert_allclose(only(logs).vectors()[:, 0], [1.6, 1.6, 0.4], rtol=1e-5)
    np.testing.assert_array_equal(only(logs).cell(0)[..., 0], 255 * ~ink)


def test_links_that_form_loops_end(logs):
    photos = logs.parent / "photos"
    (photos / "cats" / "up").symlink_to(photos)
    for n in range(12):
        (photos / f"empty{n}").mkdir()
        for other in range(12):
            (photos / f"empty{n}" / f"to{other}").symlink_to(photos / f"empty{other}")
    run(f"{MODEL} --data photos --preprocess hub")
    assert len(only(logs).vectors()) == 3


def test_log_directory_among_the_images_is_not_read_as_data(logs):
    for _ in range(2):
        run(f"{MODEL} --data photos --preprocess hub -o photos/logs")
    assert len(only(logs.parent / "photos" / "logs").vectors()) == 3


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"images": IMAGES, "labels": [7, 8, 9]}, ""),
        ({"x_test": IMAGES, "y_test": [7, 8, 9], "x_train": IMAGES[:2]}, "--key x_test"),
        ({"test_images": IMAGES, "test_labels": [7, 8, 9], "y": [0] * 3}, "--key test_images"),
        ({"X": IMAGES, "Y": [7, 8, 9]}, ""),
        ({"x": IMAGES, "y": [None] * 3}, "--key x --labels labels.npy"),
        ({"arr_0": IMAGES}, "--labels labels.npy"),
    ],
)
def test_arrays_bring_their_labels_and_thumbnails(logs, arrays, options):
    np.savez("data.npz", **arrays)
    np.save("labels.npy", [7, 8, 9])
    run(f"{MODEL} --data data.npz {options}")
    np.testing.assert_allclose(only(logs).vectors(), MEANS * 2, rtol=1e-5)
    assert only(logs).lines() == ["7", "8", "9"]
    np.testing.assert_array_equal(only(logs).cell(1), IMAGES[1])


def test_labels_may_end_at_the_limit_and_thumbnails_may_be_left_out(logs):
    np.save("data.npy", IMAGES)
    (logs.parent / "l.csv").write_text("a\nb\n")
    run(f"{MODEL} --data data.npy --labels l.csv --limit 2 --no-thumbnails")
    assert (only(logs).lines(), only(logs).entry.HasField("sprite")) == (["a", "b"], False)


def test_a_fixtures_tensor_needs_no_tensorflow(logs):
    script = """
import argparse, sys
from persistor.cli import embed
parser = argparse.ArgumentParser()
embed.add_arguments(parser)
embed.run(parser.parse_args(["golden/model", "--tensor", "block/hidden", "-o", "my logs"]))
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_array_equal(saved(logs)["block/hidden:00000"].vectors(), points(3))
    np.testing.assert_array_equal(only(logs).cell(0), IMAGES[0])


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("model.pb --tensor means", UsageError, "add --data"),
        (MODEL, UsageError, "--feed .* needs --data"),
        ("golden/model --tensor block/hiden", FixtureError, "Did you mean 'block/hidden'"),
        ("golden/model --tensor out", FixtureError, "Store a larger batch"),
        (f"{MODEL} --data golden", InputError, "holds no images"),
        (f"{MODEL} --data two.npz", InputError, "Pick one of train, test with --key"),
        (f"{MODEL} --data two.npz --key tets", InputError, "Did you mean 'test'"),
        (f"{MODEL} --data photos --preprocess hbu", UsageError, "hub"),
        ("missing.pb --tensor x --data photos --labels l.csv", InputError, "has 1 rows"),
    ],
)
def test_a_wrong_call_is_explained_and_writes_nothing(logs, line, error, message):
    np.savez("two.npz", train=IMAGES, test=IMAGES[:2])
    (logs.parent / "l.csv").write_text("a\n")
    with pytest.raises(error, match=message):
        run(line)
    assert not logs.exists()
