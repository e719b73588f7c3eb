"""Tables of motion as programs save them, with their clocks and missing frames."""

import numpy as np
import pytest

from trainers.audio2motion.data.tables import parse_motion

CLEAN = "jaw,lips\n0.5,1\n0.25,-2\n0,3\n"


@pytest.mark.parametrize(
    "raw",
    [
        b"\xef\xbb\xbfjaw,lips\r\n0.5,1\r\n0.25,-2\r\n0,3\r\n,\r\n\r\n",
        b"sep=;\njaw;lips\n0,5;1\n0,25;-2\n0;3\n",
        CLEAN.replace(",", "\t").encode("utf-16"),
        b"# time jaw lips\n0 0.5 1\n0.1 0.25 -2\n0.2 0 3\n",
        b"Time (Seconds),Frame#,jaw,lips\ns,,deg,deg\n0,1,0.5,1\n0.1,2,0.25,-2\n0.2,3,0,3\n",
        b"jaw,lips,Remarks\n0.5,1,checked\n  \n0.25,-2,\n0,3\n",
        b",jaw,lips\n0,0.5,1\n1,0.25,-2\n2,0,3\n",
        b'"","jaw","lips"\n"1",0.5,1\n"2",0.25,-2\n"3",0,3\n',
        b"Take 3 exported today\n\nFrame, jaw, lips,\n1, 0.5, 1,\n2, 0.25, -2,\n3, 0, 3,\n",
        b"Timecode,BlendshapeCount,jaw,lips\n0:0:1:00.1,2,.5,1\n0:0:1:01.1,2,.25,-2\n0:0:1:02.1,2,0,3",
    ],
)
def test_tables_as_programs_save_them_equal_the_clean_one(raw):
    motion, clean = parse_motion(raw), parse_motion(CLEAN.encode())
    assert motion.names == clean.names == ["jaw", "lips"]
    assert motion.values.tolist() == clean.values.tolist() == [[0.5, 1], [0.25, -2], [0, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n1,oops\n3,4\n", "line 3 has 'oops' in column b"),
        ("a,b\n1,oops\n1,2\n3,4\n", "line 2 has 'oops' in column b"),
        ("a,b\n1,2\n1\n3,4\n", "line 3 has 1 cells"),
        ("frame,a\n1,0\n2,0\n3,0\n40,0\n41,0\n", "frame numbers are not evenly spaced"),
        ("a,a\n1,2\n", "two columns are called a"),
        ("a,b\n", "no rows of numbers"),
        ("time,a\n0,1\n0.1,1\n0.2,1\n0.3,1\n2,1\n2.1,1\n", "not evenly spaced"),
    ],
)
def test_a_broken_table_says_where(text, message):
    with pytest.raises(ValueError, match=message):
        parse_motion(text.encode())


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("a,b\n,\n1,2\n,\n3,4\n", [True, False, True, False]),
        ('a\n1\n""\n3\n', [False, True, False]),
        (",0,1\n0,1.5,\n1,2.5,3\n", [True, False]),
        ("frame,confidence,success,a\n1,0.9,1,5\n2,0.1,0,0\n", [False, True]),
    ],
)
def test_missing_frames_keep_their_place_in_a_table(text, missing):
    assert np.isnan(parse_motion(text.encode()).values).any(1).tolist() == missing


@pytest.mark.parametrize(
    ("text", "names", "fps"),
    [
        (
            "time,thumb,index,middle\n0,5,0,1\n0.1,5,1,1\n0.2,5,2,1\n",
            ["thumb", "index", "middle"],
            10,
        ),
        ("index,middle\n0.2,1\n0.3,1\n0.5,1\n", ["index", "middle"], None),
        ("index,a\n0,1\n1,1\n2,1\n", ["a"], None),
        ("time,p,t\n0,1,0.1\n0.5,1,0.2\n1,1,0.3\n", ["p", "t"], 2),
        ("t,k\n0.3,1\n0.1,1\n0.2,1\n", ["t", "k"], None),
        ("a,t\n1,0\n1,0.5\n1,1\n", ["a"], 2),
        ('"a" "b"\n"1" 0.5 1\n"2" 0.5 1\n"3" 0.5 1\n', ["a", "b"], None),
    ],
)
def test_a_column_is_a_clock_or_a_counter_only_if_it_acts_as_one(text, names, fps):
    motion = parse_motion(text.encode())
    assert (motion.names, motion.fps, len(motion.values)) == (names, fps, 3)


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ('a,b\n"1,234",0.5\n', "auto", None),
        ('a,b\n"1,234",5\n', "auto", None),
        ("a;b\n1.234;0,5\n", "auto", None),
        ('a,b\n"1,234",5\n', "point", 1234),
        ('a,b\n"1,234",5\n', "comma", 1.234),
        ('a,b\n"1,234","0,5"\n', "auto", 1.234),
        ("a;b\n1,234;5\n", "auto", 1.234),
        ("a;b\n1.234,5;5\n", "auto", 1234.5),
        ("a,b\n1.234,5\n", "auto", 1.234),
    ],
)
def test_a_sign_that_may_group_thousands_is_not_guessed(text, decimal, value):
    if value:
        assert parse_motion(text.encode(), decimal=decimal).values[0, 0] == value
    else:
        with pytest.raises(ValueError, match=r"line 2 .* set data\.decimal"):
            parse_motion(text.encode())


@pytest.mark.parametrize("sign", " \u00a0\u202f\u2009'\u2019")
@pytest.mark.parametrize(
    "text",
    [
        "a;b\n1_000,5;-2_000\n12_345_678,25;1_000,125\n",
        "a\tb\n1_000.5\t\u22122_000\n12_345_678.25\t1_000.125\n",
        'a,b\n"1_000,5",-2_000\n"12_345_678,25","1_000,125"\n',
        "1_000.5,-2_000\n12_345_678.25,1_000.125\n",
    ],
)
def test_thousands_that_are_set_apart_are_read(text, sign):
    values = parse_motion(text.replace("_", sign).encode()).values
    assert values.tolist() == [[1000.5, -2000], [12345678.25, 1000.125]]


@pytest.mark.parametrize(
    "form",
    ["{} 00,5", "{},23,456.5", "{}_000", "${}", "({}.5)", "{} kg", "{}.5f", "\u2013{}", "'{}"],
)
def test_numbers_in_an_unknown_notation_are_refused_by_name(form):
    with pytest.raises(ValueError, match=r"line 2 has .* in column b; write plain numbers"):
        parse_motion(f"a;b\n1;{form.format(1)}\n2;{form.format(2)}\n".encode())


@pytest.mark.parametrize(
    "form", ["take {}", "00{}.png", "2024-01-0{}", "0{}.01.2024", "12A", "TRUE"]
)
def test_a_column_of_text_is_left_out_with_a_warning(form):
    motion = parse_motion(f"a;b\n1;{form.format(1)}\n2;{form.format(2)}\n".encode())
    assert motion.names == ["a"]
    assert motion.warnings == ("column b holds no numbers, so is no channel",)


def test_an_earlier_run_keeps_the_channels_that_it_had():
    assert parse_motion(b"a;b\n1;1 000,0\n2;2 000,0\n", version=1).names == ["a"]


@pytest.mark.parametrize(
    ("heading", "stamp"),
    [
        ("Timecode", lambda n: f"10:00:{n // 30:02}:{n % 30:02}"),
        ("Timecode", lambda n: f"10:00:{n // 30:02}:{2 * (n % 30):02}.{n % 7}"),
        (
            "TC",
            lambda n: (
                f"00:00:59;{n:02}" if n < 30 else f"00:01:{(n - 28) // 30:02};{(n - 28) % 30:02}"
            ),
        ),
        (
            "Timecode",
            lambda n: f"23:59:59:{n:02}" if n < 25 else f"00:00:{n // 25 - 1:02}:{n % 25:02}",
        ),
        ("time", lambda n: f"00:00:{n / 30:06.3f}"),
        ("time", lambda n: f"{n / 30:.2f}"),
        ("frame", str),
    ],
)
@pytest.mark.parametrize("skipped", [[], [7], [29, 30, 31, 70]])
def test_frames_that_a_clock_skips_are_missing(heading, stamp, skipped):
    rows = "".join(f"{stamp(n)},{n}\n" for n in range(100) if n not in skipped)
    values = parse_motion(f"{heading},a\n{rows}".encode()).values[:, 0]
    assert np.flatnonzero(values != np.arange(100)).tolist() == skipped


@pytest.mark.parametrize(
    ("heading", "stamp", "fps"),
    [
        ("time", lambda n: f"{n / 90:.2f}", 90),
        ("t", lambda n: f"{n / 120:.2f}", 120),
        ("time", lambda n: f"{-(-n * 64 // 50) / 64:.4f}", 50),
        ("frame,time", lambda n: f"{round(n * 1.2)},{n / 25}", 25),
        ("timestamp_us", lambda n: 40000 * n, 25),
        ("tc", lambda n: f"00:00:{n // 30:02}:{n % 30 + 1:02}", None),
        (
            "Timecode",
            lambda n: "0:0:{:02.0f}:{:06.3f}".format(*divmod(n + 1.02 - n % 3 / 50, 60)),
            None,
        ),
    ],
)
def test_a_coarse_or_jittery_clock_skips_nothing(heading, stamp, fps):
    rows = "".join(f"{stamp(n)},{n % 7}\n" for n in range(600))
    motion = parse_motion(f"{heading},a\n{rows}".encode())
    assert (motion.values.shape, motion.fps) == ((600, 1), fps and pytest.approx(fps, rel=0.002))


def test_rows_in_which_live_link_has_lost_the_face_are_missing():
    rows = "".join(f"0:0:1:{n:02}.5,{'2,1,1' if n % 3 else 0}\n" for n in range(4))
    motion = parse_motion(f"Timecode,BlendshapeCount,a,b\n{rows}".encode())
    assert np.isnan(motion.values[:, 0]).tolist() == [True, False, False, True]


def test_a_late_stamp_is_no_missing_frame():
    rows = "".join(f"{(n + 0.7 * (n == 20)) / 30:.4f},1\n" for n in range(60))
    assert len(parse_motion(f"time,a\n{rows}".encode()).values) == 60
