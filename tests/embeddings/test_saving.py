import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from persistor.embeddings import save_embedding
from persistor.errors import InputError, PersistorError
from tests.projector import files_of, only, pictures, points, saved


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.bool_])
def test_vectors_read_back_exactly(tmp_path, dtype):
    vectors = (np.random.default_rng(0).standard_normal((700, 400)) * 9).astype(dtype)
    save_embedding(np.asfortranarray(vectors), tmp_path)
    np.testing.assert_array_equal(only(tmp_path).vectors(dtype), vectors)


def test_feature_maps_are_flattened(tmp_path):
    assert save_embedding(points(4, 6).reshape(4, 2, 3), tmp_path) == "default:00000"
    assert list(only(tmp_path).entry.tensor_shape) == [4, 6]


def test_saving_again_replaces_only_that_tag_and_step(tmp_path):
    for tag, step in [("a", 0), ("a", 7), ("A", 0), ("a/b", 0), ("a b", 0)]:
        save_embedding(points(), tmp_path, tag=tag, step=step, metadata=range(6))
    save_embedding(points(4, seed=1), tmp_path, tag="a")
    found = saved(tmp_path)
    assert list(found) == ["a:00000", "a:00007", "A:00000", "a/b:00000", "a b:00000"]
    replaced = found.pop("a:00000")
    np.testing.assert_array_equal(replaced.vectors(), points(4, seed=1))
    assert not replaced.entry.metadata_path
    assert all(len(other.vectors()) == len(other.lines()) == 6 for other in found.values())
    assert len(files_of(tmp_path)) == 1 + 1 + 4 * 2


def test_embeddings_of_other_tools_are_kept(tmp_path):
    (tmp_path / "projector_config.pbtxt").write_text(
        '# theirs\nembeddings < tensor_name: "wörds" bookmarks_path: "b.txt" tensor_shape: [9, 2]'
        ' sprite { image_path: "s.png" single_image_dim: [5, 5] } >',
        encoding="utf-8-sig",
    )
    save_embedding(points(), tmp_path)
    theirs = saved(tmp_path)["wörds"].entry
    assert (theirs.bookmarks_path, list(theirs.sprite.single_image_dim)) == ("b.txt", [5, 5])


def test_damaged_config_is_not_overwritten(tmp_path):
    (tmp_path / "projector_config.pbtxt").write_text("embeddings { tensor_name: ")
    before = files_of(tmp_path)
    with pytest.raises(InputError, match="cannot be read"):
        save_embedding(points(), tmp_path)
    assert files_of(tmp_path) == before


def test_config_that_names_a_lost_checkpoint_is_pointed_out(tmp_path):
    (tmp_path / "projector_config.pbtxt").write_text('model_checkpoint_path: "gone/model.ckpt"')
    with pytest.warns(UserWarning, match="shows none of its embeddings"):
        save_embedding(points(), tmp_path)


def test_tag_cannot_leave_the_folder(tmp_path):
    save_embedding(points(), tmp_path / "logs", tag="../../" + "é" * 300)
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda step: save_embedding(points(), tmp_path, step=step), range(16)))
    assert len(saved(tmp_path)) == 16


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_killed_write_keeps_the_old_embedding(tmp_path, renames):
    save_embedding(points(), tmp_path, metadata=list("abcdef"))
    script = f"""
import itertools, os, sys
from persistor.embeddings import save_embedding
count = itertools.count()
sys.addaudithook(lambda event, _: event == "os.rename" and next(count) == {renames} and os._exit(9))
save_embedding([[1, 2], [3, 4]], sys.argv[1], metadata=["x", "y"])
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    np.testing.assert_array_equal(only(tmp_path).vectors(), points())
    assert only(tmp_path).lines() == list("abcdef")
    save_embedding(points(), tmp_path)
    assert [path.name for path in files_of(tmp_path / "projector")] == ["tensors.tsv"]


def test_saving_loads_neither_tensorflow_nor_tensorboard(tmp_path):
    script = """
import sys, numpy
from persistor.embeddings import *
save_embedding(numpy.eye(2), sys.argv[1], metadata=["a", "b"], images=numpy.zeros((2, 4, 4)))
assert not {"tensorflow", "tensorboard", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        ([[1, 2], [3, np.nan]], {}, "NaN at row 1, column 1"),
        ([[1, -np.inf], [3, 4]], {}, "-inf at row 0"),
        ([[1, 2], [1e300, 4]], {}, "finite float32"),
        ([[1, 2]], {}, "at least 2 points"),
        ([[1], [2]], {}, "at least 2 values"),
        ([[1, 2], [3]], {}, "not a regular array"),
        ([["a", "b"], ["c", "d"]], {}, "real numbers"),
        (np.eye(2), {"metadata": ["a"]}, "metadata has 1 rows, and there are 2 vectors"),
        (np.eye(2), {"metadata": {"a": [1, 2], "b": [1]}}, "column 'b' has 1 rows"),
        (np.eye(2), {"metadata": [["a", "b"], ["c"]]}, "row 1 has 1 column"),
        (np.eye(2), {"metadata": "ab"}, "metadata is a str"),
        (np.eye(2), {"metadata": {"a", "b"}}, "metadata is a set"),
        (np.eye(2), {"metadata": [1, 2], "metadata_header": ["a", "b"]}, "metadata_header has 2"),
        (np.eye(2), {"metadata_header": ["a"]}, "none was given"),
        (np.eye(2), {"images": np.zeros((3, 4, 4))}, "3 images and 2 vectors"),
        (np.eye(2), {"images": np.zeros((2, 64))}, "Reshape each"),
        (np.eye(2), {"images": np.full((2, 4, 4), np.nan)}, "images hold NaN"),
        (np.eye(2), {"tag": "a\nb"}, "one line of text"),
        (np.eye(2), {"step": -1}, "whole number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, vectors, options, message):
    with pytest.raises(InputError, match=message):
        save_embedding(vectors, tmp_path / "logs", **options)
    assert not (tmp_path / "logs").exists()


def test_log_directory_must_be_a_local_folder(tmp_path):
    (tmp_path / "file").touch()
    for logdir, message in [
        ("gs://bucket/logs", "not a local path"),
        (tmp_path / "file", "is a file"),
        (tmp_path / "file" / "below", "cannot write to"),
    ]:
        with pytest.raises(PersistorError, match=message):
            save_embedding(points(), logdir)


@pytest.mark.parametrize(
    ("metadata", "header", "lines"),
    [
        (["a\tb", "c\r\nd", "é"], None, ["a b", "c d", "é"]),
        (["", " \ufeff", None], None, ["(empty)"] * 3),
        (np.array([7, 8, 9]), ["digit"], ["7", "8", "9"]),
        (np.array(["é".encode(), b"b", b"c"]), "word", ["é", "b", "c"]),
        (
            [("a", 1), ("", None), ("c", np.nan)],
            ["x", "x"],
            ["x\tx (2)", "a\t1", "(empty)\t", "c\t"],
        ),
        (np.eye(3, 2, dtype=int), None, ["column 1\tcolumn 2", "1\t0", "0\t1", "0\t0"]),
        ({"n": range(3), "w": ["a", "b", "c"]}, None, ["n\tw", "0\ta", "1\tb", "2\tc"]),
        ({"n": range(3), "w": ["a", "b", "c"]}, ["w", "n"], ["w\tn", "a\t0", "b\t1", "c\t2"]),
        ([{"n": 0, "w": "a"}, {"w": "b", "n": 1}, {"n": 2}], None, ["n\tw", "0\ta", "1\tb", "2\t"]),
        (np.rec.fromarrays([[0, 1, 2], list("abc")]), None, ["f0\tf1", "0\ta", "1\tb", "2\tc"]),
        (iter("abc"), None, ["a", "b", "c"]),
    ],
)
def test_every_label_keeps_its_row(tmp_path, metadata, header, lines):
    save_embedding(points(3), tmp_path, metadata=metadata, metadata_header=header)
    assert only(tmp_path).lines() == lines


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (5, 7, 4)])
@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images,
        lambda images: images / np.float32(255),
        lambda images: images / 127.5 - 1,
        lambda images: images.astype(np.float32),
        lambda images: list(images.astype(np.int64)),
    ],
)
def test_thumbnails_keep_their_pixels(tmp_path, shape, convert):
    images = pictures(6, *shape)
    save_embedding(points(), tmp_path, images=convert(images))
    assert list(only(tmp_path).entry.sprite.single_image_dim) == [7, 5]
    for index, image in enumerate(images):
        np.testing.assert_array_equal(only(tmp_path).cell(index), image.squeeze())


def test_channels_may_come_first(tmp_path):
    images = pictures(6, 5, 7, 3)
    save_embedding(points(), tmp_path, images=images.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(only(tmp_path).cell(4), images[4])


@pytest.mark.parametrize("values", [(-5.0, -3.0, 5.0), (0.0, 3.2, 16.0)])
def test_other_ranges_are_stretched_alike_for_all_images(tmp_path, values):
    save_embedding(points(3), tmp_path, images=[np.full((2, 2), v) for v in values])
    assert [only(tmp_path).cell(index)[0, 0] for index in range(3)] == [0, 51, 255]


def test_mixed_thumbnails_are_centred_in_one_cell_size(tmp_path):
    Image.new("RGB", (2, 6), "blue").save(tmp_path / "tall.png")
    images = [np.full((2, 4), 9, np.uint8), Image.new("RGB", (2, 2), "red"), tmp_path / "tall.png"]
    save_embedding(points(3), tmp_path, images=images)
    cells = [only(tmp_path).cell(index) for index in range(3)]
    assert [cell[3, 2].tolist() for cell in cells] == [
        [9, 9, 9, 255],
        [255, 0, 0, 255],
        [0, 0, 255, 255],
    ]
    assert [np.count_nonzero(cell[..., 3]) for cell in cells] == [8, 4, 12]


def test_sprite_shrinks_to_the_limit(tmp_path):
    images = np.broadcast_to(np.arange(5, dtype=np.uint8)[:, None, None] * 50, (5, 30, 3000))
    save_embedding(points(5), tmp_path, images=images)
    assert only(tmp_path).sheet().shape == (3 * 27, 3 * 2730)
    assert (only(tmp_path).cell(4) == 200).all()


def test_points_that_the_projector_leaves_out_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="first 100,000 of these 100,001"):
        save_embedding(points(100_001, 2), tmp_path)
