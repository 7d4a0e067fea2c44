"""Files as people save them read as the clean one does, or are refused by name."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from fnlab.data.series import Layout, load_series
from fnlab.data.series.numbers import read_numbers
from fnlab.data.series.times import ZONES

TIMES = pd.date_range("2024-01-10", periods=40, freq="6h", name="date")
CLEAN = pd.DataFrame({"a": np.arange(40) * 100.25 - 900, "b": np.arange(40.0) ** 2}, TIMES)
TEXT = CLEAN.to_csv()
HEADER, *LINES = TEXT.splitlines()


@pytest.fixture
def read(tmp_path):
    def load(text, **layout):
        (tmp_path / "data.csv").write_text(text, "utf-8")
        return load_series(tmp_path / "data.csv", Layout(**layout))

    return load


def table(panel):
    columns = {
        name: pd.Series(panel.values[panel.rows(i), 0], panel.times(panel.rows(i)))
        for i, name in enumerate(panel.names)
    }
    return pd.DataFrame(columns)


def assert_reads_as(panel, expected):
    found = table(panel)
    assert list(found) == list(expected)
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected)


LONG = CLEAN.melt(ignore_index=False, var_name="site", value_name="load")
SPELLINGS = {
    "clean": TEXT,
    "semicolons": CLEAN.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "tabs": CLEAN.to_csv(sep="\t"),
    "bom and crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "title": "Loads, in kW\nExported,2024-03-01\n\n" + TEXT,
    "units": "\n".join([HEADER, ",kW,kW", *LINES]),
    "empty rows": "\n".join([HEADER, "", *LINES[:9], ",,", "  ", *LINES[9:], "", ""]),
    "total": TEXT + "Total,1,2\n",
    "trailing separators": TEXT.replace("\n", ",\n"),
    "unsorted": CLEAN.sample(frac=1, random_state=0).to_csv(),
    "row numbers": CLEAN.reset_index().to_csv(),
    "unnamed times": CLEAN.rename_axis(None).to_csv(),
    "month first": CLEAN.to_csv(date_format="%m/%d/%y %I:%M %p"),
    "month names": CLEAN.to_csv(date_format="%d %b %Y %H:%M"),
    "digits": CLEAN.to_csv(date_format="%Y%m%d%H%M"),
    "date and time": CLEAN.to_csv(date_format="%Y-%m-%d|%H:%M")
    .replace("date", "Date|Time")
    .replace("|", ","),
    "thousands": CLEAN.map("{:,.2f}".format).to_csv(),
    "currency": CLEAN.map("{:.2f} €".format).to_csv(),
    "currency codes": CLEAN.map("CHF {:.2f}".format).to_csv(),
    "a label for each day": CLEAN.assign(
        category=["usual", "usual", "sale", "usual"] * 10
    ).to_csv(),
    "long": LONG.to_csv(),
    "long, with a hard space": LONG.to_csv().replace(",a,", ",a\u00a0,", 1),
    "long, shuffled": LONG.sample(frac=1, random_state=0)
    .reset_index()
    .iloc[:, ::-1]
    .to_csv(index=False),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_read_as_the_clean_file(read, name):
    assert_reads_as(read(SPELLINGS[name]), CLEAN)


@pytest.mark.parametrize("frame", [CLEAN, LONG.reset_index()], ids=["wide", "long"])
def test_parquet(tmp_path, frame):
    frame.to_parquet(tmp_path / "data.parquet")
    assert_reads_as(load_series(tmp_path / "data.parquet"), CLEAN)


def test_a_folder_of_bars_gives_each_symbols_close(tmp_path):
    for symbol in CLEAN:
        CLEAN[[symbol]].set_axis(["Close"], axis=1).assign(Volume=5).to_csv(
            tmp_path / f"{symbol}.csv"
        )
    (tmp_path / "README.txt").write_text("Prices.")
    assert_reads_as(load_series(tmp_path), CLEAN)
    assert_reads_as(load_series(tmp_path, Layout(symbols=("B",))), CLEAN[["b"]])


def test_several_keys_name_a_series_as_written(read):
    rows = [f"2024-01-{d:02},{s},{i},{d}" for d in range(1, 9) for s in ("01", "02") for i in "xy"]
    panel = read("\n".join(["Date,Store,kind,sales", *rows]))
    assert panel.names == ("01/x", "01/y", "02/x", "02/y")
    later = read("\n".join(["Date,kind,Store,sales", *rows]), found_keys=panel.layout.found_keys)
    assert later.names == ("x/01", "x/02", "y/01", "y/02")


def test_a_series_may_be_called_na(read):
    assert read(LONG.replace({"site": {"a": "NA"}}).to_csv()).names == ("NA", "b")


@pytest.mark.parametrize(
    ("text", "layout", "message"),
    [
        ("", {}, "no rows"),
        (CLEAN[[]].to_csv(), {}, "no column holds numbers"),
        (HEADER, {}, "no rows"),
        (TEXT + LINES[3], {}, "2024-01-10 18:00:00 comes twice"),
        (TEXT.replace("-699.5", "12 apples"), {}, "line 4: '12 apples' under a is not a number"),
        (TEXT.replace("-699.5", "inf"), {}, "line 4"),
        (TEXT.replace("-699.5", "-699,5"), {}, "line 4 has more cells"),
        ("date,a\n2024-01-01,1,5\n2024-01-02,2,25\n", {}, "line 2 has more cells"),
        (TEXT.replace("2024-01-10 00", "soon"), {}, "line 2: 'soon"),
        (TEXT.replace("2024-01-10 12:00:00", ""), {}, "line 4 has no time"),
        (
            TEXT.replace("01-10 12:00:00", "01-10 12:00:00Z"),
            {},
            "line 4: some times have an offset",
        ),
        (TEXT.replace("01-10 12", "01-10 15"), {}, "15:00:00 does not fit steps of 6 hours"),
        (TEXT.replace(",b", ",a"), {}, "two columns are named 'a'"),
        ("date,a\n01/02/2024,1\n01/03/2024,2\n", {}, "line 2.*--date_order"),
        ("date,a\n13/02/2024,1\n14/02/2024,2\n02/15/2024,2\n", {}, "line 4: '02/15/2024'"),
        ("date;a\n2024-01-01;1.234\n2024-01-02;987\n", {}, "line 2.*--decimal"),
        ("date,a\n2024-01-01,934\n2024-01-02,1.225\n", {}, "line 3.*--decimal"),
        ("date,a\n23-01-14,1\n23-01-15,2\n", {}, "line 2.*year first or last"),
        ("date,a\nJan-10,1\nJan-11,2\nJan-12,2\n", {}, "line 2.*a day or a year"),
        ("week,a\n202152,1\n202153,2\n", {}, "line 3.*not an ISO week"),
        (TEXT, {"targets": ("c",)}, "no column 'c' among date, a, b"),
        (TEXT, {"symbols": ("c",)}, "no series 'c' among a, b"),
        (TEXT, {"timezone": "Mars"}, "no time zone Mars"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 50 else "",
)
def test_doubtful_files_are_refused(read, text, layout, message):
    with pytest.raises(ValueError, match=message):
        read(text, **layout)


def test_options_settle_what_the_cells_leave_open(read):
    text = "date;a\n01/02/2024;1.234\n01/03/2024;987\n01/04/2024;5\n"
    monthly, daily = (
        read(text, date_order="dmy", decimal=","),
        read(text, date_order="mdy", decimal="."),
    )
    assert (str(monthly.clock), monthly.values[0, 0]) == ("1 month", 1234)
    assert (str(daily.clock), daily.values[0, 0]) == ("1 day", 1.234)


DAYS, WEEKS = (
    pd.date_range("2023-01-01", periods=365),
    pd.date_range("2020-01-06", periods=200, freq="7D"),
)
MONTHS, OLD = (pd.date_range(year, periods=200, freq="MS") for year in ("2005", "1960"))
HOURS = pd.date_range("2024-09-01", periods=50, freq="h", tz="Etc/GMT-2")


@pytest.mark.parametrize(
    ("times", "spelling"),
    [
        *((DAYS, s) for s in ("%y-%m-%d", "%d-%m-%y", "%m/%d/%y", "%d-%b-%y", "%b %d, %y")),
        *((DAYS[DAYS.day_of_week < 5], s) for s in ("%d/%m/%y", "%d.%m.%y")),
        *((MONTHS, s) for s in ("%y/%m/%d", "%b-%y", "%m.%Y", "%m/%Y", "%Y%m", "%Y-%m", "%b %Y")),
        *((OLD, s) for s in ("%d.%m.%y", "%b-%y", "%d-%b-%y")),
        *((WEEKS, s) for s in ("%G%V", "%G-%V", "%G-W%V", "%GW%V")),
        *((HOURS, f"%Y-%m-%d %H:%M {s}") for s in ("GMT+2", "UTC+02:00", "+2", "GMT+0200 (CEST)")),
        (HOURS, "%m/%d/%Y %I:%M %p GMT+2"),
        (HOURS, "%a %b %d %Y %T GMT+0200 (Central European Summer Time)"),
        (WEEKS, "%V/%G"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_dates_read_as_they_were_meant(read, times, spelling):
    text = pd.DataFrame({"date": times.strftime(spelling), "a": 1}).to_csv(index=False)
    panel = read(text, date_order="mdy" if "%p" in spelling else None)
    assert panel.times(slice(None)).tolist() == times.tolist()


@pytest.mark.parametrize(
    ("zone", "spelling"),
    [
        *((zone, "%Y-%m-%d %H:%M %Z") for zone in ZONES),
        ("Europe/Berlin", "%d.%m.%Y %H:%M (%Z)"),
        ("Europe/Berlin", "%Y-%m-%dT%H:%M:%S%Z"),
        ("America/New_York", "%m/%d/%Y %I:%M %p %Z"),
        ("America/New_York", "%a %b %d %H:%M:%S %Z %Y"),
        ("Asia/Kolkata", "%Y-%m-%d %H:%M:%S %z %Z"),
    ],
)
@pytest.mark.parametrize("case", [str, str.lower])
def test_zone_abbreviations_across_clock_changes(read, zone, spelling, case):
    times = pd.date_range("2024-09-20", "2024-11-10", freq="h", tz=zone)
    frame = pd.DataFrame({"date": times.strftime(spelling).map(case), "a": 1})
    found = read(frame.to_csv(index=False)).times(slice(None))
    assert found.astype(str).tolist() == times.astype(str).tolist()


@pytest.mark.parametrize("name", ["IST", "CST", "AST", "ET"])
def test_a_doubtful_zone_is_refused_by_name(read, name):
    with pytest.raises(ValueError, match=f"line 2: '{name}' does not name one time zone"):
        read(CLEAN.to_csv(date_format=f"%Y-%m-%d %H:%M {name}"))


@pytest.mark.parametrize(
    "spelling", ["%F %H:00-%H:00", "%F %H:00 - %H:59", "%F %H:00 CET+1", "%a %b %d %T +0100 %Y"]
)
def test_no_time_is_shifted_by_a_doubtful_offset(read, spelling):
    with pytest.raises(ValueError, match=r"line \d+: .* is not a date such as"):
        read(CLEAN.to_csv(date_format=spelling))


def by_hour(first, spelling="%Y-%m-%d", hour="{}"):
    """Three days with the hours from `first`, and the times that they stand for."""
    starts = pd.date_range("2024-01-30", periods=72, freq="h")
    hours = (starts.hour + first).map(hour.format)
    frame = pd.DataFrame({"Date": starts.strftime(spelling), "Hour": hours, "a": range(72)})
    return frame, frame[["a"]].set_index(starts + pd.Timedelta(hours=first))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("spelling", "hour"),
    [
        *((s, "{}") for s in ("%Y-%m-%d", "%d.%m.%y", "%d-%b-%y", "%Y%m%d", "%Y-%m-%d 00:00:00")),
        *(("%m/%d/%Y", hour) for hour in ("{:02}", "{:.1f}", "{}:00", "{:02}:00:00")),
    ],
)
def test_a_date_and_an_hour(read, first, spelling, hour):
    frame, expected = by_hour(first, spelling, hour)
    assert_reads_as(read(frame.to_csv(index=False)), expected)


def test_a_date_and_an_hour_in_parquet(tmp_path):
    frame, expected = by_hour(1)
    frame.astype({"Date": "M8[us]"}).to_parquet(tmp_path / "data.parquet")
    assert_reads_as(load_series(tmp_path / "data.parquet"), expected)


def test_the_hour_may_also_be_a_covariate(read):
    panel = read(by_hour(0)[0].to_csv(index=False), future_covariates=("hour",))
    assert (str(panel.clock), panel.values[25].tolist()) == ("1 hour", [25, 1])


@pytest.mark.parametrize(
    ("hour", "message"), [("25", "'2024-01-30 25:00' is not"), ("", "no time")]
)
def test_a_wrong_hour_is_refused(read, hour, message):
    with pytest.raises(ValueError, match=f"line 25.*{message}"):
        read(by_hour(1)[0].replace({"Hour": {"24": hour}}).to_csv(index=False))


def test_an_hour_beside_whole_times_or_single_days_is_no_part_of_them(read):
    assert read(CLEAN.assign(hour=TIMES.hour).to_csv()).ignored == ("hour",)
    assert read("date,hour\n2024-01-01,7\n2024-01-02,9\n").names == ("hour",)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%m/%d/%y", "%b %Y", "%Y", "%Y%m", "%m.%Y"])
@pytest.mark.parametrize(
    ("corner", "title", "rows"),
    [("store", "", 1), ("Date", "Sales\nUpdated,2024-03-01\n\n", 9), ("", "", 3)],
)
def test_dates_as_headers_give_a_series_a_row(read, spelling, corner, title, rows):
    dates = pd.date_range("2015", periods=6, freq="YS")
    frame = pd.DataFrame(1.5, pd.Index(list("abcdefghi")[:rows], name=corner), dates)
    text = title + frame.set_axis(dates.strftime(spelling), axis=1).to_csv()
    assert_reads_as(read(text, date_order="mdy"), frame.T)


def test_dates_as_headers_in_parquet(tmp_path):
    CLEAN.T.rename(columns=str).to_parquet(tmp_path / "data.parquet")
    assert_reads_as(load_series(tmp_path / "data.parquet"), CLEAN)


@pytest.mark.parametrize("header", ["date", "step"])
def test_series_may_be_named_like_years(read, header):
    times = TIMES if header == "date" else range(40)
    frame = pd.DataFrame(1.5, pd.Index(times, name=header), ["2001", "2002", "2003"])
    assert read(frame.to_csv()).names == ("2001", "2002", "2003")


def test_every_column_is_read_or_named_as_ignored(read):
    panel = read(CLEAN.assign(b=["n.a."] * 30 + [5] * 10, c="about 12", store=7).to_csv())
    assert (panel.names, panel.ignored) == (("7/a", "7/b"), ("c",))


def test_an_edited_file_is_read_again(read):
    assert read(TEXT).values[2, 0] == -699.5
    assert read(TEXT.replace("-699.5", "-123.5")).values[2, 0] == -123.5


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_any_amount_reads_back_in_any_convention(cents, marks):
    cells = [f"{x / 100:,.2f}".translate(str.maketrans(",.", marks)) for x in cents]
    numbers, decimal = read_numbers(pd.DataFrame({"a": cells}, dtype="string"), None)
    assert numbers["a"].tolist() == [x / 100 for x in cents]
    assert decimal == marks[1]
