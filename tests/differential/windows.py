"""Cases of convolutions, pools and Resize."""

import numpy as np

from tests.differential.case import exclude


def _geometry(c, operator):
    """Spatial sizes, and the attributes of a window that fits them."""
    rank = c.pick(1, 1, 2, 2, 2, 3)
    kernel = c.several(rank, 1, 2 if rank == 3 else 4)
    dilations = c.maybe(c.several(rank, 1, 3), 0.4) if "dilations" in c.schema(operator).attributes else None
    auto_pad = c.pick(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    most = [taps - 1 if "Pool" in operator else 3 for taps in kernel]
    pads = c.maybe([c.between(0, n) for n in most * 2], 0.7) if auto_pad in (None, "NOTSET") else None
    spans = (np.array(kernel) - 1) * (dilations or 1) + 1
    padding = np.reshape(pads or [0] * 2 * rank, (2, rank)).sum(0)
    least = np.ones(rank, int) if "SAME" in str(auto_pad) else np.maximum(spans - padding, 1)
    attributes = {"kernel_shape": kernel, "dilations": dilations, "auto_pad": auto_pad, "pads": pads}
    return (least + c.several(rank, 0, 4)).tolist(), {
        **attributes,
        "strides": c.maybe(c.several(rank, 1, 3), 0.7),
    }


def _batch(c):
    return c.pick(0, *[1, 2] * 10)


def conv(c):
    space, window = _geometry(c, "Conv")
    dtype, group, (inputs, outputs) = c.dtype("Conv"), c.pick(1, 1, 2, 3), c.several(2, 1, 3)
    x = c.spoiled(c.values([_batch(c), group * inputs, *space], dtype))
    w = c.values([group * outputs, inputs, *window["kernel_shape"]], dtype)
    window["kernel_shape"] = c.maybe(window["kernel_shape"])
    c.node("Conv", x, w, c.maybe(c.values([group * outputs], dtype)), group=group, **window)
    c.sums_products()


def conv_integer(c):
    space, window = _geometry(c, "ConvInteger")
    group, (inputs, outputs) = c.pick(1, 1, 2), c.several(2, 1, 3)
    x = c.values([c.between(1, 2), group * inputs, *space], "uint8", 255)
    w = c.values([group * outputs, inputs, *window["kernel_shape"]], c.pick("uint8", "int8"), 127)
    zeros = (c.maybe(c.values((), operand.dtype, 127)) for operand in (x, w))
    c.node("ConvInteger", x, w, *zeros, group=group, **window)


def conv_transpose(c):
    space, window = _geometry(c, "ConvTranspose")
    space = c.several(len(space), 1, 4)
    dtype, group, (inputs, outputs) = c.dtype("ConvTranspose"), c.pick(1, 1, 2), c.several(2, 1, 3)
    x = c.spoiled(c.values([_batch(c), group * inputs, *space], dtype))
    w = c.values([group * inputs, outputs, *window["kernel_shape"]], dtype)
    strides = np.array(window["strides"] or [1] * len(space))
    extra = c.maybe([c.between(0, stride - 1) for stride in strides])
    spans = (np.array(window["kernel_shape"]) - 1) * (window["dilations"] or 1) + 1
    whole = (np.array(space) - 1) * strides + spans + (extra or 0)
    if c.chance(0.25):
        window |= {"pads": None, "output_shape": [c.between(max(n - 3, 1), n) for n in whole]}
    cropped = np.reshape(window["pads"] or [0] * 2 * len(space), (2, -1)).sum(0)
    exclude(any(whole <= cropped), "nothing remains")
    is_same = "SAME" in str(window["auto_pad"]) and "output_shape" not in window
    exclude(is_same and any(whole < space * strides), "ONNX Runtime stops short of size * stride")
    bias = c.maybe(c.values([group * outputs], dtype))
    c.node("ConvTranspose", x, w, bias, group=group, output_padding=extra, **window)
    c.sums_products()


def pool(c):
    name = c.pick("MaxPool", "AveragePool", "AveragePool", "LpPool", "MaxPool")
    space, window = _geometry(c, name)
    x = c.values([_batch(c), c.between(1, 3), *space], c.dtype(name))
    x = c.with_nan_as_extreme(x, True) if name == "MaxPool" else c.spoiled(x, (np.nan, np.inf, -9999))
    options = {"ceil_mode": c.flag(), "count_include_pad": c.flag(), "storage_order": c.flag()}
    is_dilated = max(window["dilations"] or [1]) > 1
    exclude(is_dilated and "SAME" in str(window["auto_pad"]), "ONNX Runtime pads for the undilated window")
    exclude(options["ceil_mode"] and window["auto_pad"] == "VALID", "ONNX Runtime lets a window overhang")
    unread = (np.array(space) - 1) % (window["strides"] or 1) + 1 - window["kernel_shape"]
    exclude("SAME" in str(window["auto_pad"]) and max(unread) > 1, "ONNX Runtime pads by a negative amount")
    exclude(name == "MaxPool" and _skips_the_input(space, window), "ONNX Runtime's empty maximum is finite")
    outputs = c.between(1, c.schema(name).max_output)
    c.node(name, x, outputs=outputs, p=c.maybe(c.between(1, 3)), **options, **window)


def _skips_the_input(space, window):
    """Whether a dilated window that starts in the padding steps over a whole axis."""
    pads, strides, dilations = (window[key] or [1] * len(space) for key in ("pads", "strides", "dilations"))
    return window["pads"] is not None and any(
        start % dilation >= size
        for size, pad, stride, dilation in zip(space, pads[: len(space)], strides, dilations, strict=True)
        for start in range(-pad, 0, stride)
    )


def global_pool(c):
    name = c.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    x = c.values([_batch(c), *c.shape(2, 4, empty=0)], c.dtype(name))
    x = c.with_nan_as_extreme(x, True) if name == "GlobalMaxPool" else c.spoiled(x, [np.nan])
    c.node(name, x, p=c.maybe(c.between(1, 3)))


def max_unpool(c):
    kernel = c.several(c.between(1, 2), 1, 3)
    x = c.values([*c.several(2, 1, 2), *(n * c.between(1, 3) for n in kernel)])
    pooled = c.node("MaxPool", x, outputs=2, kernel_shape=kernel, strides=kernel)
    c.node("MaxUnpool", *pooled, c.sizes(c.maybe(x.shape)), kernel_shape=kernel, strides=kernel)


_SCALES = (0.5, 0.6, 0.75, 1, 1.25, 1.5, 1.7, 2, 2, 3)


def _exclude_kept_sizes(mode, sizes, scales, antialias, rounding=0):
    kept = np.floor(sizes * np.array(scales) + rounding) == sizes
    is_copied = (antialias or kept.all()) and (kept & (np.array(scales) != 1)).any()
    exclude(mode == "cubic" and is_copied, "ONNX Runtime copies what keeps its size, even in cubic mode")


def _exclude_whole_coordinates(sizes, scales, rounding):
    """For `half_pixel_symmetric`. If float32 cannot hold the scale, a whole coordinate is a bit off."""
    for size, scale in zip(sizes, np.broadcast_to(scales, len(sizes)).tolist(), strict=True):
        length = int(size * scale + rounding)
        coordinates = (size - 1) / 2 + (np.arange(length) - (length - 1) / 2) / scale
        is_whole = (abs(coordinates - coordinates.round()) < 1e-5).any()
        exclude(is_whole and scale * 64 % 1 != 0, "ONNX Runtime rounds this coordinate's last bit otherwise")


def upsample(c):
    """The forms before opset 11."""
    exclude(c.opset > 10, "later opsets have the full Resize")
    name = "Resize" if c.opset == 10 else "Upsample"
    x = c.values([*c.several(2, 1, 2), *c.several(2, 2, 6)])
    scales = [1.0, 1.0, *(float(c.pick(*_SCALES[0 if name == "Resize" else 3 :])) for _ in range(2))]
    operand = c.sizes(scales, "float32") if c.opset >= 9 else None
    c.node(name, x, operand, scales=scales, mode=c.pick(None, "nearest", "linear"))


def resize(c):
    exclude(c.opset < 11, "earlier opsets have no coordinate modes")
    mode = c.pick("nearest", "linear", "cubic")
    count = c.pick(*{"nearest": (1, 2, 3), "linear": (2, 2, 3), "cubic": (2,)}[mode])
    shape = [*c.several(c.pick(0, 2, 2), 1, 2), *c.several(count, 1, 7)]
    x = c.values(shape, c.pick("float32", "uint8", "int32") if mode == "nearest" else "float32")
    x = c.spoiled(x, [np.nan])
    c.may_skip_nan = mode != "nearest" and np.isnan(x).any()
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transforms += ["half_pixel_symmetric"] * (c.opset >= 19) + ["tf_half_pixel_for_nn"] * (c.opset < 13)
    transform = c.pick(None, *transforms)
    axes = c.maybe((len(shape) - 1 - c.rng.permutation(count)).tolist()) if c.opset >= 18 else None
    listed = [(axis, axis >= len(shape) - count) for axis in axes or range(len(shape))]
    absent = None if c.opset >= 13 else c.operand(np.zeros(0, np.float32), constant=True)
    roi = scales = absent
    sizes = policy = None
    if transform == "tf_crop_and_resize":
        starts, ends = ((-0.25, 0, 0.125, 0.5), (0.625, 0.75, 1, 1.5))
        roi = [c.pick(*starts) if moves else 0 for _, moves in listed]
        roi = c.sizes(roi + [c.pick(*ends) if moves else 1 for _, moves in listed], "float32")
    old = np.array([shape[axis] for axis, _ in listed])
    antialias = c.maybe(1, 0.3) if mode != "nearest" and c.opset >= 18 else None
    if c.chance():
        exclude(transform == "tf_crop_and_resize", "ONNX Runtime leaves the region out of the new size")
        factors = np.array([c.pick(*_SCALES) if moves else 1 for _, moves in listed], np.float32)
        _exclude_kept_sizes(mode, old, factors, antialias)
        scales = c.sizes(factors, "float32")
    else:
        new = [c.between(1, 9) if moves else shape[axis] for axis, moves in listed]
        sizes, policy = c.sizes(new), c.pick(None, "not_larger", "not_smaller") if axes else None
        factors = new / old
        if policy:
            factors = (min if policy == "not_larger" else max)(factors)
            _exclude_kept_sizes(mode, old, factors, antialias, 0.5)
        is_kept = (np.floor(old * factors + 0.5) == old)[[moves for _, moves in listed]].any()
        exclude(
            transform == "tf_crop_and_resize" and is_kept, "ONNX Runtime crops no axis that keeps its size"
        )
    nearest_mode = c.pick(None, "round_prefer_ceil", "floor", "ceil")
    if mode == "nearest" and transform == "half_pixel_symmetric" and nearest_mode in ("floor", "ceil"):
        _exclude_whole_coordinates(old, factors, 0.5 if sizes else 0)
    c.node(
        "Resize",
        *(x, roi, scales, sizes),
        mode=mode,
        axes=axes,
        antialias=antialias,
        keep_aspect_ratio_policy=policy,
        coordinate_transformation_mode=transform,
        nearest_mode=nearest_mode,
        cubic_coeff_a=c.maybe(-0.5),
        exclude_outside=c.flag() if mode == "cubic" else None,
        extrapolation_value=c.maybe(7.0),
    )


def grid_sample(c):
    batch, modes = c.between(1, 2), ("linear", "cubic") if c.opset >= 20 else ("bilinear", "bicubic")
    x = c.values([batch, *c.several(3, 1, 4)])
    grid = c.rng.uniform(-1.6, 1.6, [batch, *c.several(2, 1, 3), 2]).astype(np.float32)
    padding = c.pick(None, "border", "reflection")
    c.node(
        "GridSample", x, grid, mode=c.pick("nearest", *modes), padding_mode=padding, align_corners=c.flag()
    )


FAMILIES = {
    "convolutions": (conv, conv, conv_transpose, conv_transpose, conv_transpose, conv_integer),
    "pools": (*[pool] * 6, global_pool, max_unpool),
    "resampling": (*[resize] * 8, upsample, grid_sample),
}
