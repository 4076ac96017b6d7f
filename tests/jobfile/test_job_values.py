import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplaunch.jobs.jobfile import units

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("convert", "typed", "expected"),
    [
        (units.duration, "12:00:00", "12:00:00"),
        (units.duration, "48:00:00", "2-00:00:00"),
        (units.duration, "2-00:00:00", "2-00:00:00"),
        (units.duration, "1-12", "1-12:00:00"),
        (units.duration, "1-12:30", "1-12:30:00"),
        (units.duration, "90", "01:30:00"),
        (units.duration, "90m", "01:30:00"),
        (units.duration, "1h30m", "01:30:00"),
        (units.duration, "1.5 Hours", "01:30:00"),
        (units.duration, "2d", "2-00:00:00"),
        (units.duration, "infinite", "UNLIMITED"),
        (units.memory, "1.5G", "1536M"),
        (units.memory, "64GB", "64G"),
        (units.memory, "64 GiB", "64G"),
        (units.memory, "0.5t", "512G"),
        (units.memory, "4000", "4000M"),
        (units.memory, "1K", "1M"),
        (units.memory, "0", "0"),
        (units.nodes, "010", "10"),
        (units.nodes, "2-4", "2-4"),
        (units.gpus, "a100:4", "a100:4"),
        (units.array, "1, 3, 8-16:4 % 2", "1,3,8-16:4%2"),
    ],
)
def test_value_becomes_what_sbatch_takes(convert, typed, expected):
    assert convert(typed) == expected


@pytest.mark.parametrize(
    ("convert", "typed"),
    [
        *((units.duration, typed) for typed in ("12:00", "1h30", "1.5", "-5", "2 months", "0.1s")),
        *((units.memory, typed) for typed in ("1,5G", "1.5", "-1G", "64 B", "G")),
        *((units.nodes, typed) for typed in ("0", "2.5", "4-2", "two", "1-2-3")),
        *((units.gpus, typed) for typed in ("a100", "-1", "1.5")),
        *((units.array, typed) for typed in ("1-", "a", "1 2", "0-3%")),
    ],
)
def test_doubtful_value_is_refused(convert, typed):
    with pytest.raises(ValueError, match="Write "):
        convert(typed)


@given(st.integers(0, 400), st.integers(0, 99), st.integers(1, 999), st.sampled_from(["", " "]))
def test_a_time_keeps_its_length(days, hours, minutes, gap):
    written = units.duration(f"{days}d{gap}{hours}{gap}h{gap}{minutes}min")
    assert units.seconds(written) == ((days * 24 + hours) * 60 + minutes) * 60


@given(st.integers(1, 10**6), st.sampled_from("KMGT"), st.sampled_from(["", "B", "iB"]))
def test_memory_is_rounded_up_by_less_than_a_megabyte(eighths, unit, ending):
    written = units.memory(f"{eighths / 8}{unit}{ending}")
    given_k = int(written[:-1]) * 1024 ** "KMGT".index(written[-1])
    assert 0 <= given_k - eighths / 8 * 1024 ** "KMGT".index(unit) < 1024


@given(
    st.sampled_from([units.duration, units.memory, units.nodes, units.gpus, units.array]),
    st.from_regex(r"[0-9]{1,3}([-:.,% hmG][0-9]{0,2}){0,3}", fullmatch=True),
)
def test_what_we_write_reads_back_the_same(convert, typed):
    written = None
    with contextlib.suppress(ValueError):
        written = convert(typed)
    assert written is None or convert(written) == written
