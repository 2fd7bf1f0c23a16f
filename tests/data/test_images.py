"""Images as people have them."""

import gzip
import re
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from nnjax.data.batches import IGNORED, Batch
from nnjax.data.config import DataConfig
from nnjax.data.images import ImageData
from nnjax.data.images.dataset import augment
from nnjax.data.images.preprocessing import load_pixels

SHAPE = (6, 6, 1)
IMAGES = np.random.default_rng(0).integers(256, size=(6, 6, 6), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(6, 6, 6, 3), dtype=np.uint8)
LABELS = np.array([10, 2, 2, 10, 3, 3])
GREY = IMAGES[0]


def load(path, shape=SHAPE, **options):
    return ImageData.load(DataConfig(path=str(path), **options), shape)


def assert_holds(data, images=IMAGES, labels=LABELS):
    """Every image is in exactly one split, with its label."""
    found = [
        (data.preprocessing.classes[label], image.tobytes())
        for split in (data.training, data.validation)
        for image, label in zip(*split, strict=True)
    ]
    assert sorted(found) == sorted((str(label), image.tobytes()) for image, label in zip(images, labels, strict=True))


def write_classes(folder, images=IMAGES, labels=LABELS, suffix=".png"):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{index}{suffix}")


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)


def table(separator=",", pixel=str, label=str):
    return "".join(
        separator.join([label(name), *map(pixel, image.ravel().tolist())]) + "\n"
        for image, name in zip(IMAGES, LABELS, strict=True)
    )


def with_palette():
    """The palette runs from white to black, so that no index equals its grey."""
    image = Image.fromarray(255 - GREY)
    image.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    return image


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(GREY)), {"exif": exif}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("grey.png", Image.fromarray(GREY), {}),
        ("colour.BMP", Image.fromarray(GREY).convert("RGB"), {}),
        ("alpha.png", Image.fromarray(GREY).convert("RGBA"), {}),
        ("palette.png", with_palette(), {}),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK"), {}),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), {}),
        ("float.tif", Image.fromarray(GREY / np.float32(255)), {}),
        ("rotated.png", *rotated()),
        ("wide.png", Image.fromarray(np.pad(GREY, [(0, 0), (2, 2)])), {}),
    ],
)
def test_every_kind_of_file_gives_the_same_pixels(tmp_path, name, image, options, channels):
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(load_pixels(tmp_path / name, (6, 6, channels)), np.stack([GREY] * channels, -1))


def test_large_rotated_photo(tmp_path):
    upright = np.kron([[0, 80], [160, 240], [240, 0]], np.ones((200, 200))).astype(np.uint8)
    Image.fromarray(np.rot90(upright)).convert("RGB").save(tmp_path / "IMG.JPG", **rotated()[1])
    pixels = load_pixels(tmp_path / "IMG.JPG", (12, 8, 1))
    np.testing.assert_allclose(pixels[[0, 0, -1, -1], [0, -1, 0, -1], 0], [0, 80, 240, 0], atol=3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(tmp_path, mode):
    drawing = np.zeros((6, 6, 4), np.uint8)
    drawing[:3, :, 3] = 255
    Image.fromarray(drawing).convert(mode).save(tmp_path / "drawing.png")
    np.testing.assert_array_equal(load_pixels(tmp_path / "drawing.png", SHAPE)[:, 0, 0], [0, 0, 0, 255, 255, 255])


@pytest.mark.parametrize("suffix", [".png", ".pgm"])
def test_dark_images_stay_dark(tmp_path, suffix):
    Image.fromarray(np.full((6, 6), 200, np.uint16)).save(path := tmp_path / f"dark{suffix}")
    assert load_pixels(path, SHAPE).max() == load_pixels(np.ones((9, 9), np.uint8), SHAPE).max() == 1


def test_too_little_disk_is_reported_before_decoding(tmp_path):
    write_classes(tmp_path)
    with pytest.raises(OSError, match=r"Lower model\.image_size"):
        load(tmp_path, (10**8, 10**8, 3))


def test_folder_of_classes_with_stray_files(tmp_path):
    write_classes(tmp_path, suffix=".PNG")
    write_classes(tmp_path / "2", IMAGES[:1], [".ipynb_checkpoints"])
    for stray in ".DS_Store", "README.txt", "2/._0.PNG", "2/Thumbs.db", "3/notes.txt":
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "empty").mkdir()
    data = load(tmp_path)
    assert_holds(data)
    assert data.preprocessing.classes == ("2", "3", "10")
    assert sorted(data.validation.targets) == [0, 1, 2]


def test_split_folders_share_their_class_numbers(tmp_path):
    write_classes(tmp_path / "Train", IMAGES[:5], LABELS[:5])
    write_classes(tmp_path / "val", IMAGES[5:], LABELS[5:])
    data = load(tmp_path)
    assert_holds(data)
    assert data.validation.targets.tolist() == [1]


def test_a_class_may_be_called_train(tmp_path):
    write_classes(tmp_path, labels=["train", "bus"] * 3)
    assert load(tmp_path).preprocessing.classes == ("bus", "train")


@pytest.mark.parametrize("keep", [0, 20, 60])
def test_a_corrupt_file_is_named(tmp_path, keep):
    write_classes(tmp_path)
    (path := tmp_path / "3" / "4.png").write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=re.escape(f"{path} cannot be read")):
        load(tmp_path)


def test_a_folder_is_never_held_in_memory(tmp_path):
    write_classes(tmp_path, np.repeat(IMAGES, 100, axis=0), np.repeat(LABELS, 100))
    tracemalloc.start()
    data = load(tmp_path, (256, 256, 3))
    data.training_batch(8, seed=0, step=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.training.inputs.nbytes / 4


@pytest.mark.parametrize("names", ["{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "EMNIST-digits-{}-{}-idx{}-ubyte.GZ"])
def test_idx_folder(tmp_path, names):
    for split, part in ("train", np.s_[:5]), ("t10k", np.s_[5:]):
        write_idx(tmp_path / names.format(split, "images", 3), IMAGES[part])
        write_idx(tmp_path / names.format(split, "labels", 1), LABELS[part])
    assert_holds(data := load(tmp_path))
    assert len(data.validation.targets) == 1
    (path := tmp_path / names.format("train", "images", 3)).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=re.escape(f"{path} is damaged")):
        load(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"X": IMAGES.reshape(6, -1) / 255, "y": LABELS[:, None].astype(float)},
        {"arr_0": IMAGES[:, None].astype(np.uint16) * 257, "arr_1": np.eye(11)[LABELS]},
        {"x_train": IMAGES[:5], "y_train": LABELS[:5], "x_test": IMAGES[5:], "y_test": LABELS[5:]},
        {"train_images": IMAGES[..., None].astype(float), "train_labels": LABELS.astype(str)},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    assert_holds(load(tmp_path / "a.npz"))


def test_rows_of_colour_pixels_need_their_order(tmp_path):
    np.savez(path := tmp_path / "a.npz", data=COLOUR.transpose(0, 3, 1, 2).reshape(6, -1), labels=LABELS)
    with pytest.raises(ValueError, match=r"Set data\.channels_first=true"):
        load(path, (6, 6, 3))
    assert_holds(load(path, (6, 6, 3), channels_first=True), COLOUR)


HEADER = ",".join(["Label", *(f"pixel{index}" for index in range(36))]) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        table(),
        HEADER + table(),
        ",".join(map(str, range(37))) + "\n" + table(),
        table(pixel=lambda value: f"{value / 255:.4f}", label=lambda name: f"{name:.1f}"),
        table(";", pixel=lambda value: f"{value / 255:.4f}".replace(".", ",")),
        re.sub(r"(?m)^(\w+),(.*)", r"\2,\1", HEADER + table()),
        table("\t"),
        table(" "),
        table(", ", pixel='"{}"'.format),
        "\ufeffDigits, scanned\r\n\r\n" + (HEADER + table()).replace("\n", ",\r\n,,,\r\n"),
    ],
)
def test_csv(tmp_path, text):
    (tmp_path / "a.CSV").write_bytes(text.encode())
    assert_holds(load(tmp_path / "a.CSV"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no images"),
        (table() + "3,1,2\n", "line 7, has 3 cells, but the first image has 37"),
        (table().replace(",", ",x", 1), "line 1, has a pixel that is no number"),
        (",".join(sorted(HEADER.strip().split(","))) + "\n" + table(), "the column pixel19 before pixel2"),
        (table() * 2 + "Total" + ",7" * 36, "the label 'Total' in one row only"),
        (table(label=lambda name: "cat" if name > 2 else "Cat"), "the labels 'cat' and 'Cat'"),
        (table(pixel=lambda value: str(value - 128)), "Give them unnormalised"),
        (table().replace(",", ",25", 1), "in 0–1 or 0–255"),
        (table(label=lambda name: f"1,{name}"), "37 pixel values in a row"),
        (table(label=lambda name: "0.5"), "has the label 0.5"),
        (table(label=lambda name: "cat"), "only the class 'cat'"),
    ],
)
def test_csv_mistakes_are_explained(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(tmp_path / "a.csv")


def test_batches_and_normalisation(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=COLOUR, y_train=LABELS, x_val=COLOUR[:5], y_val=LABELS[:5])
    data = load(tmp_path / "a.npz", (6, 6, 3))
    assert [batch.targets.tolist() for batch in data.validation_batches(3)] == [[2, 0, 0], [2, 1, IGNORED]]
    inputs = data.preprocessing.normalize(data.training_batch(6, seed=0, step=0).inputs)
    np.testing.assert_allclose([inputs.mean((0, 1, 2)), inputs.std((0, 1, 2))], [[0] * 3, [1] * 3], atol=1e-5)


def test_augmentation_reaches_every_flip_and_shift_and_no_other():
    images = np.zeros((400, 5, 8, 1), np.uint8)
    images[:, 2, 1] = 255
    split = Batch(images, np.zeros(400, int))
    data = ImageData(None, split, split, DataConfig(flip=True, shift=1))
    _, rows, columns, _ = data.training_batch(400, seed=0, step=0).inputs.nonzero()
    assert len(rows) == 400
    assert set(zip(rows, columns, strict=True)) == {(row, column) for row in (1, 2, 3) for column in (0, 1, 2, 5, 6, 7)}


def test_augmenting_equals_padding_cropping_and_mirroring():
    random, images = np.random.default_rng(0), COLOUR[:, :4]
    chosen, moves, mirrored = random.integers(6, size=99), random.integers(-3, 4, (99, 2)), random.random(99) < 0.5
    padded = np.pad(images, [(0, 0), (3, 3), (3, 3), (0, 0)])
    for image, index, (y, x), mirror in zip(
        augment(images, chosen, moves, mirrored), chosen, moves + 3, mirrored, strict=True
    ):
        np.testing.assert_array_equal(image[:, ::-1] if mirror else image, padded[index, y : y + 4, x : x + 6])


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("seg_train", "seg_test"), ("TrainSet", "val2017")])
def test_splits_with_longer_names_are_no_classes(tmp_path, names):
    write_classes(tmp_path / names[0], IMAGES[::2], LABELS[::2])
    write_classes(tmp_path / names[1], IMAGES[1::2], LABELS[1::2])
    assert_holds(data := load(tmp_path))
    assert sorted(map(np.ndarray.tobytes, data.validation.inputs)) == sorted(map(np.ndarray.tobytes, IMAGES[1::2]))


def test_classes_may_have_a_splits_word_in_their_names(tmp_path):
    write_classes(tmp_path, labels=(labels := ["train_station", "test_tube"] * 3))
    assert_holds(load(tmp_path), labels=labels)


def test_the_label_is_the_column_that_is_not_headed_like_the_pixels(tmp_path):
    rows = [[*(f"pixel{index}" for index in range(36)), "class_id"], *np.c_[IMAGES.reshape(6, -1), LABELS].tolist()]
    (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    assert_holds(load(tmp_path / "a.csv"))


def test_validation_images_inside_the_training_folder_are_not_trained_on(tmp_path):
    write_classes(tmp_path, IMAGES[:5], LABELS[:5])
    write_classes(tmp_path / "held", IMAGES[5:], LABELS[5:])
    assert_holds(load(tmp_path, validation_path=str(tmp_path / "held")))


@pytest.mark.parametrize("name", ["photos", "plain.npz"])
def test_the_training_images_cannot_validate_themselves(tmp_path, name):
    write_classes(tmp_path / "photos")
    np.savez(tmp_path / "plain.npz", images=IMAGES, labels=LABELS)
    (link := tmp_path / f"link-{name}").symlink_to(name)
    with pytest.raises(ValueError, match="must not overlap"):
        load(tmp_path / name, validation_path=str(link))


def test_a_file_with_splits_may_be_its_own_validation_path(tmp_path):
    np.savez(path := tmp_path / "a.npz", x_train=IMAGES[:5], y_train=LABELS[:5], x_test=IMAGES[5:], y_test=LABELS[5:])
    assert_holds(load(path, validation_path=str(path)))
