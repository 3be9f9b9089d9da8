import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.data import numpy_files
from calibration.data.dataset import load_dataset
from calibration.data.result_files import to_npz
from calibration.data.units import choose_preprocessing
from guard import GuardError

NHWC = np.random.default_rng(0).integers(256, size=(3, 4, 5, 3), dtype=np.uint8)
NCHW = NHWC.transpose(0, 3, 1, 2)
MEAN, STD = np.array([0.1, 0.2, 0.3]), np.array([0.5, 1, 2])
NORMALISED = (NHWC / 255 - MEAN) / STD


def prepare(data, model_shape, mean=0, std=1, bounds="auto"):
    return choose_preprocessing(load_dataset(data), model_shape, mean, std, bounds).prepare(data)


@pytest.mark.parametrize(
    ("data", "model_shape", "expected"),
    [
        (NHWC, (4, 5, 3), NORMALISED),
        (NCHW, (4, 5, 3), NORMALISED),
        (NHWC, (3, 4, 5), NORMALISED.transpose(0, 3, 1, 2)),
        (NHWC, (3, None, None), NORMALISED.transpose(0, 3, 1, 2)),
        (NHWC, (60,), NORMALISED.reshape(3, 60)),
        (NCHW, (60,), NORMALISED.transpose(0, 3, 1, 2).reshape(3, 60)),
        (NHWC.reshape(3, 60), (4, 5, 3), NORMALISED),
        ((NHWC / 255).astype(">f8"), (4, 5, 3), NORMALISED),
    ],
)
def test_layouts_are_matched(data, model_shape, expected):
    np.testing.assert_allclose(prepare(data, model_shape, MEAN, STD), expected, atol=1e-6)


@pytest.mark.parametrize("stored", [(4, 5), (4, 5, 1), (1, 4, 5), (20,)])
@pytest.mark.parametrize("taken", [(4, 5), (4, 5, 1), (1, 4, 5), (20,)])
def test_grey_images_fit_with_or_without_a_channel(stored, taken):
    grey = NHWC[..., 0]
    prepared = prepare(grey.reshape(3, *stored), taken)
    np.testing.assert_allclose(prepared, grey.reshape(3, *taken) / 255, atol=1e-7, strict=False)
    assert prepared.shape[1:] == taken


@pytest.mark.parametrize("taken", [(5, 4, 3), (3, 5, 4), (6, 10)])
def test_an_image_is_never_scrambled_to_fit(taken):
    with pytest.raises(GuardError, match=r"rows have shape \[4, 5, 3\]"):
        prepare(NHWC, taken)


def test_data_outside_the_bounds_is_refused_with_its_range():
    with pytest.raises(GuardError, match=r"spans \[-2.1, 2.6\].*--bounds"):
        prepare(np.array([[-2.1, 2.6]]), (2,), bounds=(0, 1))
    assert prepare(np.array([[-0.1, 0.1]]), (2,), bounds=(-0.1, 0.1)).shape == (1, 2)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_each_numpy_file_reads_alike_whatever_its_name(tmp_path, save):
    with (tmp_path / "DATA.NPZ").open("wb") as file:
        rows = np.asfortranarray(NHWC)
        save(file, rows) if save is np.save else save(file, x=rows, y=[[1.0], [0.0], [2.0]])
    dataset = load_dataset(tmp_path / "DATA.NPZ", limit=2)
    np.testing.assert_array_equal(dataset.x[:], NHWC[:2])
    assert save is np.save or dataset.labels.tolist() == [1, 0]


def test_the_row_with_nan_is_named_past_the_first_chunk():
    x = np.zeros((10_000, 2))
    x[9_876, 1] = np.nan
    with pytest.raises(GuardError, match="row 9876 "):
        load_dataset(x)
    assert len(load_dataset(x, limit=9_876)) == 9_876


def test_an_archive_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(numpy_files, "MAX_UNPACKED_BYTES", 1000)
    np.savez_compressed(tmp_path / "data.npz", x=np.zeros((100, 100)))
    with pytest.raises(GuardError, match="unpacks to more than"):
        load_dataset(tmp_path / "data.npz")


@given(position=st.integers(0, 500), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_archive_is_read_rightly_or_refused(tmp_path_factory, position, byte, cut):
    content = bytearray(to_npz({"x": NHWC}))
    position %= len(content)
    content[position : None if cut else position + 1] = [byte]
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(content)
    try:
        outcome = np.array_equal(load_dataset(path).x[:], NHWC)
    except GuardError as error:
        outcome = "damaged.npz" in str(error)
    assert outcome
