"""Cases for operators that read an image between its pixels."""

import numpy as np
from graphs import MICROSOFT

from rule_cases.case import Case, Const, ints, normal, random
from rule_cases.vision import RANKED, distinct

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric"),
)


def _floats(*values):
    return Const(np.array(values, np.float32))


def _resize(shape, *, roi=None, scales=None, sizes=None, **attributes):
    inputs = [normal(*shape), roi and _floats(*roi), scales and _floats(*scales)]
    inputs += [Const(ints(*sizes))] if sizes else []
    note = f"{scales or sizes} {','.join(map(str, attributes.values()))}"
    declarations = RANKED if "axes" in attributes else (*RANKED, "unknown")
    return Case("Resize", inputs, attributes, note=note, declarations=declarations)


RESIZES = [
    *(
        _resize((1, 2, 3, 5), scales=(1, 1, 1.7, 0.7), mode=mode, coordinate_transformation_mode=to)
        for mode in ("linear", "nearest", "cubic")
        for to in _COORDINATES
    ),
    *(
        _resize((2, 1, 6, 5), sizes=(2, 1, 3, 4), mode=mode, antialias=antialias)
        for mode in ("linear", "cubic")
        for antialias in (0, 1)
    ),
    *(
        _resize((1, 2, 5, 4), sizes=(3, 6), axes=[3, 2], mode=mode, keep_aspect_ratio_policy=policy)
        for mode in ("linear", "nearest")
        for policy in ("not_larger", "not_smaller")
    ),
    *(
        _resize(
            (1, 1, 4, 5),
            roi=(0, 0, 0.2, -0.1, 1, 1, 1.3, 0.8),
            sizes=(1, 1, 5, 3),
            mode=mode,
            coordinate_transformation_mode="tf_crop_and_resize",
            extrapolation_value=2.0,
        )
        for mode in ("linear", "nearest")
    ),
    Case(
        "Resize",
        [normal(2, 2, 3, 2), None, None, ints(2, 2, 4, 5)],
        {"mode": "linear"},
        note="sizes given at run time",
        declarations=("static",),
    ),
    _resize((1, 1, 4, 3), scales=(1, 1, 1.1, 2), mode="linear"),
    _resize((1, 1, 4, 3), scales=(1, 1, 1.1, 1.1), mode="linear"),
    _resize((1, 1, 4, 4), scales=(1, 1, 2, 0.8), mode="cubic", exclude_outside=1),
    _resize((1, 2, 3, 3), scales=(1, 1, 2, 2), nearest_mode="ceil"),
    _resize((2, 2, 4), scales=(1, 1, 2.5), mode="linear"),
    _resize((1, 3, 4, 2), scales=(1, 2, 1.5, 1), mode="linear"),
    _resize((1, 2, 2, 3, 2), scales=(1, 1, 2, 0.7, 1.5), mode="linear"),
]


def _between_pixels(low, high, *shape):
    """Positions that a step of the differences carries over no pixel and no midpoint."""
    return random.integers(low, high, shape) + random.choice([0.24, 0.26, 0.74, 0.76], shape)


def _grid_sample(extent, points, operator="GridSample", **attributes):
    aligned = attributes.get("align_corners", 0)
    lengths = np.array(extent[::-1])
    pixels = _between_pixels(-4, 7, 2, *points, len(extent))
    grid = 2 * pixels / (lengths - 1) - 1 if aligned else (2 * pixels + 1) / lengths - 1
    inputs = [normal(2, 2, *extent), grid.astype(np.float32)]
    return Case(operator, inputs, attributes, declarations=RANKED)


GRID_SAMPLES = [
    *(
        _grid_sample((4, 5), (3, 4), mode=mode, padding_mode=padding, align_corners=aligned)
        for mode in ("linear", "nearest", "cubic")
        for padding in ("border", "zeros", "reflection")
        for aligned in (0, 1)
    ),
    _grid_sample((2, 3, 4), (2, 1, 3), padding_mode="reflection"),
    _grid_sample((4, 3), (3, 3), f"{MICROSOFT}.GridSample", mode="bilinear", padding_mode="border"),
]

_BOXES = Const(np.array([[0.6, 1.1, 7.3, 5.2], [2.2, -3.1, 3.1, 9.7], [5, 3, 15, 8]], np.float32))

REGIONS = [
    *(
        Case(
            "RoiAlign",
            [normal(2, 2, 4, 5), _BOXES, ints(1, 0, 1)],
            {
                "output_height": 2,
                "output_width": 3,
                "spatial_scale": 0.5,
                "sampling_ratio": ratio,
                "coordinate_transformation_mode": to,
            },
            opset=21,
        )
        for ratio in (0, 2)
        for to in ("half_pixel", "output_half_pixel")
    ),
    Case(
        "RoiAlign",
        [10 * distinct(2, 1, 4, 5), _BOXES, ints(1, 0, 1)],
        {"mode": "max", "output_height": 2, "spatial_scale": 0.5},
        opset=21,
    ),
    Case(
        "MaxRoiPool",
        [distinct(2, 2, 4, 5), Const(np.hstack([[[1], [0], [1]], _BOXES.array], dtype=np.float32))],
        {"pooled_shape": [2, 3], "spatial_scale": 0.5},
        opset=21,
    ),
]


def _offsets(*shape):
    return _between_pixels(-2, 2, *shape).astype(np.float32)


DEFORMED = [
    Case("DeformConv", [normal(1, 2, 3, 4), normal(2, 2, 2, 2), _offsets(1, 8, 2, 3)]),
    Case(
        "DeformConv",
        [
            normal(2, 4, 3, 4),
            normal(2, 2, 1, 2),
            _offsets(2, 8, 2, 3),
            normal(2),
            normal(2, 4, 2, 3),
        ],
        {
            "group": 2,
            "offset_group": 2,
            "strides": [2, 1],
            "dilations": [1, 2],
            "pads": [1, 0, 0, 1],
        },
    ),
]

CASES = [*RESIZES, *GRID_SAMPLES, *REGIONS, *DEFORMED]
