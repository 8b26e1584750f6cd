import base64
import io
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from tenuto import InvalidInput, NotFound
from tenuto.media import image as images
from tenuto.media import rgb
from tenuto.media.image import is_image, read_image, read_images

Y, X = np.mgrid[:32, :48]
PICTURE = np.stack([X * 5, Y * 8, 255 - X * 2 - Y * 4], -1).astype(np.uint8)
GREY = np.repeat(PICTURE[..., :1], 3, -1)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, format, **options)
    return file.getvalue()


def assert_near(pixels, wanted, tolerance=0):
    assert (pixels.dtype, pixels.shape) == (np.uint8, wanted.shape)
    assert np.abs(pixels.astype(int) - wanted).max() <= tolerance


def test_every_kind_of_source_gives_the_same_private_pixels(tmp_path):
    data = saved(PICTURE)
    (tmp_path / "no extension").write_bytes(data)
    for source in (
        data,
        bytearray(data),
        tmp_path / "no extension",
        "data:image/png;base64," + base64.encodebytes(data).decode(),
        "DATA:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        "data:image/png;base64," + base64.b64encode(data).decode().replace("+", "%2B"),
        Image.fromarray(PICTURE),
        PICTURE,
        PICTURE.astype(np.int64),
        PICTURE / 255,
        (PICTURE * np.uint16(257)).astype(">u2"),
        torch.from_numpy(PICTURE).permute(2, 0, 1) / 255,
    ):
        pixels = read_image(source)
        assert_near(pixels, PICTURE)
        assert pixels.flags.c_contiguous and not np.shares_memory(pixels, PICTURE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_says(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PICTURE, format, exif=exif)
    wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert wanted.shape[:2] == ((48, 32) if orientation > 4 else (32, 48))
    assert_near(read_image(data), wanted)
    assert_near(read_image(Image.open(io.BytesIO(data))), wanted)


def test_damaged_exif_is_ignored():
    assert_near(read_image(saved(PICTURE, exif=b"Exif\0\0nonsense")), PICTURE)


def test_transparency_shows_white():
    alpha = (X * 5).astype(np.uint8)
    for colour, wanted in ((PICTURE, PICTURE), (GREY[..., :1], GREY)):
        blend = wanted * (alpha[..., None] / 255) + (255 - alpha[..., None])
        assert_near(read_image(saved(np.dstack([colour, alpha]))), blend, 0.5)
    palette = Image.fromarray((X > 23).astype(np.uint8), "P")
    palette.putpalette([0, 0, 0, 200, 0, 0])
    wanted = np.where(X[..., None] > 23, [200, 0, 0], 255)
    for format in ("PNG", "GIF"):
        assert_near(read_image(saved(palette, format, transparency=0)), wanted)
    deep = np.where(X > 23, 257 * 9, 1000).astype(np.uint16)
    assert_near(read_image(saved(deep, transparency=1000)), np.where(wanted < 255, 9, 255))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_grey_of_8_and_16_bits_keeps_its_shades(format):
    assert_near(read_image(saved(GREY[..., 0], format)), GREY)
    assert_near(read_image(saved(GREY[..., 0] * np.uint16(257), format)), GREY)


def test_other_colour_models_and_formats():
    picture = Image.fromarray(PICTURE)
    assert_near(read_image(saved(picture.convert("CMYK"), "JPEG", quality=95)), PICTURE, 4)
    assert_near(read_image(saved(picture.convert("CMYK"), "TIFF")), PICTURE)
    assert_near(read_image(saved(picture, "BMP")), PICTURE)
    assert_near(read_image(saved(picture, "AVIF", quality=100)), PICTURE, 10)
    assert_near(read_image(picture.convert("YCbCr")), PICTURE, 3)
    assert_near(read_image(saved(X > 9)), np.dstack([X > 9] * 3) * 255)
    assert_near(read_image(saved(GREY[..., 0] / np.float32(255), "TIFF")), GREY)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_truncated_image_is_refused(format):
    data = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), format)
    for size in (0, 9, len(data) // 2):
        with pytest.raises(InvalidInput, match="cut short"):
            read_image(data[:size])


@pytest.mark.parametrize("side", [9000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(PICTURE))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert is_image(data)
    for source in (data, np.broadcast_to(np.uint8(0), (side, side))):
        with pytest.raises(InvalidInput, match="80,000,000 pixels"):
            read_image(source)


def test_a_long_thin_picture_is_refused():
    with pytest.raises(InvalidInput, match="65,535 to a side"):
        read_image(saved(Image.new("1", (70_000, 1))))


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_large_picture_is_shrunk_strip_by_strip(format, monkeypatch):
    monkeypatch.setattr(rgb, "KEPT_PIXELS", 32 * 48)
    monkeypatch.setattr(rgb, "_STRIP_PIXELS", 2000)
    large = PICTURE.repeat(4, 0).repeat(4, 1)
    assert_near(read_image(saved(large, format, quality=98)), PICTURE, 5 * (format == "JPEG"))


def test_a_phones_largest_photo_is_decoded_at_a_quarter_of_its_size():
    pixels = read_image(saved(Image.new("L", (12_000, 9_000), 90), "JPEG"))
    assert pixels.shape == (2250, 3000, 3) and pixels[5, 5, 0] == 90


def test_escapes_in_a_data_url_take_no_memory_each():
    url = "data:image/png," + "".join(f"%{byte:02x}" for byte in saved(PICTURE)) + "%41" * 10**6
    tracemalloc.start()
    try:
        assert_near(read_image(url), PICTURE)
        assert tracemalloc.get_traced_memory()[1] < 10 * len(url)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(progressive):
    data = saved(PICTURE, "JPEG", progressive=progressive)
    assert_near(read_image(data[:-2]), read_image(data))
    with pytest.raises(InvalidInput, match="cut short"):
        read_image(data[:-12])


def test_heic_is_read():
    read_image(saved(PICTURE))  # Registers the format.
    assert_near(read_image(saved(PICTURE, "HEIF", quality=95)), PICTURE, 12)


def test_white_lettering_shows_on_grey():
    alpha = np.where(X % 8, 0, 255).astype(np.uint8)
    pixels = read_image(saved(np.dstack([np.full_like(PICTURE, 255), alpha])))
    assert_near(pixels, np.dstack([np.where(alpha, 255, 128)] * 3))


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    opaque = np.dstack([PICTURE, np.full_like(X, 255, np.uint8)])
    for picture in (PICTURE, opaque):
        assert_near(read_image(saved(picture, icc_profile=swapped)), PICTURE[..., ::-1], 1)
    assert_near(read_image(saved(PICTURE, icc_profile=b"nonsense")), PICTURE)
    assert_near(read_image(saved(GREY[..., 0], icc_profile=swapped)), GREY)


def test_an_hdr_picture_is_tone_mapped():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, 16, 0, 1]))
    paper = np.full((8, 8, 3), 148, np.uint8)  # 203 nits
    assert_near(read_image(saved(paper, pnginfo=chunks)), np.full_like(paper, 225), 1)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_a_frame_a_second(format):
    first, *rest = (Image.new("RGB", (16, 16), (20 * n,) * 3) for n in range(7))
    data = saved(first, format, save_all=True, append_images=rest, duration=400, lossless=True)
    assert [pixels[0, 0, 0] // 20 for pixels in read_images(data)] == [0, 3, 5]


def test_too_many_bytes_are_refused(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.write(saved(PICTURE))
        file.truncate(images.MAX_BYTES + 1)
    with pytest.raises(InvalidInput, match=r"huge\.png.*256 MiB"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (__file__, "not a data URL"),
        ("data:image/png;base64,@@@@", "base64"),
        ("data:image/png;base64,\ud800", "base64"),
        (Path(__file__), "not JPEG"),
        (Path(__file__).parent, "cannot read"),
        (np.zeros((2, 8, 8, 3), np.uint8), "as a list"),
        (np.zeros((0, 8, 3), np.uint8), "height"),
        (np.full((8, 8), np.nan), "from 0 to 1"),
        (np.full((8, 8), 200.0), "from 0 to 1"),
        (np.full((8, 8), "a"), "uint8"),
        (None, "NoneType"),
    ],
)
def test_what_is_not_an_image_is_refused(source, message):
    with pytest.raises(InvalidInput, match=message):
        read_image(source)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(NotFound, match=r"gone\.jpg"):
        read_image(tmp_path / "gone.jpg")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 999), st.binary(max_size=3))
def test_a_damaged_image_is_read_or_refused(format, offset, damage):
    data = bytearray(saved(PICTURE, format))
    offset %= len(data)
    data[offset : offset + len(damage)] = damage
    try:
        pixels = read_image(data)
    except InvalidInput as error:
        assert "the image" in str(error)
    else:
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)
