"""Each ordinary form of a picture gives the tensor of its clean twin."""

import io
import os
import struct
import zipfile
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from common.errors import Refusal
from common.pictures.data.decoding import decode
from common.pictures.data.settings import PictureSettings
from tests.support.pictures import load, write_classes

RNG = np.random.default_rng(0)
# Few enough colours for a palette.
COLOUR = RNG.integers(256, size=(200, 3), dtype=np.uint8)[RNG.integers(200, size=(40, 56))]
GREY = COLOUR[..., 0]
SMOOTH = np.array(Image.fromarray(COLOUR[:2, :3]).resize((96, 64), Image.Resampling.BICUBIC))
T = Image.Transpose


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(
        file, kind, **options
    )
    return file.getvalue()


def pixels(raw, **settings):
    return decode(raw, PictureSettings(**settings), 3).pixels.astype(int)


def oriented(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def colour(mode):
    return Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)


def swapped_profile():
    """sRGB under another name, with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize(
    "raw",
    [
        *(saved(COLOUR, kind) for kind in ("BMP", "TIFF", "PPM", "TGA", "JPEG2000", "PCX")),
        saved(COLOUR, "WEBP", lossless=True),
        saved(COLOUR, "TIFF", compression="tiff_lzw"),
        saved(colour("RGBA")),
        saved(colour("P")),
        saved(colour("P"), "GIF", save_all=True, append_images=[Image.new("P", (56, 40))]),
        saved(colour("CMYK"), "TIFF"),
        saved(
            COLOUR, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        ),
        saved(COLOUR, icc_profile=b"a damaged profile"),
        saved(COLOUR, exif=b"Exif\0\0damaged"),
        saved(COLOUR) + b"bytes after the end",
    ],
    ids=lambda raw: "",
)
def test_every_colour_form_comes_out_as_a_viewer_shows_it(raw):
    assert (pixels(raw) == pixels(saved(COLOUR))).all()


@pytest.mark.parametrize(
    "raw",
    [
        *(saved(GREY.astype(np.uint16) * 257, kind) for kind in ("PNG", "TIFF", "PPM")),
        saved((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        saved(GREY.astype(np.int32) * 257, "TIFF"),
        saved(GREY.astype(np.float32) / 255, "TIFF"),
        saved(GREY.astype(np.float32), "TIFF"),
        saved(Image.fromarray(GREY).convert("LA")),
        saved(GREY, "GIF"),
    ],
    ids=lambda raw: "",
)
def test_grey_forms(raw, tmp_path):
    (tmp_path / "a.png").write_bytes(raw)
    assert (load(tmp_path).pixels == pixels(saved(GREY))[None, :1]).all()
    assert load(tmp_path).facts["channels"] == 1


def test_deep_pictures_that_come_out_black_or_have_no_white_are_reported(tmp_path):
    (tmp_path / "twelve-bits.png").write_bytes(saved(GREY.astype(np.uint16) * 16))
    assert "1 pictures are nearly black" in load(tmp_path).inventory.warnings[0]
    (tmp_path / "scan.tif").write_bytes(saved(GREY.astype(np.float32) * 12 - 1000, "TIFF"))
    with pytest.raises(Refusal, match="what is white is unclear"):
        load(tmp_path)


def test_a_scanners_black_and_white():
    fax = saved(Image.fromarray(GREY > 127), "TIFF", compression="group4")
    assert (pixels(fax) == pixels(saved((GREY > 127).astype(np.uint8) * 255))).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("number", "stored"),
    list(
        enumerate(
            [
                T.FLIP_LEFT_RIGHT,
                T.ROTATE_180,
                T.FLIP_TOP_BOTTOM,
                T.TRANSPOSE,
                T.ROTATE_90,
                T.TRANSVERSE,
                T.ROTATE_270,
            ],
            2,
        )
    ),
)
def test_orientation_tags(kind, number, stored):
    raw = saved(
        Image.fromarray(COLOUR).transpose(stored), kind, exif=oriented(number), lossless=True
    )
    assert (pixels(raw) == pixels(saved(COLOUR))).all()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("MPO", "RGB"), ("HEIF", "RGB"), ("AVIF", "RGB")],
)
def test_lossy_photos_held_sideways(kind, mode):
    pillow_heif.register_heif_opener()
    sideways = Image.fromarray(SMOOTH).transpose(T.ROTATE_90).convert(mode)
    raw = saved(sideways, kind, exif=oriented(6).tobytes(), quality=95)
    assert np.abs(pixels(raw) - pixels(saved(SMOOTH))).mean() < 2


def test_colour_profiles_and_lab_are_converted():
    swapped = saved(COLOUR[..., ::-1].copy(), icc_profile=swapped_profile())
    assert np.abs(pixels(swapped) - pixels(saved(COLOUR))).max() <= 1
    lab = saved(Image.fromarray(SMOOTH).convert("LAB"), "TIFF")
    assert np.abs(pixels(lab) - pixels(saved(SMOOTH))).mean() < 2


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("black", 0)])
def test_transparency_shows_the_background(background, level):
    palette = colour("P")
    clear = np.array(palette) == 7
    twin = saved(np.where(clear[..., None], np.uint8(level), COLOUR))
    with_alpha = np.dstack([COLOUR, 255 * ~clear]).astype(np.uint8)
    for raw in (saved(with_alpha), saved(palette, transparency=7)):
        assert (pixels(raw, background=background) == pixels(twin)).all()


def test_crop_pad_and_stretch_are_counted(tmp_path):
    wide = np.zeros((16, 64), np.uint8)
    wide[:, 24:40] = 100
    assert (pixels(saved(wide)) == 100).all()
    padded = pixels(saved(wide), fit="pad")[0]
    assert padded[[0, 11, 12, 16, 19, 20], [16, 16, 16, 0, 16, 16]].tolist() == [
        255,
        255,
        100,
        0,
        100,
        255,
    ]
    assert pixels(saved(wide), fit="stretch")[0, 0, [0, 16, 31]].tolist() == [0, 100, 0]
    for name, size in {"a": (64, 64), "b": (100, 60), "c": (20, 20)}.items():
        Image.new("L" if name == "c" else "RGB", size).save(tmp_path / f"{name}.png")
    expected = {"shrunk": 2, "cropped": 1, "enlarged": 1, "grey to colour": 1}
    assert load(tmp_path).inventory.survey.conversions == expected


@pytest.mark.parametrize(
    "name",
    ["A.PNG", "wrong.jpg", "no ending", "v1.2", "[ü] 猫, #1.png", os.fsdecode(b"caf\xe9.png")],
    ids=ascii,
)
def test_any_file_name(tmp_path, name):
    (tmp_path / name).write_bytes(saved(COLOUR))
    assert (load(tmp_path).pixels == pixels(saved(COLOUR))[None]).all()


def test_litter_is_neither_picture_nor_class(tmp_path):
    folder = write_classes(tmp_path / "pets", ["dog", "cat"])
    clean = load(folder)
    litter = "cat/._0.png .ipynb_checkpoints/0.png dog/Thumbs.db __MACOSX/cat/0.png @eaDir/0.png"
    for name in f"{litter} cat/0.txt cat/0.png~ cat/0.NEF .DS_Store README notes/a.pdf".split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(saved(COLOUR) if "0." in name else b"BM is no bitmap")
    (folder / "cat/again").symlink_to(folder)
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for file in [file for file in folder.rglob("*") if "again" not in file.parts]:
            archive.write(file, file.relative_to(tmp_path))
    assert load(folder).facts == load(tmp_path / "pets.zip").facts == clean.facts
    assert clean.facts["classes"] == ["cat", "dog"]
    assert clean.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert (clean.pixels[3] == np.array(Image.open(folder / "dog/0.png")).transpose(2, 0, 1)).all()


def test_every_unreadable_file_is_named_and_skipped_only_on_request(tmp_path):
    folder = write_classes(tmp_path / "data", ["a", "b"])
    (folder / "a/0.png").write_text("not a picture")
    (folder / "b/1.png").write_bytes((folder / "b/1.png").read_bytes()[:200])
    (folder / "b/lost.png").symlink_to("nowhere")
    (folder / "b/only.CR2").write_bytes(saved(COLOUR, "TIFF"))
    named = r"(?s)4 file.*a/0\.png: not a picture.*b/1\.png.*lost\.png: a broken link.*raw file"
    with pytest.raises(Refusal, match=named):
        load(folder)
    skipping = load(folder, skip_unreadable=True)
    for name, _ in skipping.inventory.unreadable:
        (folder / name).unlink()
    assert skipping.facts == load(folder).facts
    assert (skipping.pixels == load(folder).pixels).all()
    assert skipping.labels.tolist() == [0, 0, 1, 1]


def test_limits_on_pixels_and_expansion(tmp_path):
    header = bytearray(saved(COLOUR, "BMP"))
    header[18:26] = struct.pack("<ii", 50000, 50000)
    (tmp_path / "huge.bmp").write_bytes(header)
    with pytest.raises(Refusal, match=r"huge\.bmp: more than data.max_megapixels \(200\)"):
        load(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", saved(COLOUR))
        archive.filelist[0].file_size = 1 << 30
    with pytest.raises(Refusal, match="would unpack to 1,024 MiB"):
        load(tmp_path / "a.zip")


def test_unusable_paths_are_refused(tmp_path):
    with pytest.raises(Refusal, match="holds no pictures"):
        load(tmp_path)
    with pytest.raises(Refusal, match="No such file"):
        load(tmp_path / "absent")
    (write_classes(tmp_path, ["a", "b"]) / "loose.png").write_bytes(saved(COLOUR))
    with pytest.raises(Refusal, match=r"loose\.png is in none"):
        load(tmp_path)
    assert len(load(tmp_path, labels="none")) == 7
    with pytest.raises(Refusal, match="neither a folder nor a whole zip"):
        load(tmp_path / "loose.png")


@pytest.mark.parametrize("name", ["bilinear", "lanczos", "box"])
def test_the_resizing_filter_can_be_chosen(tmp_path, name):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))
    picture.save(tmp_path / "a.png")
    load(tmp_path, resolution=16)
    expected = picture.resize((16, 16), Image.Resampling[name.upper()])
    assert np.array_equal(load(tmp_path, resolution=16, filter=name).take([0])[0, 0], expected)


@pytest.mark.parametrize(
    ("depth", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)]
)
def test_a_transparent_colour_counts_at_every_depth(depth, channels):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    # At 16 bits, the opaque pixels differ from the transparent one only in their low byte.
    key = min(1, depth - 1)
    bits = "".join(f"{value:0{depth}b}" * channels for value in [key, *[0 if key else 1] * 7])
    row = b"\0" + int(bits, 2).to_bytes(len(bits) // 8, "big")
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBB3x", 8, 8, depth, channels - 1))
    png += chunk(b"tRNS", struct.pack(">H", key) * channels)
    png += chunk(b"IDAT", zlib.compress(row * 8)) + chunk(b"IEND", b"")
    pixels = decode(png, PictureSettings(resolution=8), channels).pixels
    assert pixels[0, 0].tolist() == [255] + [0 if key else 255] * 7
