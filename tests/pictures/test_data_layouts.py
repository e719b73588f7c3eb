"""Each layout of a data set, and each form of a label file, equals the plain class folders."""

import gzip
import json
import shutil
import struct
import zipfile

import h5py
import numpy as np
import pytest
from PIL import Image

from common.errors import Refusal
from tests.support.commands import anyrank
from tests.support.pictures import load, write_classes

PIXELS = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([1, 0, 0, 1])
ROWS = [("001.png", "dog"), ("002.png", "café"), ("003.png", "café"), ("004.png", "dog")]


@pytest.fixture
def flat(tmp_path):
    (tmp_path / "set/images").mkdir(parents=True)
    for (name, _), pixels in zip(ROWS, PIXELS, strict=True):
        Image.fromarray(pixels).save(tmp_path / "set/images" / name)
    return tmp_path / "set"


def table(row="{file},{label}", head="file,label\n", end="\n", encoding="utf-8"):
    lines = (
        row.format(file=f, label=c, number=n, stem=f[:-4], id=n + 1, other=4 - n)
        for n, (f, c) in enumerate(ROWS)
    )
    return (head + "\n".join(reversed(list(lines))) + "\n").replace("\n", end).encode(encoding)


def assert_is_the_set(data, names=("0", "1"), channels=slice(None)):
    assert np.array_equal(data.pixels, PIXELS.transpose(0, 3, 1, 2)[:, channels])
    assert data.labels.tolist() == LABELS.tolist()
    assert data.class_names == list(names)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"head": ""},
        {"encoding": "utf-8-sig", "end": "\r\n"},
        {"encoding": "cp1252", "row": "{file};{label};;", "head": "sep=;\nDatei;Klasse;;\n"},
        {"encoding": "utf-16", "row": "{file}\t{label}", "head": "file\tlabel\n"},
        {"end": "\r"},
        {"row": '"{file}", " {label} "\n,', "head": 'My pets\n\n"File", "Label "\n'},
        {"row": "{label},{file}", "head": "class,file\n"},
        {"row": "{number},{file},x,{label}", "head": ",file,owner,Category\n"},
        {"row": "{stem},{label}"},
        {"row": "{other},{id},{label}", "head": "index,image_id,label\n"},
        {"row": '"{other}",{id},{label}', "head": '"","id","kind"\n'},
        {"row": "{id},{label}"},
        {"row": "images\\{file},{label}"},
        {"row": "C:\\Users\\me\\set\\images\\{stem}.PNG,{label}"},
        {"row": "./images/{file},{label}\n{file},{label}"},
        {"row": "{file} {label}", "head": ""},
        {"row": "{number},{file},{label}", "head": ",0,1\n"},
        {"row": "{file},train,{label}", "head": "file,split,kind\n"},
    ],
    ids=ascii,
)
def test_csv_as_spreadsheets_save_it(flat, form):
    (flat / "labels.csv").write_bytes(table(**form))
    assert_is_the_set(load(flat), ["café", "dog"])


def test_a_csv_can_be_found_named_or_zipped(flat, tmp_path):
    (flat / "notes.csv").write_text("date,weather\nMonday,rain\n")
    (flat / "pets.csv").write_bytes(table())
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "set")
    for data in (load(flat), load(flat / "pets.csv"), load(zipped)):
        assert_is_the_set(data, ["café", "dog"])
    outside = shutil.move(flat / "pets.csv", tmp_path)
    assert load(flat).class_names == []
    assert_is_the_set(load(flat, labels=outside), ["café", "dog"])


def test_numbers_as_classes_are_sorted_as_numbers(flat):
    (flat / "labels.csv").write_text("001.png;10,0\n002.png;2\n003.png;2.0\n004.png;10\nzz.png;3\n")
    data = load(flat)
    assert_is_the_set(data, ["2", "10"])
    assert "not there: zz.png" in data.inventory.warnings[0]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (table().replace(b"001.png,dog", b"001.png,"), "no class for 1 picture.*001.png"),
        (table() + b"002.png,dog\n", "002.png two classes"),
        (table().replace(b"001.png,dog", b"001.png,Dog"), "differ only in capitals"),
        (table("{file},{label},x", "file,kind,owner\n"), "(?s)Which column.*kind, owner"),
        (table("{other},{id},{label}", "a,b,label\n"), "could both name the pictures"),
        (table().replace(b"001.png,dog", b"001.png,#N/A"), "no class for 1 picture"),
        (b"001.png,1\n002.png,NA\n003.png,0\n004.png,0\n", "no class for 1 picture"),
        (table("{number},{file}", ",file\n"), "beside one of classes"),
        (table("{file},1,2,{label}", "file,x,y,kind\n"), "Which column"),
        (table().replace(b"003.png,", b'003.png,"'), "002.png lies inside a quotation"),
        (b"a.jpg,dog\n", "no column that names these pictures"),
        (b"", "no column that names these pictures"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_csv_is_refused(flat, raw, message):
    (flat / "labels.csv").write_bytes(raw)
    with pytest.raises(Refusal, match=message):
        load(flat)


def test_the_column_can_be_named(flat):
    (flat / "labels.csv").write_bytes(table("{file},x,{label}", "file,label,Kind\n"))
    assert_is_the_set(load(flat, label_column="kind"), ["café", "dog"])


@pytest.mark.parametrize(
    ("head", "row", "column"),
    [
        ("4\nHat Kind Beard \n", "{file}  1 {label} -1", "Kind (number 3)"),
        ('"hat" "kind"\n', '"{file}" 1 "{label}"', "kind (number 3)"),
        ('"file" "id" "kind"\n', '"{number}" "{file}" 7 "{label}"', "kind (number 4)"),
        ("fname,kind\n", "{file},{label},0.9", "kind (number 2)"),
        ("id_code,kind\n", "{file},{label},ok", "kind (number 2)"),
        ("index,kind\n", "{file},{label}", "kind (number 2)"),
        ("file,kind\n" + "gone.png,x\n" * 300, "{file},{label}", "kind (number 2)"),
        ("photo,kind,hat\n", "{other},{file},{label},1", "kind (number 3)"),
        ("kind,hat,\n", "{file},{label},1", "kind (number 2)"),
        ("file,kind\n", "{file},{label},a remark", "kind (number 2)"),
        ("Datei,kind\n", "{file},{label},", "kind (number 2)"),
        ("# file hat kind\n", "{file} 1 {label}", "kind (number 3)"),
    ],
)
def test_headings_stand_over_their_own_columns(flat, head, row, column):
    (flat / "labels.csv").write_bytes(table(row, head))
    data = load(flat, label_column="Kind")
    assert_is_the_set(data, ["café", "dog"])
    assert data.details["Column"] == column


def test_a_column_without_a_heading_is_named_by_its_number(flat):
    (flat / "labels.csv").write_bytes(table("{file},x,{label}", ""))
    assert_is_the_set(load(flat, label_column="3"), ["café", "dog"])


@pytest.mark.parametrize("name", ["labels.csv", "metadata.csv"])
@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("file_name,text\n", "{file},{label}"),
        ("file,quality\n", "{file},0.{id}"),
        ("", "{file},A boat with {id} red sails"),
        ("image|Legende\n", "{file}|A boat, with {id} sails\n{file}|Some {id} red sails"),
    ],
)
def test_captions_are_no_classes(flat, name, head, row):
    (flat / name).write_bytes(table(row, head))
    for data in (load(flat), load(flat / name)):
        assert (len(data), data.class_names) == (4, [])
        assert "gives no classes" in data.inventory.warnings[0]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("label", "classes"), [(" 7", ["7"]), ("", ["a", "c"])])
def test_a_named_list_picks_its_pictures(label, classes, cache, tmp_path):
    whole = load(write_classes(tmp_path / "all", ["train/a", "train/b", "train/c"]) / "train")
    (tmp_path / "all/train/b/0.png").write_text("damaged, but not listed")
    (tmp_path / "list.txt").write_text(f"train/c/1.png{label}\ntrain/a/2.png{label}\n")
    data = load(tmp_path / "all", labels=str(tmp_path / "list.txt"), cache=cache)
    assert np.array_equal(data.take(np.arange(len(data))), whole.pixels[[2, 7]])
    assert data.class_names == classes and "lists 2 of 9" in data.inventory.warnings[0]


def test_a_list_that_was_only_found_must_be_whole(flat):
    (flat / "labels.csv").write_text("001.png,a\n002.png,b\n")
    with pytest.raises(Refusal, match=r"name it with data\.labels"):
        load(flat)


def test_a_row_never_labels_a_namesake_in_another_folder(tmp_path):
    write_classes(tmp_path, "ab")
    rows = [f"{folder}/{n}.png,{'xy'[n % 2]}" for folder in "ab" for n in range(3)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    assert load(tmp_path).labels.tolist() == [0, 1, 0] * 2
    (tmp_path / "labels.csv").write_text("\n".join([*rows, "0.png,x"]))
    with pytest.raises(Refusal, match="could be several pictures"):
        load(tmp_path)


def test_only_a_table_of_classes_takes_the_place_of_folders(tmp_path):
    rows = "".join(f"{folder}/{n}.png,{'xy'[n % 2]}\n" for folder in "ab" for n in range(3))
    (write_classes(tmp_path, "ab") / "extra.csv").write_text("file,photographer\n" + rows)
    assert load(tmp_path).class_names == ["a", "b"]
    (tmp_path / "extra.csv").write_text("file,class\n" + rows)
    assert (load(tmp_path).class_names, load(tmp_path).details["Label file"]) == (
        ["x", "y"],
        "extra.csv",
    )


def test_a_table_describes_the_folder_of_its_name(flat):
    shutil.copytree((flat / "images").rename(flat / "train"), flat / "test")
    (flat / "train.csv").write_bytes(table())
    assert_is_the_set(load(flat / "train.csv"), ["café", "dog"])


def test_splits_are_not_taken_for_classes(tmp_path):
    write_classes(tmp_path, ["seg_train/cat", "val2017/cat"])
    with pytest.raises(Refusal, match="look like splits"):
        load(tmp_path)
    assert load(tmp_path, labels="folders").class_names == ["seg_train", "val2017"]


@pytest.mark.parametrize(
    "values", [LABELS, LABELS * 1.0, np.eye(2)[LABELS]], ids=["int", "float", "hot"]
)
def test_classes_are_read_from_stylegans_dataset_json(flat, values):
    pairs = [[f"images/{name}", v] for (name, _), v in zip(ROWS, values.tolist(), strict=True)]
    (flat / "dataset.json").write_text(json.dumps({"labels": pairs[::-1]}), "utf-8-sig")
    assert_is_the_set(load(flat))


def test_stylegans_numbered_folders_are_no_classes(tmp_path):
    (write_classes(tmp_path, ["00000", "00001"]) / "dataset.json").write_text('{"labels": null}')
    assert load(tmp_path).class_names == []


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS / 255,
        (PIXELS / 127.5 - 1).astype(np.float32),
        PIXELS.astype(np.float16),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
    ],
    ids=lambda array: str(array.dtype),
)
def test_numpy_files(tmp_path, array):
    np.save(tmp_path / "x_train.npy", array)
    np.save(tmp_path / "y_train.npy", LABELS[:, None])
    assert_is_the_set(load(tmp_path))
    np.savez(tmp_path / "plain.npz", array, np.eye(2)[LABELS])
    assert_is_the_set(load(tmp_path / "plain.npz"))
    np.savez_compressed(tmp_path / "named.npz", photos=array, labels=np.array(["a", "b"])[LABELS])
    assert_is_the_set(load(tmp_path / "named.npz"), "ab")


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_the_originals_hdf5(tmp_path, compression):
    with h5py.File(path := tmp_path / "ILSVRC32_xy.hdf5", "w") as file:
        file.create_dataset("imgs", data=PIXELS.transpose(0, 3, 1, 2), compression=compression)
        file["labels"] = LABELS
    assert_is_the_set(load(path))
    assert (load(path, cache=False).take(np.array([2, 0])) == load(path).pixels[[2, 0]]).all()


@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_a_folder_of_idx_files(tmp_path, ending, pack):
    for split, rows in (("train", 4), ("t10k", 2)):
        for kind, array in (("images-idx3", PIXELS[:rows, ..., 0]), ("labels-idx1", LABELS[:rows])):
            raw = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            raw += array.astype(np.uint8).tobytes()
            (tmp_path / f"{split}-{kind}-ubyte{ending}").write_bytes(pack(raw))
    assert_is_the_set(load(tmp_path), channels=slice(1))
    (tmp_path / f"t10k-images-idx3-ubyte{ending}").write_bytes(
        pack(struct.pack(">4I", 0x803, 2, 32, 32))
    )
    with pytest.raises(Refusal, match="Cannot read"):
        load(tmp_path / f"t10k-images-idx3-ubyte{ending}")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([{}, {}])}, "is a pickle"),
        ({"images": np.zeros((4, 7))}, "no stack of pictures"),
        ({"images": PIXELS[0]}, "no stack of pictures"),
        ({"images": PIXELS / 50 - 2}, "what is white is unclear"),
        ({"images": PIXELS * np.nan}, "what is white is unclear"),
        ({"a": PIXELS, "b": PIXELS}, "Which array"),
        ({"images": PIXELS, "labels": LABELS[:3]}, r"shape \[3\] for 4"),
        ({"images": PIXELS, "labels": LABELS / 3}, "are not classes"),
    ],
)
def test_doubtful_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(Refusal, match=message):
        load(tmp_path / "a.npz")


def test_data_check_reports_everything(flat):
    (flat / "labels.csv").write_bytes(table())
    (flat / "images/002.png").write_bytes(b"")
    (flat / "Thumbs.db").touch()
    Image.new("L", (20, 20)).save(flat / "images/001.png")
    report = json.loads(anyrank("data", "check", flat, "--json", status=2).stdout)
    assert (report["count"], report["classes"]) == (3, ["café", "dog"])
    assert report["class_counts"] == {"café": 1, "dog": 2}
    assert report["converted"] == {"grey to colour": 1, "enlarged": 1}
    assert report["ignored"] == ["Thumbs.db"]
    assert report["unreadable"] == [{"file": "images/002.png", "reason": "empty file"}]
    assert "café 1, dog 2" in anyrank("data", "check", flat, "--skip-unreadable").output


def test_data_convert_writes_what_training_sees(tmp_path):
    folder, out = write_classes(tmp_path / "data", ["b", "10", "a"]), tmp_path / "new/out.zip"
    (folder / "a/1.png").write_text("damaged")
    command = ["data", "convert", folder, out, "--resolution", 16]
    assert "a/1.png" in anyrank(*command, status=2).output
    assert not list(out.parent.iterdir())
    anyrank(*command, "--skip-unreadable")
    ours, converted = load(folder, resolution=16, skip_unreadable=True), load(out, resolution=16)
    assert np.array_equal(ours.pixels, converted.pixels)
    assert (ours.class_names, list(ours.labels)) == (converted.class_names, list(converted.labels))
    listing = json.loads(zipfile.ZipFile(out).read("dataset.json"))
    assert listing["labels"][-1] == ["00000/img00000007.png", 2]
    assert "--overwrite" in anyrank(*command, status=2).output
