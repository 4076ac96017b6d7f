import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplaunch.jobfile import values


@pytest.mark.parametrize(
    ("convert", "typed", "expected"),
    [
        (values.duration, "12:00:00", "12:00:00"),
        (values.duration, "48:00:00", "2-00:00:00"),
        (values.duration, "2-00:00:00", "2-00:00:00"),
        (values.duration, "1-12", "1-12:00:00"),
        (values.duration, "1-12:30", "1-12:30:00"),
        (values.duration, "90", "01:30:00"),
        (values.duration, "90m", "01:30:00"),
        (values.duration, "1h30m", "01:30:00"),
        (values.duration, "1.5 Hours", "01:30:00"),
        (values.duration, "2d", "2-00:00:00"),
        (values.duration, "infinite", "UNLIMITED"),
        (values.memory, "1.5G", "1536M"),
        (values.memory, "64GB", "64G"),
        (values.memory, "64 GiB", "64G"),
        (values.memory, "0.5t", "512G"),
        (values.memory, "4000", "4000M"),
        (values.memory, "1K", "1M"),
        (values.memory, "0", "0"),
        (values.nodes, "010", "10"),
        (values.nodes, "2-4", "2-4"),
        (values.gpus, "a100:4", "a100:4"),
        (values.array, "1, 3, 8-16:4 % 2", "1,3,8-16:4%2"),
    ],
)
def test_value_becomes_what_sbatch_takes(convert, typed, expected):
    assert convert(typed) == expected


@pytest.mark.parametrize(
    ("convert", "typed"),
    [
        *((values.duration, typed) for typed in ("12:00", "1h30", "1.5", "-5", "2 months", "0.1s")),
        *((values.memory, typed) for typed in ("1,5G", "1.5", "-1G", "64 B", "G")),
        *((values.nodes, typed) for typed in ("0", "2.5", "4-2", "two", "1-2-3")),
        *((values.gpus, typed) for typed in ("a100", "-1", "1.5")),
        *((values.array, typed) for typed in ("1-", "a", "1 2", "0-3%")),
    ],
)
def test_doubtful_value_is_refused(convert, typed):
    with pytest.raises(ValueError, match="Write "):
        convert(typed)


@given(st.integers(0, 400), st.integers(0, 99), st.integers(1, 999), st.sampled_from(["", " "]))
def test_a_time_keeps_its_length(days, hours, minutes, gap):
    written = values.duration(f"{days}d{gap}{hours}{gap}h{gap}{minutes}min")
    assert values.seconds(written) == ((days * 24 + hours) * 60 + minutes) * 60


@given(st.integers(1, 10**6), st.sampled_from("KMGT"), st.sampled_from(["", "B", "iB"]))
def test_memory_is_rounded_up_by_less_than_a_megabyte(eighths, unit, ending):
    written = values.memory(f"{eighths / 8}{unit}{ending}")
    given_k = int(written[:-1]) * 1024 ** "KMGT".index(written[-1])
    assert 0 <= given_k - eighths / 8 * 1024 ** "KMGT".index(unit) < 1024


@given(
    st.sampled_from([values.duration, values.memory, values.nodes, values.gpus, values.array]),
    st.from_regex(r"[0-9]{1,3}([-:.,% hmG][0-9]{0,2}){0,3}", fullmatch=True),
)
def test_what_we_write_reads_back_the_same(convert, typed):
    written = None
    with contextlib.suppress(ValueError):
        written = convert(typed)
    assert written is None or convert(written) == written
