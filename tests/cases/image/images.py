"""Padding, resizing, and the normalisations of channels."""

import numpy as np

from ..case import BFLOAT16, Case, Fixed, f32, integers, normal, uniform


def channels_last(op, *inputs, channels=8, pixels=(9, 11), launches=1, **options):
    """On a convolution's result, which is channels-last in memory, and must stay so. `launches` are the operator's."""
    case = {name: options.pop(name) for name in ("opset", "tolerance") if name in options}

    def build(g, x, *rest):
        image = g.Conv(g.Transpose(x, perm=[0, 3, 1, 2]), normal(channels, 4, 1, 1))
        y = getattr(g, op)(image, *rest, **options) if isinstance(op, str) else op(g, image, *rest)
        return [g.Transpose(each, perm=[0, 2, 3, 1]) for each in ([y] if isinstance(y, str) else y)]

    return Case(build, normal(2, *pixels, 4), *inputs, launches=1 + launches, **case)


def scaled(x, *scales, **options):
    return Case("Resize", x, None, Fixed(f32(*scales)), **options)


def sized(x, *sizes, roi=None, **options):
    return Case("Resize", x, roi and Fixed(f32(*roi)), None, list(sizes), **options)


def affine(channels, dtype="float32"):
    return Fixed(uniform(0.5, 2, channels, dtype=dtype)), Fixed(normal(channels, dtype=dtype))


def normalized(groups):
    def formula(x, scale, bias):
        rows = x.astype("f8").reshape(len(x), groups, -1)
        unit = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + np.float32(1e-5))
        y = unit.reshape(len(x), len(scale), -1) * scale.astype("f8")[:, None] + bias.astype("f8")[:, None]
        return y.reshape(x.shape).astype(x.dtype)

    return formula


def exported_group_norm(g, x, scale, bias):
    rows = g.InstanceNormalization(g.Reshape(x, [0, 4, -1]), np.ones(4, "f4"), np.zeros(4, "f4"))
    return g.Add(g.Mul(g.Reshape(rows, g.Shape(x)), scale), bias)


IMAGE = normal(2, 3, 13, 17)
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")

PADS = {
    "Pad": Case("Pad", normal(2, 3, 31, 37), [0, 1, 2, 3, 1, 0, 4, 5], 1.5, launches=1),
    "Pad-fed-value": Case("Pad", normal(5, 8, dtype="float16"), [1, 0, 2, 0], np.array(-3, "float16"), launches=1),
    "Pad-fed-wide-value": Case("Pad", integers(-9, 9, 5, 3), [1, 2, 2, 0], np.array(-(2**40))),
    "Pad-negative": Case("Pad", IMAGE, [0, -1, 2, -3, 0, 1, -4, 2], -1.0),
    "Pad-only-crops": Case("Pad", IMAGE, [0, -1, 0, -3, 0, 0, -4, 0]),
    "Pad-crops-everything": Case("Pad", normal(3), [-4, 3], 2.0, expect=lambda *_: f32(2, 2)),
    "Pad-axes": Case("Pad", IMAGE, [1, 2, 3, 0], None, [-1, 1]),
    "Pad-bool": Case("Pad", normal(7, 5) > 0, [1, 2, 0, 1], Fixed(np.array(True))),
    "Pad-bytes-in-pairs": Case("Pad", integers(-9, 9, 7, 6, dtype="int8"), [1, 0, 2, 0], Fixed(np.array(-2, "int8"))),
    **{f"Pad-{mode}": Case("Pad", IMAGE, [0, 0, 3, -2, 0, 2, 1, 5], mode=mode) for mode in ("edge", "reflect")},
    **{
        f"Pad-{mode}-beyond-the-axis": Case(
            "Pad", normal(1, 3), [2, 7, 1, 8], mode=mode, expect=lambda x, _, m=mode: np.pad(x, [(2, 1), (7, 8)], m)
        )
        for mode in ("reflect", "wrap")
    },
    "Pad-attributes": Case("Pad", IMAGE, pads=[0, 0, 1, 2, 0, 0, 3, 4], value=2.5, opset=10),
    "Pad-empty-input": Case("Pad", normal(0, 4), [1, 1, 2, 0], 3.0),
    "Pad-empty-result": Case("Pad", normal(0, 4), [0, 1, 0, 1], mode="edge"),
    "Pad-channels-last": channels_last("Pad", [0, 0, 1, 0, 0, 0, 0, 1], 0.5),
    "Pad-more-channels-last": channels_last("Pad", [0, 1, 1, 0, 0, 2, 0, 1], mode="reflect"),
    "CenterCropPad": Case("CenterCropPad", IMAGE, [2, 6, 8, 20]),
    "CenterCropPad-axes": Case("CenterCropPad", IMAGE, [10, 16], axes=[-1, 2]),
    "DepthToSpace": Case("DepthToSpace", normal(2, 18, 5, 7), blocksize=3, launches=1),
    "DepthToSpace-empty": Case("DepthToSpace", normal(0, 4, 5, 7), blocksize=2),
    "DepthToSpace-channels-last": channels_last("DepthToSpace", blocksize=2, mode="CRD"),
    "SpaceToDepth": Case("SpaceToDepth", normal(2, 3, 9, 12), blocksize=3, launches=1),
    "SpaceToDepth-channels-last": channels_last("SpaceToDepth", blocksize=2, pixels=(6, 10)),
}

RESIZES = {
    **{
        f"Resize-{mode}-{transform}": scaled(
            IMAGE, 1, 1, 1.7, 0.62, mode=mode, coordinate_transformation_mode=transform, launches=1
        )
        for mode in ("nearest", "linear", "cubic")
        for transform in TRANSFORMS
    },
    **{
        f"Resize-{rounding}": scaled(
            IMAGE, 1, 1, 4, 2, nearest_mode=rounding, coordinate_transformation_mode="asymmetric"
        )
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    },
    "Resize-tf_half_pixel_for_nn": Case(
        "Resize",
        IMAGE,
        Fixed(f32()),
        Fixed(f32()),
        [2, 3, 20, 9],
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        opset=11,
    ),
    "Resize-to-one-pixel": sized(IMAGE, 2, 3, 1, 5, mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
    **{
        f"Resize-{mode}-crop": sized(IMAGE, 2, 3, 9, 14, roi=[0, 0, 0.3, -0.2, 1, 1, 1.2, 0.9], mode=mode, **CROP)
        for mode in ("nearest", "linear", "cubic")
    },
    "Resize-exclude-outside": scaled(IMAGE, 1, 1, 2, 0.8, mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    "Resize-linear-antialias": sized(IMAGE, 2, 3, 5, 4, mode="linear", antialias=1),
    "Resize-cubic-antialias": sized(IMAGE, 2, 3, 4, 20, mode="cubic", antialias=1, exclude_outside=1),
    "Resize-not-larger": sized(IMAGE, 9, 9, axes=[3, 2], keep_aspect_ratio_policy="not_larger", mode="linear"),
    "Resize-not-smaller": sized(IMAGE, 9, 9, axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    "Resize-trilinear": scaled(normal(1, 2, 4, 5, 6), 1, 1, 2, 1.5, 0.5, mode="linear", launches=1),
    "Resize-four-axes": sized(
        np.indices((2, 2, 2, 2)).sum(0).astype("f8"),
        *[4] * 4,
        mode="linear",
        coordinate_transformation_mode="align_corners",
        expect=lambda *_: np.indices((4, 4, 4, 4)).sum(0) / 3,
    ),
    "Resize-rounds-integers": scaled(
        np.array([0, 7, 255], "u1"), 2, mode="linear", expect=lambda *_: np.array([0, 2, 5, 69, 193, 255], "u1")
    ),
    "Resize-inner-axes-stay": scaled(normal(2, 5, 7, 8, dtype="float16"), 1, 2, 3, 1, mode="linear", launches=1),
    "Resize-sizes-round-in-float32": Case(
        lambda g, x: [y := g.Resize(x, None, f32(0.7)), g.Add(y, normal(7))],
        normal(10),
        known=1,
        expect=lambda x: [y := x[[0, 2, 3, 4, 6, 7, 9]], y + normal(7)],
    ),
    "Resize-same-size": scaled(IMAGE, 1, 1, 1.05, 1, mode="linear"),
    "Resize-empty": scaled(normal(0, 3, 4, 4), 1, 1, 2, 2, mode="linear"),
    "Resize-10": Case("Resize", IMAGE, Fixed(f32(1, 1, 0.6, 1.5)), opset=10),
    "Upsample": Case("Upsample", IMAGE, Fixed(f32(1, 1, 2, 2.5)), mode="linear", opset=9),
    "Upsample-7": Case("Upsample", IMAGE, scales=[1.0, 2.0, 1.5, 3.0], opset=7),
    **{
        f"Resize-{mode}-channels-last": channels_last("Resize", None, Fixed(f32(1, 1, 2, 2)), mode=mode)
        for mode in ("nearest", "linear", "cubic")
    },
    "Resize-one-row-channels-last": channels_last("Resize", None, None, [2, 8, 3, 7], mode="linear", pixels=(1, 5)),
}

NORMS = {
    "InstanceNormalization": Case("InstanceNormalization", IMAGE, *affine(3), epsilon=0.01),
    "InstanceNormalization-long-rows": Case(
        "InstanceNormalization", normal(1, 2, 40_004) + 300, *affine(2), expect=normalized(2), tolerance=1e-4
    ),
    "InstanceNormalization-empty": Case("InstanceNormalization", normal(0, 3, 5), *affine(3), expect=lambda x, *_: x),
    "InstanceNormalization-channels-last": channels_last("InstanceNormalization", *affine(5), channels=5, launches=2),
    "InstanceNormalization-of-groups": channels_last(
        exported_group_norm, Fixed(normal(8, 1, 1)), Fixed(normal(8, 1, 1, seed=1)), launches=2
    ),
    "GroupNormalization": Case("GroupNormalization", normal(3, 6, 5, 8), *affine(6), num_groups=2),
    "GroupNormalization-18": Case(
        "GroupNormalization", normal(3, 6, 5), *affine(2), num_groups=2, opset=18, expect=normalized(2)
    ),
    "GroupNormalization-bfloat16": Case(
        "GroupNormalization", normal(3, 6, dtype=BFLOAT16), *affine(6, BFLOAT16), num_groups=2, expect=normalized(2)
    ),
    "GroupNormalization-channels-last": channels_last(
        "GroupNormalization", *affine(20), channels=20, pixels=(23, 25), num_groups=2, launches=2
    ),
    "LRN": Case("LRN", normal(2, 7, 6, 10), size=5, alpha=0.5, beta=0.6, bias=2.0),
    "LRN-even-size": Case(
        "LRN", f32(1, 2, 3)[None], size=2, alpha=2.0, beta=1.0, expect=lambda x: x / f32(1 + 5, 1 + 13, 1 + 9)
    ),
    "LRN-empty": Case("LRN", normal(0, 3, 2, 2), size=3, expect=lambda x: x),
    "LRN-channels-last": channels_last("LRN", size=3, alpha=0.5),
}

CASES = PADS | RESIZES | NORMS
