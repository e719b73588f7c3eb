import random

import numpy as np
import pytest

from common.text import decode_text
from tests.support.commands import anyrank
from tests.support.pictures import write_classes
from trainers.audio2motion.data.layouts import open_folder
from trainers.audio2motion.data.settings import TakeSettings

WESTERN = ["1,°", "™", "€", "½", "é", "Größe", "“q”", "œuf", "a.png", "cat", "# coding: cp1252"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_of_any_length_comes_back_as_it_was_saved(encoding):
    rng, words = random.Random(0), WESTERN + ["猫", "кошка", "😀"] * (encoding != "cp1252")
    for length in [0, 1, 1, 2, 3, 500] * 30:
        text = rng.choice(" ,\n").join(rng.choices(words, k=length))
        assert decode_text(text.encode(encoding)) == text


def test_bytes_that_are_no_such_text_name_the_setting():
    with pytest.raises(UnicodeError, match=r"data\.encoding"):
        decode_text("猫、犬".encode("shift_jis"))


@pytest.mark.parametrize("file", ["labels.csv", "dataset.json", "labels.npy"])
@pytest.mark.parametrize(("encoding", "name"), [("windows-1251", "кошка"), ("Shift-JIS", "猫、犬")])
def test_labels_in_another_encoding(file, encoding, name, tmp_path):
    data, labels = write_classes(tmp_path / "data", "a"), tmp_path / file
    pictures = sorted(path.name for path in data.rglob("*.png"))
    if file == "labels.npy":
        np.save(labels, np.array([name.encode(encoding)] * len(pictures)))
    elif file == "labels.csv":
        labels.write_text("".join(f"{picture},{name}\n" for picture in pictures), encoding)
    else:
        pairs = ", ".join(f'["{picture}", "{name}"]' for picture in pictures)
        labels.write_text(f'{{"labels": [{pairs}]}}', encoding)
    check = ["data", "check", data, f"--set=data.labels={labels}"]
    assert name in anyrank(*check, f"--set=data.encoding={encoding}").output
    assert "data.encoding" in anyrank(*check, "--set=data.encoding=klingon", status=2).output


def test_motion_in_another_encoding_beside_utf_8(tmp_path):
    (tmp_path / "a.csv").write_text("челюсть,губы\n1,2\n3,4\n", "cp1251")
    (tmp_path / "channels.json").write_text('["челюсть", "губы"]', "utf-8")
    folder = open_folder(tmp_path, TakeSettings(encoding="cp1251"))
    assert folder.read_motion(tmp_path / "a.csv").names == ["челюсть", "губы"]
    assert folder.described() == (None, ["челюсть", "губы"])
