import numpy as np
import pytest
import torch
from PIL import Image

from paramreg.errors import DataError
from paramreg.tasks.image_classifier import ImageClassifier
from paramreg.training import Precision
from tests.tasks.training import trainer

CORNERS = np.array(["top", "bottom"])


def pictures(count, seed=0):
    """Noise in three channels, brighter in the half that the label names."""
    draw = np.random.default_rng(seed)
    halves = draw.integers(2, size=count)
    pixels = draw.integers(100, size=(count, 8, 6, 3), dtype=np.uint8)
    for image, half in zip(pixels, halves, strict=True):
        image[4 * half : 4 * half + 4] += 100
    return pixels, CORNERS[halves]


@pytest.fixture
def npz(tmp_path):
    def write(name, x, y=None, **others):
        np.savez(tmp_path / name, x=x, **others, **({} if y is None else {"y": y}))
        return tmp_path / f"{name}.npz"

    return write


@pytest.mark.parametrize(
    ("settings", "params"),
    [
        ({"hidden": [8], "batch_norm": False}, "float32"),
        ({"channels": [4], "hidden": [8], "dropout": 0.1}, "float32"),
        ({"channels": [4, 4], "hidden": []}, "bfloat16"),
    ],
)
def test_it_learns_and_predicts_from_the_run_folder(npz, tmp_path, settings, params):
    def run(**more):
        task = ImageClassifier(**settings)
        return trainer(task, train, test, precision=Precision(params=params), **more)

    pixels, labels = pictures(21, seed=1)
    train, test = npz("train", *pictures(64)), npz("test", pixels, labels)
    assert run(out=tmp_path / "run").fit()["accuracy"] == 1
    train.unlink()
    records = run().load(tmp_path / "run").predict(npz("new", pixels))
    assert [record["label"] for record in records] == labels.tolist()


def test_metrics_weigh_every_image_alike(npz, tmp_path):
    pixels, _ = pictures(37, seed=1)
    guesses = np.random.default_rng(2).choice(CORNERS, 37)
    train, test = npz("train", *pictures(64)), npz("test", pixels, guesses)
    run = trainer(ImageClassifier(hidden=[8]), train, test, steps=3, out=tmp_path / "run")
    result = run.fit()
    records = list(run.load(tmp_path / "run").predict(test))
    right = np.array([record["label"] for record in records]) == guesses
    chances = np.array([record["probability"] for record in records])
    assert result["accuracy"] == pytest.approx(right.mean())
    expected = -np.log(np.where(right, chances, 1 - chances)).mean()
    assert result["loss"] == pytest.approx(expected, rel=1e-3)


def test_pixels_are_standardised_by_channel(npz):
    pixels, labels = pictures(50)
    task = ImageClassifier()
    data = task.dataset(npz("train", pixels * np.array([1, 0.01, 0]), labels), "train")
    batch = task.collate(list(data))["pixels"]
    torch.testing.assert_close(batch.mean((0, 2, 3)), torch.zeros(3))
    torch.testing.assert_close(batch.std((0, 2, 3), correction=0), torch.tensor([1.0, 1.0, 0.0]))


def test_test_images_come_from_the_same_file_or_are_held_out(npz):
    pixels, labels = pictures(50)
    task = ImageClassifier(validation=0.2)
    both = npz("both", pixels[:43], labels[:43], x_test=pixels[43:], y_test=labels[43:])
    assert [len(part) for part in task.hold_out(task.dataset(both, "train"))] == [43, 7]

    parts = task.hold_out(task.dataset(npz("one", pixels, labels), "train"))
    train, test = ({sample["pixels"].tobytes() for sample in part} for part in parts)
    assert (len(train), len(test), len(train | test)) == (40, 10, 50)


def write_folder(folder, pixels, labels):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{number:03}.png")
    return folder


def test_a_folder_gives_the_samples_of_the_same_arrays(npz, tmp_path):
    pixels, labels = pictures(12)
    order = np.argsort(labels, kind="stable")
    folder = write_folder(tmp_path / "photos", pixels, labels)
    arrays = [npz(f"part{n}", pixels[p], labels[p]) for n, p in enumerate(np.split(order, [5]))]
    ours, theirs = (
        task.collate(list(task.combined_dataset(paths, "train")))
        for task, paths in [(ImageClassifier(), [folder]), (ImageClassifier(), arrays)]
    )
    torch.testing.assert_close(ours, theirs)


def test_it_learns_from_files_of_any_size_and_names_them_in_predictions(npz, tmp_path):
    def run(**more):
        return trainer(ImageClassifier(hidden=[8], size=[4, 2], flip=True), folder, **more)

    pixels, labels = pictures(40)
    sized = [image.repeat(1 + n % 3, 0) for n, image in enumerate(pixels)]
    folder = write_folder(tmp_path / "photos", sized, labels)
    assert run(out=tmp_path / "run").fit()["accuracy"] == 1
    trained, files = run().load(tmp_path / "run"), sorted(folder.rglob("*.png"))
    records = list(trained.predict(folder))
    assert [(r["file"], r["label"]) for r in records] == [(str(f), f.parent.name) for f in files]
    assert list(trained.predict(files[3])) == [pytest.approx(records[3], abs=1e-5)]
    assert [record["label"] for record in trained.predict(npz("new", pixels))] == labels.tolist()
    assert np.concatenate(list(trained.encode(folder)[1])).shape == (40, 8)


def test_only_training_images_are_flipped(npz):
    pixels = np.tile(np.uint8([0, 255]), (200, 2, 1))
    task, path = ImageClassifier(flip=True, validation=0.5), npz("a", pixels, np.arange(200) % 2)
    torch.manual_seed(0)
    parts = [*task.hold_out(task.dataset(path, "train")), task.dataset(path, "test")]
    train, *tests = (np.mean([sample["pixels"][0, 0, 0] > 0 for sample in part]) for part in parts)
    assert 0.35 < train < 0.65
    assert tests == [0, 0]


def test_a_last_batch_of_one_image_passes_batch_norm(npz):
    task = ImageClassifier(hidden=[8], validation=0)
    assert np.isfinite(trainer(task, npz("train", *pictures(17)), steps=3).fit()["train_loss"])


@pytest.mark.parametrize("name", [None, "train-images-idx3-ubyte.gz"])
def test_missing_data_says_how_to_get_some(tmp_path, name):
    with pytest.raises(DataError, match="apt-get install dataset-fashion-mnist"):
        ImageClassifier().dataset(name and tmp_path / name, "train")


def test_images_unlike_the_training_ones_are_refused(npz):
    pixels, labels = pictures(20)
    task = ImageClassifier()
    with pytest.raises(DataError, match="every image has the label 7"):
        task.dataset(npz("train", pixels, np.full(20, 7)), "train")
    task.dataset(npz("train", pixels, labels), "train")
    for x, y, message in [
        (pixels[:, :7], labels, r"\(3, 8, 6\), as in training, got \(3, 7, 6\)"),
        (pixels / 255, labels, "Save both on one scale"),
        (pixels, np.full(20, "left"), "no training image has: 'left'"),
        (pixels, None, "has no labels"),
    ]:
        with pytest.raises(DataError, match=message):
            task.dataset(npz("test", x, y), "test")
