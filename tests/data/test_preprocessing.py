import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from histotune.core.errors import InputError
from histotune.data.inference_inputs import read_inference_inputs
from histotune.data.options import Reading
from histotune.data.pixel_cache import stream_pixels
from histotune.data.transforms.preprocessing import preprocess_tile


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(20, 70), st.integers(20, 70), st.sampled_from(["RGB", "RGBA", "L", "P"]), st.floats(0.2, 2))
def test_single_tile_preprocessing_matches_source_preprocessing(tmp_path, width, height, mode, mpp):
    values = np.random.default_rng(width).integers(0, 256, (height, width, 4), np.uint8)
    image, file = Image.fromarray(values).convert(mode), tmp_path / f"{width}-{height}-{mode}.png"
    image.save(file)
    tiles, _ = read_inference_inputs(str(file), Reading(mpp=(repr(mpp),)), ["a", "b"])
    expected = next(stream_pixels(tiles, 32, 20.0))[0]
    arrays = [np.asarray(image), np.asarray(image).tolist()] if mode.startswith("RGB") else []
    for form in (file, str(file), Image.open(file), *arrays):
        assert np.array_equal(preprocess_tile(form, 32, 20.0, mpp), expected)


@pytest.mark.parametrize(
    ("tile", "mpp", "hint"),
    [
        (np.zeros((8, 8, 3)), None, "integers"),
        (np.zeros((8, 8, 3), np.uint16), None, "integers"),
        (np.full((8, 8, 3), 256), None, "0 to 255"),
        (np.zeros((3, 8, 8), np.uint8), None, "height, width, 3"),
        ("missing.png", None, "no such file"),
        (np.zeros((8, 8, 3), np.uint8), 0, "positive"),
        (np.zeros((8, 8, 3), np.uint8), 500, "check mpp"),
    ],
)
def test_invalid_tile_is_rejected(tile, mpp, hint):
    with pytest.raises(InputError, match=hint):
        preprocess_tile(tile, 32, 20.0, mpp)
