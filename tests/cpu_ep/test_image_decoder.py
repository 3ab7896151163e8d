"""ImageDecoder, with Pillow and without."""

import sys

import numpy as np
import pytest

import gpu_ep
from tests.cases.case import Case, integers
from tests.support.backends import open_session

PIXELS = integers(0, 256, 2, 3, 3, dtype="uint8")
PPM = b"P6 3 2 255\n" + PIXELS.tobytes()


def decode(data, **attributes):
    model, feeds = Case("ImageDecoder", np.frombuffer(data, "uint8"), **attributes).build()
    return open_session(model, "cpu").run(None, feeds)[0]


def test_decodes_to_each_pixel_format():
    pytest.importorskip("PIL")
    np.testing.assert_array_equal(decode(PPM), PIXELS)
    np.testing.assert_array_equal(decode(PPM, pixel_format="BGR"), PIXELS[..., ::-1])
    np.testing.assert_allclose(decode(PPM, pixel_format="Grayscale"), PIXELS @ [[0.299], [0.587], [0.114]], atol=0.51)


@pytest.mark.parametrize("data", [b"no image", PPM[:-4]])
def test_what_cannot_be_decoded_is_empty(data):
    pytest.importorskip("PIL")
    assert decode(data).shape == (0, 0, 3)


def test_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(gpu_ep.NotImplemented, match="pip install pillow"):
        decode(PPM)
