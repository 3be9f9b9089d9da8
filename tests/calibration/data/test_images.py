import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.inputs.problem import load_problem
from guard import GuardError
from guard.bundle import resize_crop
from support.graphs import linear_model, random_linear, save

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 5, 3), dtype=np.uint8)


def write(folder, names, rows=PIXELS):
    for name, row in zip(names, rows, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(row).save(folder / name)
    return folder


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["a.png", "b.PNG", "c.bmp"], None),
        (["cat/1.png", "cat/more/2.png", "dog/1.png"], [0, 0, 1]),
        (["10/a.png", "2/a.png", "2/b.png"], [10, 2, 2]),
        (["a.png", "cat/1.png", "dog/1.png"], None),
    ],
)
def test_rows_come_in_the_order_of_their_paths(tmp_path, names, labels):
    write(tmp_path, [*names, ".hidden/a.png", "._a.png"])
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "loop").symlink_to(tmp_path)
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.x[:], PIXELS[:3])
    assert labels == (None if dataset.labels is None else dataset.labels.tolist())


def test_every_kind_of_image_gives_the_same_pixels(tmp_path):
    grey = PIXELS[0, ..., 0]
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey).save(tmp_path / "grey.tif")
    turned = Image.fromarray(np.rot90(grey))
    turned.getexif()[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=turned.getexif())
    np.testing.assert_array_equal(
        load_dataset(tmp_path).x[:], np.tile(grey[..., None], (3, 1, 1, 1))
    )

    for mode in ("P", "RGBA"):
        Image.fromarray(grey).convert(mode).save(tmp_path / f"{mode}.png")
    np.testing.assert_array_equal(
        load_dataset(tmp_path).x[:], np.tile(grey[..., None], (5, 1, 1, 3))
    )


@pytest.mark.parametrize("fault", ["cut", "text", "size", "huge"])
def test_a_bad_image_is_named(tmp_path, monkeypatch, fault):
    write(tmp_path, ["a.png", "b.png"])
    if fault in ("size", "huge"):
        Image.new("RGB", (9, 9)).save(tmp_path / "b.png")
        monkeypatch.setattr(resize_crop, "MAX_PIXELS", 80 if fault == "huge" else 81)
    else:
        content = (tmp_path / "b.png").read_bytes()[:70] if fault == "cut" else b"<html>"
        (tmp_path / "b.png").write_bytes(content)
    cause = {"size": "is 9x9 pixels", "huge": "has over 80 pixels"}.get(fault, "save it again")
    with pytest.raises(GuardError, match=rf"b\.png \(row 1.*{cause}"):
        load_dataset(tmp_path)


def test_a_folder_gets_the_margins_of_its_array(guard, tmp_path):
    model = save(linear_model(*random_linear(3, features=60)), tmp_path)
    np.save(tmp_path / "x.npy", PIXELS)
    write(tmp_path / "x", [f"{number}.png" for number in range(6)])
    for name in ("x", "x.npy"):
        assert guard("margins", model, tmp_path / name, "-o", tmp_path / f"{name}.csv")[0] == 0
    header, *rows = (tmp_path / "x.npy.csv").read_text().splitlines()
    assert header == "prediction,margin"
    named = [f"{header},id", *(f"{row},{number}.png" for number, row in enumerate(rows))]
    assert (tmp_path / "x.csv").read_text().splitlines() == named


def test_other_files_are_told_of_and_other_images_stop_the_run(tmp_path, caplog):
    write(tmp_path, ["a.png", "__MACOSX/b.png"])
    for name in (".DS_Store", "Thumbs.db", "labels.txt"):
        (tmp_path / name).touch()
    assert load_dataset(tmp_path).ids.tolist() == ["a.png"]
    assert "1 files, such as 'labels.txt'" in caplog.text
    for name in ("upload", "c.HEIC"):
        (tmp_path / name).write_bytes((tmp_path / "a.png").read_bytes() * (name == "upload"))
        with pytest.raises(GuardError, match=f"not read, such as '{name}'"):
            load_dataset(tmp_path)
    assert load_dataset(tmp_path, None, Reading(accept=("other-images",))).accepted


@pytest.mark.parametrize(("mode", "taken"), [("RGB", (1, 4, 5)), ("P", (20,)), ("L", (3, 4, 5))])
def test_images_get_the_channels_that_the_model_takes(tmp_path, mode, taken):
    Image.fromarray(PIXELS[0, ..., 0]).convert(mode).save(tmp_path / "a.png")
    expected = np.repeat(PIXELS[:1, ..., :1], np.prod(taken) // 20, axis=3)
    np.testing.assert_array_equal(
        load_dataset(tmp_path, None, Reading(row_shape=taken)).x[:], expected
    )


def test_resizing_is_torchs_and_the_crop_is_central(tmp_path):
    photo = load_sample_image("china.jpg")[:300, :450]
    write(tmp_path, ["tall.png", "wide.png"], [photo.transpose(1, 0, 2), photo])
    tall, wide = load_dataset(tmp_path, None, Reading.of({"resize": 64, "crop": (48, 40)})).x[:]
    pixels = torch.tensor(photo).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(pixels, (64, 96), mode="bilinear", antialias=True)[0]
    np.testing.assert_allclose(wide, resized[:, 8:56, 28:68].permute(1, 2, 0), atol=1.01)
    np.testing.assert_allclose(tall, resized[:, 12:52, 24:72].permute(2, 1, 0), atol=1.01)
    with pytest.raises(GuardError, match=r"tall.png \(row 0\).*smaller than --crop"):
        load_dataset(tmp_path, None, Reading.of({"crop": 400}))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [("png", np.uint16), ("tif", np.uint16), ("tif", np.float32), ("tif", np.int16)],
)
def test_deep_images_keep_every_level(tmp_path, suffix, dtype, channels):
    pixels = np.random.default_rng(0).integers(900, 3200, (3, 4, 5, channels)).astype(dtype)
    for number, image in enumerate(pixels.squeeze()):
        path = tmp_path / f"{number}.{suffix}"
        if suffix == "png":
            path.write_bytes(imagecodecs.png_encode(image))
        else:
            tifffile.imwrite(path, image, photometric="rgb" if channels == 3 else "minisblack")
    expected = pixels / 65535 if dtype == np.uint16 else pixels
    np.testing.assert_allclose(load_dataset(tmp_path).x[:], expected, rtol=1e-6)


@pytest.mark.parametrize("kind", ["12 bits", "white is zero", "CMYK", "PPM", "10-bit PPM"])
def test_white_is_one_however_a_deep_image_stores_it(tmp_path, kind):
    white = {"12 bits": 4095, "10-bit PPM": 1023}.get(kind, 65535)
    levels = np.random.default_rng(0).integers(white + 1, size=(4, 5, 3)).astype(np.uint16)
    expected = levels / white
    if kind == "12 bits":
        tifffile.imwrite(tmp_path / "a.tif", levels, photometric="rgb", bitspersample=12)
    elif kind == "white is zero":
        tifffile.imwrite(tmp_path / "a.tif", white - levels[..., 0], photometric="miniswhite")
        expected = expected[..., :1]
    elif kind == "CMYK":
        inks = np.dstack([white - levels, np.full((4, 5), white // 3, np.uint16)])
        tifffile.imwrite(tmp_path / "a.tif", inks, photometric="separated")
        expected = expected * 2 / 3
    else:
        (tmp_path / "a.ppm").write_bytes(b"P6\n5 4\n%d\n" % white + levels.astype(">u2").tobytes())
    np.testing.assert_allclose(load_dataset(tmp_path).x[:][0], expected, atol=1e-5)


def test_a_deep_tiff_of_another_colour_space_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((4, 5, 3), np.uint16), photometric="cielab")
    with pytest.raises(GuardError, match="neither grey nor RGB"):
        load_dataset(tmp_path)


def folders_and_model(folder, trained_on):
    patterns = np.random.default_rng(0).choice([-1, 1], (len(trained_on), 60))
    for name, pattern in zip(trained_on, patterns, strict=True):
        rows = np.uint8([128 + size * pattern.reshape(4, 5, 3) for size in range(50, 58)])
        write(folder / "x", [f"{name}/{number}.png" for number in range(8)], rows)
    return save(linear_model(patterns.T / 1, -patterns.sum(1) / 2), folder), folder / "x"


@pytest.mark.parametrize("trained_on", [sorted(map(str, range(12))), list(map(str, range(12)))])
def test_numbered_folders_take_the_order_that_the_model_shows(tmp_path, trained_on):
    problem = load_problem(*folders_and_model(tmp_path, trained_on))
    folders = [name.partition("/")[0] for name in problem.dataset.ids]
    assert [trained_on[label] for label in problem.dataset.labels] == folders
    assert problem.accuracy == 1
    flips = load_problem(*folders_and_model(tmp_path, trained_on), flips="10:2").rule.flips
    assert flips == ((trained_on.index("10"), trained_on.index("2")),)


def test_folders_in_any_other_order_stop_the_run_with_the_one_that_fits(tmp_path):
    trained_on = ["ant", "bee", "dog", "cat", "eel", "fox"]
    files = folders_and_model(tmp_path, trained_on)
    with pytest.raises(GuardError, match=f"66.7% to 100.0%.*--class-names {','.join(trained_on)} "):
        load_problem(*files)
    assert load_problem(*files, class_names=trained_on).accuracy == 1
