"""The image operators, as machine code, against OpenCV and SciPy."""

import numpy as np
import pytest

import rivloom
from support.texts import assert_close, compiled, saved

cv2 = pytest.importorskip("cv2")
ndimage = pytest.importorskip("scipy.ndimage")

BORDERS = {
    "constant": (cv2.BORDER_CONSTANT, "grid-constant"),
    "replicate": (cv2.BORDER_REPLICATE, "nearest"),
    "reflect": (cv2.BORDER_REFLECT, "reflect"),
    "reflect_101": (cv2.BORDER_REFLECT_101, "mirror"),
}


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(1).integers(0, 256, shape).astype(dtype)


def check(folder, name, image, expected, steps=None, constants=(), **attributes):
    (ours,) = compiled(folder, f"image.{name}", [image], [expected], constants, **attributes)
    assert_close(ours, expected, steps)


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(
    ("shape", "size", "anchor"),
    [
        ((13, 71), (3, 3), (1, 1)),
        ((9, 37, 3), (4, 7), (3, 0)),
        ((3, 2), (7, 5), (2, 4)),  # the kernel is larger than the image
        ((21, 341, 2), (9, 1), (0, 0)),  # in several blocks
        ((5, 47), (2, 29), (1, 9)),
        ((1, 5), (1, 1), (0, 0)),
    ],
)
def test_correlation_is_filter2d(tmp_path, shape, size, anchor, border):
    image, kernel = noise(*shape), np.random.default_rng(2).standard_normal(size, np.float32)
    expected = cv2.filter2D(
        image, cv2.CV_32F, kernel, anchor=anchor[::-1], borderType=BORDERS[border][0]
    )
    check(tmp_path, "Correlate", image, expected, constants=[kernel], anchor=anchor, border=border)


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-scalar", "asic61"])
def test_a_constant_border_takes_a_value_and_a_kernel_may_be_an_input(tmp_path, target):
    images, kernel = noise(2, 7, 19, 3, dtype="f4"), noise(3, 5, dtype="f4") - 100
    expected = ndimage.correlate(images, kernel[None, :, :, None], mode="constant", cval=7.5)
    settings = {"border": "constant", "value": 7.5, "target": target}
    inputs = [images, kernel]
    (ours,) = compiled(tmp_path, "image.Correlate", inputs, [expected], **settings)
    assert_close(ours, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((31, 47, 3), (13, 29)), ((7, 5), (23, 37)), ((1, 9, 4), (3, 1)), ((12, 70), (6, 35))],
)
def test_resize_is_opencvs(tmp_path, shape, size, mode, dtype):
    image, method = (
        noise(*shape, dtype=dtype),
        cv2.INTER_NEAREST if mode == "nearest" else cv2.INTER_LINEAR,
    )
    steps = 0 if mode == "nearest" else 1 if dtype is np.uint8 else None
    expected = cv2.resize(image, size[::-1], interpolation=method)
    check(tmp_path, "Resize", image, expected, steps, size=size, mode=mode)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("border", BORDERS)
def test_rotation_is_scipys(tmp_path, border, dtype):
    image = noise(15, 23, 3, dtype=dtype)
    turned = ndimage.rotate(
        image.astype(float), 31, reshape=False, order=1, mode=BORDERS[border][1], cval=9
    )
    expected, steps = (np.rint(turned), 1) if dtype is np.uint8 else (turned, 0.005)
    check(
        tmp_path, "Rotate", image, expected.astype(dtype), steps, angle=31, border=border, value=9
    )


def test_rotation_about_a_point_is_opencvs(tmp_path):
    image, matrix = noise(17, 13), cv2.getRotationMatrix2D((4, 11.5), -70, 1)
    expected = cv2.warpAffine(image, matrix, (13, 17), flags=cv2.INTER_NEAREST)
    check(tmp_path, "Rotate", image, expected, 0, angle=-70, center=[11.5, 4.0], mode="nearest")


@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-vector"])
def test_right_angles_lose_nothing(tmp_path, turns, target):
    image = noise(6, 11, 3)
    check(
        tmp_path,
        "Rotate",
        image,
        np.rot90(image, turns),
        0,
        angle=90 * turns,
        expand=1,
        target=target,
    )


def test_a_crop_is_in_the_middle_unless_it_has_an_origin(tmp_path):
    image = noise(9, 14, 3)
    check(tmp_path, "Crop", image, image[2:6, 4:9], 0, size=[4, 5])
    check(tmp_path, "Crop", image, image[5:, 9:], 0, size=[4, 5], origin=[5, 9])


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-vector"])
@pytest.mark.parametrize(
    ("source", "to", "shape", "code"),
    [
        ("bgr", "rgb", (5, 33, 3), "BGR2RGB"),
        ("rgba", "rgb", (5, 33, 4), "RGBA2RGB"),
        ("rgb", "gray", (5, 33, 3), "RGB2GRAY"),
        ("bgra", "gray", (5, 33, 4), "BGRA2GRAY"),
        ("gray", "bgr", (5, 33), "GRAY2BGR"),
        ("nv12", "rgb", (9, 34), "YUV2RGB_NV12"),
        ("nv21", "bgr", (9, 34), "YUV2BGR_NV21"),
        ("i420", "rgb", (9, 34), "YUV2RGB_I420"),
        ("nv12", "gray", (9, 34), "YUV2GRAY_NV12"),
        ("yuyv", "rgb", (5, 34, 2), "YUV2RGB_YUYV"),
        ("uyvy", "bgr", (5, 34, 2), "YUV2BGR_UYVY"),
    ],
)
def test_colours_are_opencvs(tmp_path, source, to, shape, code, target):
    image = noise(*shape)
    expected = cv2.cvtColor(image, getattr(cv2, f"COLOR_{code}"))
    check(tmp_path, "ConvertColor", image, expected, 1, source=source, to=to, target=target)


@pytest.mark.parametrize(
    ("shape", "target"),
    [((3, 3, 4, 3), "spacemit-k1"), ((2, 3, 4, 2), "spacemit-k1"), ((1, 16, 48, 3), "mcu-scalar")],
)
def test_there_may_be_as_many_images_or_blocks_as_channels(tmp_path, shape, target):
    images, kernel = noise(*shape), np.arange(9, dtype=np.float32).reshape(3, 3)
    expected = ndimage.correlate(
        images.astype(np.float32), kernel[None, ..., None], mode="constant"
    )
    (ours,) = compiled(
        tmp_path,
        "image.Correlate",
        [images],
        [expected],
        [kernel],
        target=target,
        border="constant",
    )
    assert_close(ours, expected)


def test_a_large_border_value_leaves_the_inside_exact(tmp_path):
    image, kernel = noise(9, 40, dtype=np.float32), np.ones((3, 3), np.float32)
    expected = ndimage.correlate(image, kernel, mode="constant", cval=1e8)
    (ours,) = compiled(
        tmp_path, "image.Correlate", [image], [expected], [kernel], border="constant", value=1e8
    )
    assert_close(ours, expected)
    assert np.array_equal(ours[1:-1, 1:-1], expected[1:-1, 1:-1])


def test_the_nearest_pixel_is_opencvs_between_two(tmp_path):
    image = noise(68, 72)
    expected = cv2.resize(image, (224, 96), interpolation=cv2.INTER_NEAREST)
    check(tmp_path, "Resize", image, expected, steps=0, size=(96, 224), mode="nearest")


def test_a_centred_crop_fits_every_size_from_its_own(tmp_path):
    text = "m (uint8[h, w] x) => (uint8[8, 8] y) { y = rivloom.image.Crop<size = [8, 8]>(x) }"
    program = rivloom.compile(saved(tmp_path, text), dims=dict.fromkeys("hw", rivloom.Range(8, 30)))
    for image in noise(8, 30), noise(29, 9):
        top, left = ((side - 8) // 2 for side in image.shape)
        ours = program.run({"x": image}, check=True).outputs["y"]
        assert np.array_equal(ours, image[top : top + 8, left : left + 8])


def test_full_range_is_jpegs(tmp_path):
    packed = noise(3, 10, 2)
    blue, red = (np.repeat(packed[:, at::2, 1], 2, 1) for at in (0, 1))
    expected = cv2.cvtColor(np.dstack([packed[..., 0], red, blue]), cv2.COLOR_YCrCb2RGB)
    check(tmp_path, "ConvertColor", packed, expected, 1, source="yuyv", full_range=1)


def test_normalization_is_opencvs_blob(tmp_path):
    image, mean, std = noise(7, 29, 3), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    blob = cv2.dnn.blobFromImage(image, 1 / 255, mean=[255 * each for each in mean])
    expected = (blob[0].transpose(1, 2, 0) / std).astype(np.float32)
    check(tmp_path, "Normalize", image, expected, mean=mean, std=std)


@pytest.mark.parametrize(
    ("name", "shape", "attributes", "message"),
    [
        ("Crop", (4, 4), {"size": [5, 2]}, "do not fit"),
        ("Crop", (4, 4), {"size": [2, 2], "origin": [3, 0]}, "do not fit"),
        ("Resize", (4,), {"size": [2, 2]}, r"an image is \[H, W\]"),
        ("Resize", (4, 4), {"size": [0, 2]}, "from 1 to"),
        ("Resize", (4, 4), {"size": [2.5, 2]}, "a list of ints"),
        ("Resize", (4, 4), {}, "'size' is missing"),
        ("Resize", (4, 4), {"size": [2, 2], "mode": "cubic"}, "'nearest', 'bilinear'"),
        ("Rotate", (4, 4), {"angel": 3}, "Did you mean 'angle'"),
        ("Rotate", (4, 4), {"angle": 3, "center": [1e9, 0]}, "too far"),
        ("ConvertColor", (5, 4), {"source": "nv12"}, "H and W even"),
        ("ConvertColor", (4, 4, 3), {"source": "rgba"}, "4 channel"),
        ("Normalize", (4, 4, 3), {"mean": [1, 2]}, "2 values"),
    ],
)
def test_mistakes_are_named(name, shape, attributes, message):
    with pytest.raises(rivloom.Error, match=message):
        getattr(rivloom.image, name)(noise(*shape), **attributes)
