import numpy as np
import pytest
import tensorflow as tf

from persistor.embeddings import save_as_embedding, save_embedding
from persistor.errors import InputError
from tests.projector import files_of, grid, only, pictures, points, saved


@pytest.mark.parametrize("save_path", ["logs/words.ckpt", "logs/", "logs/wörter 1"])
def test_moved_checkpoint_holds_the_vectors_as_embedding(tmp_path, save_path):
    save_as_embedding(tf.constant(points()), f"{tmp_path}/{save_path}")
    moved = (tmp_path / "logs").rename(tmp_path / "moved")
    prefix = tf.train.get_checkpoint_state(moved).model_checkpoint_path
    assert prefix.startswith(str(moved))
    np.testing.assert_array_equal(tf.train.load_variable(prefix, "embedding"), points())
    assert list(saved(moved)) == ["embedding"]


def test_both_forms_share_a_folder(tmp_path):
    save_embedding(points(), tmp_path)
    save_as_embedding(points(), tmp_path / "first.ckpt")
    save_as_embedding(points(seed=2), tmp_path / "second.ckpt")
    assert list(saved(tmp_path)) == ["default:00000", "embedding"]
    np.testing.assert_array_equal(saved(tmp_path)["embedding"].vectors(), points(seed=2))
    np.testing.assert_array_equal(tf.train.load_variable(tmp_path, "embedding"), points(seed=2))


def test_a_models_checkpoint_in_the_folder_is_left_alone(tmp_path):
    prefix = tf.train.Checkpoint(weights=tf.Variable([1.0])).save(str(tmp_path / "model"))
    before = files_of(tmp_path)
    with pytest.raises(InputError, match="other variables"):
        save_as_embedding(points(), prefix)
    save_as_embedding(points(), tmp_path / "embedding.ckpt")
    assert before.items() <= files_of(tmp_path).items()


def test_eager_tensors_serve_as_vectors_labels_images_and_step(tmp_path):
    images = pictures(2, 5, 5, 3)
    save_embedding(
        tf.Variable(points(2)),
        tmp_path,
        step=tf.Variable(3),
        metadata=tf.constant(["é", "b"]),
        images=tf.constant(images),
    )
    found = saved(tmp_path)["default:00003"]
    assert found.lines() == ["é", "b"]
    np.testing.assert_array_equal(found.cell(1), images[1])


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ('"\n,\n"\n', ['"', ",", '"']),
        ("a\n\nc", ["a", "(empty)", "c"]),
        ("label\r\na\r\nb\r\nc\r\n\r\n", ["a", "b", "c"]),
        ("x\ty\na\t1\nb\t2\nc\t3\n", ["x\ty", "a\t1", "b\t2", "c\t3"]),
        ("a\t1\nb\t2\nc\t3\n", ["column 1\tcolumn 2", "a\t1", "b\t2", "c\t3"]),
    ],
)
def test_metadata_beside_the_checkpoint_is_found_and_mended(tmp_path, content, lines):
    (tmp_path / "metadata.tsv").write_bytes(content.encode())
    save_as_embedding(points(3), tmp_path / "e.ckpt", "metadata.tsv")
    assert only(tmp_path).lines() == lines
    assert (tmp_path / "metadata.tsv").read_bytes() == content.encode()


@pytest.mark.parametrize(
    ("count", "cell", "columns", "rows", "size"),
    [
        (50, (12, 12), 8, 8, None),
        (50, (9, 5), 8, 8, None),
        (50, (8, 8), 8, 7, None),
        (50, (7, 7), 10, 5, None),
        (16, (8, 8), 5, 5, None),
        (25, (6, 6), 5, 5, None),
        (50, (8, 8), 10, 10, None),
        (7, (9, 5), 7, 1, (9, 5)),
        (5, (6, 6), 9, 9, 6),
    ],
)
def test_thumbnail_size_is_worked_out_or_given(tmp_path, count, cell, columns, rows, size):
    images = pictures(count, cell[1], cell[0], 3)
    grid(images, columns, rows).save(tmp_path / "sprite.png")
    logs = tmp_path / "logs"
    save_as_embedding(points(count), logs / "e", None, tmp_path / "sprite.png", thumbnail_size=size)
    assert tuple(only(logs).entry.sprite.single_image_dim) == cell
    np.testing.assert_array_equal(only(logs).cell(count - 1), images[-1])


@pytest.mark.parametrize(("count", "columns", "rows"), [(16, 16, 1), (14, 4, 4)])
def test_thumbnail_size_that_is_a_guess_is_said(tmp_path, count, columns, rows):
    grid(pictures(16, 8, 8, 3), columns, rows).save(tmp_path / "sprite.png")
    with pytest.warns(UserWarning, match="assumed 8 x 8"):
        save_as_embedding(points(count), tmp_path / "e", None, "sprite.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata_path": "short.tsv"}, "has 2 lines, and there are 6 vectors"),
        ({"metadata_path": "shrot.tsv"}, "Did you mean 'short.tsv'"),
        ({"sprite_image_path": "odd.png"}, "Give thumbnail_size"),
        ({"sprite_image_path": "odd.png", "thumbnail_size": 5}, "not a grid of 6 or more"),
        ({"sprite_image_path": "short.tsv"}, "cannot be read as an image"),
    ],
)
def test_files_that_do_not_fit_are_refused_first(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.tsv").write_text("a\nb\n")
    grid(pictures(1, 13, 17), 1, 1).save("odd.png")
    with pytest.raises(InputError, match=message):
        save_as_embedding(points(), "logs/e.ckpt", **options)
    assert not (tmp_path / "logs").exists()
