"""Casts that only the CPU provider makes: strings and the narrow types."""

import ml_dtypes
import numpy as np
import pytest

import gpu_ep
from tests.cases.case import Case, f32
from tests.support.backends import open_session
from tests.support.builder import element_type
from tests.support.oracle import assert_close


def cast(x, to, **options):
    return Case("Cast", x, opset=25, to=element_type(to), **options)


def run(case):
    model, feeds = case.build()
    return open_session(model, "cpu").run(None, feeds)


def texts(*values):
    return np.array(values, object)


STRINGS = [
    cast(f32(0, -1.5, 314.15926, 1e-7, 1e20, np.nan, np.inf, -np.inf), object),
    cast(np.array(0.1), object),
    cast(f32(), object),
    cast(np.array([True, False]), object),
    cast(np.array([2**62 + 1, -5]), object),
    cast(texts("9007199254740993.0", "-9007199254740993.7"), np.int64),
    cast(texts("1e-5", "+INF", "-inf", "NaN", "3.25"), np.float32),
    cast(texts("9007199254740993", "-2.7"), np.int64),
    cast(np.array("300", object), np.uint8),
    cast(texts("0", "2"), bool),
]


@pytest.mark.parametrize("case", STRINGS)
def test_strings_convert_as_in_onnxruntime(case):
    assert_close(run(case), case.expected(), 0)


def test_a_string_that_is_no_number_names_its_node():
    with pytest.raises(gpu_ep.InvalidArgument, match=r"Cast0.*'one'"):
        run(cast(texts("one"), np.float32))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2.0**-127, 2, 2, 4, 2.0**127, np.nan]),
        ({"round_mode": "down"}, [2.0**-127, 1, 1, 4, 2.0**127, np.nan]),
        ({"round_mode": "nearest", "saturate": 0}, [np.nan, 1, 2, 4, np.nan, np.nan]),
    ],
)
def test_powers_of_two_round_and_saturate_as_the_standard_says(options, expected):
    (y,) = run(cast(f32(0, 1.25, 1.5, 4, np.inf, np.nan), ml_dtypes.float8_e8m0fnu, **options))
    np.testing.assert_array_equal(y.astype(np.float64), expected)
