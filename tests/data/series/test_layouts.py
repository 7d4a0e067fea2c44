"""Tables in the layouts of public sources give the series that were put in, and advice works."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fnlab.data.series import Layout, read_records, to_panel

VALUES = np.random.default_rng(0).normal(100, 1, (48, 2)).round(2)


def series(times, *names):
    return pd.DataFrame(VALUES[:, : len(names)], times, list(names))


def every(freq, start="2001-01-01"):
    return pd.date_range(start, periods=len(VALUES), freq=freq)


HOURS, DAYS, WEEKS, MONTHS, QUARTERS, YEARS = map(every, ("h", "D", "7D", "MS", "QS", "YS"))
STEPS = pd.RangeIndex(len(VALUES))


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def spelled(times, **columns):
    """A column for each spelling of the times, and then the values."""
    cells = {name: times.strftime(x) if isinstance(x, str) else x for name, x in columns.items()}
    return pd.DataFrame(cells | {"v": VALUES[:, 0]})


def bars(column=0, name="{}"):
    close = VALUES[:, column]
    start = np.roll(close, 1)
    fields = {"Open": start, "High": np.maximum(start, close) + 0.25}
    fields |= {"Low": np.minimum(start, close) - 0.25, "Close": close, "Volume": 1000 + STEPS}
    return pd.DataFrame(fields).rename(columns=name.format)


def bars_at(times, name="{}", **columns):
    return pd.concat([spelled(times, **columns).drop(columns="v"), bars(name=name)], axis=1)


def across(header, **ids):
    return pd.concat([pd.DataFrame(ids), pd.DataFrame(VALUES.T, columns=header)], axis=1)


def by_year(header):
    rows = VALUES[:, 0].reshape(-1, len(header))
    return pd.DataFrame(rows, pd.Index(range(2001, 2001 + len(rows)), name="Year"), header)


MONTH_NAMES = list(MONTHS[:12].strftime("%b"))
TICKERS = pd.concat({"A": bars(0), "B": bars(1)}, axis=1, names=["Ticker", "Price"]).set_index(
    DAYS.rename("Date")
)
LONG = pd.concat(
    spelled(YEARS, TIME_PERIOD="%Y").assign(geo=name, v=VALUES[:, i]) for i, name in enumerate("AB")
)
LAYOUTS = {
    "row numbers and calendar": (
        csv(spelled(DAYS, No=STEPS + 1, date="%F", year="%Y", mnth="%m", weekday="%w")),
        series(DAYS, "v"),
    ),
    "a date in digits, and its parts": (
        csv(spelled(DAYS, year="%Y", month="%m", date="%Y%m%d")),
        series(DAYS, "v"),
    ),
    "year, month, day and hour": (
        csv(spelled(HOURS, No=STEPS, year="%Y", month="%-m", day="%-d", hour="%-H")),
        series(HOURS, "v"),
    ),
    "short names of parts": (
        csv(spelled(HOURS, YEAR="%Y", MO="%m", DY="%d", HR="%H", minute="0")),
        series(HOURS, "v"),
    ),
    "day of the year": (csv(spelled(DAYS, YEAR="%Y", DOY="%j")), series(DAYS, "v")),
    "year and week": (csv(spelled(WEEKS, Year="%G", Week="%V")), series(WEEKS, "v")),
    "year and month name": (csv(spelled(MONTHS, Year="%Y", Month="%B")), series(MONTHS, "v")),
    "year and period": (csv(spelled(MONTHS, Year="%Y", Period="M%m")), series(MONTHS, "v")),
    "year and decimal year": (
        csv(spelled(MONTHS, year="%Y", month="%m", decimal=2001.04 + STEPS / 12), sep=" "),
        series(MONTHS, "v"),
    ),
    "year and quarter": (
        csv(spelled(QUARTERS, Year="%Y", Quarter=QUARTERS.quarter.map("Q{}".format))),
        series(QUARTERS, "v"),
    ),
    "year by month": (
        "Anomalies\n" + by_year(MONTH_NAMES).assign(Annual="***").to_csv(),
        series(MONTHS, "value"),
    ),
    "year by month, with no header": (
        " 2001  2004\n" + by_year(MONTH_NAMES).to_csv(header=False, sep=" ") + "-99.9\nIndex 3.4",
        series(MONTHS, "value"),
    ),
    "year by month, with no name for the years": (
        by_year(MONTH_NAMES).to_string(index_names=False),
        series(MONTHS, "value"),
    ),
    "year by month, with marks for no value and a row of means": (
        by_year(MONTH_NAMES).to_csv() + "2005" + ",-99.99,M,-999" * 4 + "\nMean" + ",100" * 12,
        series(MONTHS, "value"),
    ),
    "row names that the header leaves out": (
        spelled(DAYS, date="%F").to_csv(index_label=False, sep="\t"),
        series(DAYS, "v"),
    ),
    "year by month in Spanish": (
        by_year(["Ene", *MONTH_NAMES[1:3], "Abr", *MONTH_NAMES[4:11], "Dic"]).assign(X=1).to_csv(),
        series(MONTHS, "value"),
    ),
    "month by year, with totals": (
        by_year(MONTH_NAMES).assign(Total=1200).T.rename_axis("Month").to_csv(),
        series(MONTHS, "value"),
    ),
    "year by Roman quarter": (
        by_year(["I", "II", "III", "IV"]).to_csv(),
        series(QUARTERS, "value"),
    ),
    "bars under other names": (
        csv(bars_at(DAYS, Data="%F").set_axis(["Data", "Otw", "Max", "Min", "Zam", "Wol"], axis=1)),
        series(DAYS, "data"),
    ),
    "numbered weeks and a total": (
        csv(across([f"Week {i}" for i in STEPS], SKU=["A", "B"]).assign(Total=4800)),
        series(STEPS, "A", "B"),
    ),
    "a comment above spaced values": (
        "# two loads in kW\n" + csv(series(STEPS, "a", "b"), sep=" ", header=False),
        series(STEPS, "column 1", "column 2"),
    ),
    "year by month number": (by_year(range(1, 13)).to_csv(), series(MONTHS, "value")),
    "month by year": (
        by_year(MONTH_NAMES).T.rename_axis("Month").to_csv(),
        series(MONTHS, "value"),
    ),
    "year by quarter": (by_year(["Q1", "Q2", "Q3", "Q4"]).to_csv(), series(QUARTERS, "value")),
    "bars with no header": (
        csv(bars_at(HOURS, date="%Y.%m.%d", time="%H:%M"), header=False),
        series(HOURS, "data"),
    ),
    "bars with no header and no colons": (
        csv(bars_at(HOURS, date="%Y%m%d", time="%H%M%S"), header=False),
        series(HOURS, "data"),
    ),
    "bars at epochs, with no header": (
        csv(bars_at(HOURS, time=HOURS.as_unit("ms").asi8), header=False),
        series(HOURS.tz_localize("UTC"), "data"),
    ),
    "times with no colons": (
        csv(bars_at(HOURS, DATE="%Y%m%d", TIME=HOURS.hour * 100)),
        series(HOURS, "data"),
    ),
    "prefixed bars": (csv(bars_at(DAYS, "AAPL.{}", Date="%F")), series(DAYS, "data")),
    "bars in camel case": (csv(bars_at(DAYS, "Bid{}", Date="%F")), series(DAYS, "data")),
    "closes below a row of fields": (
        TICKERS.swaplevel(axis=1)[["Close"]].to_csv(),
        series(DAYS, "A", "B"),
    ),
    "columns that pandas numbered": (
        pd.DataFrame(VALUES.T, ["A", "B"]).to_csv(),
        series(STEPS, "A", "B"),
    ),
    "dates across, with a blank label": (
        csv(across(DAYS.strftime("%-m/%-d/%Y"), State=["", "x"], Country=["A", "B"])),
        series(DAYS, "A", "B"),
    ),
    "bars with a price": (
        csv(bars_at(DAYS, Date="%F").rename(columns={"Close": "Price"})),
        series(DAYS, "data"),
    ),
    "tickers below fields": (TICKERS.swaplevel(axis=1).to_csv(), series(DAYS, "A", "B")),
    "tickers above fields": (TICKERS.to_csv(), series(DAYS, "A", "B")),
    "one ticker below fields": (TICKERS[["A"]].swaplevel(axis=1).to_csv(), series(DAYS, "data")),
    "tickers in names": (
        csv(bars_at(DAYS, "{}_A", Date="%F").join(bars(1, "{}_B"))),
        series(DAYS, "A", "B"),
    ),
    "a date of publication": (
        csv(LONG.assign(**{"LAST UPDATE": "14/03/24 23:00:00"})),
        series(YEARS, "A", "B"),
    ),
    "numbered columns": (
        csv(across([f"V{i + 2}" for i in STEPS], V1=["A", "B"])),
        series(STEPS + 2, "A", "B"),
    ),
    "numbered days": (
        csv(across([f"d_{i}" for i in STEPS], state="CA", id=["A", "B"], item=["x", "y"])),
        series(STEPS, "A", "B"),
    ),
    "numbered days and ids": (
        csv(across([f"d_{i}" for i in STEPS], id=[1, 2])),
        series(STEPS, "1", "2"),
    ),
    "years across, and in the names": (
        csv(across(YEARS.year, Indicator=["GDP (2010 $)", "GDP (2015 $)"])),
        series(YEARS, "GDP (2010 $)", "GDP (2015 $)"),
    ),
    "a target beside bars": (
        csv(bars_at(DAYS, "oil_{}", Date="%F").assign(target=VALUES[:, 0])),
        series(DAYS, "target"),
    ),
    "years across": (
        '"Source","WDI",\n\n"Updated","2024-06-28",\n\n'
        + csv(across(YEARS.year, Country=["A", "B"], Code=["a", "b"])).replace("\n", ",\n"),
        series(YEARS, "A", "B"),
    ),
    "years in text across": (
        csv(across(YEARS.strftime("%Y [YR%Y]"), Country=["A", "B"])) + ",,\nData from: WDI 2024\n",
        series(YEARS, "A", "B"),
    ),
    "flagged numbers across": (
        csv(across(MONTHS.strftime("%Y-%m "), **{"geo\\TIME": ["A", "B"]}), sep="\t")[:-1] + " p",
        series(MONTHS, "A", "B"),
    ),
    "values alone": (csv(series(STEPS, "a", "b")), series(STEPS, "a", "b")),
    "values with no header": (csv(series(STEPS, "a"), header=False), series(STEPS, "column 1")),
    "keys and values alone": (
        csv(series(STEPS, "A", "B").melt(var_name="id")),
        series(STEPS, "A", "B"),
    ),
    "a total with no label": (csv(spelled(DAYS, Day="%F")) + ",4800\n", series(DAYS, "v")),
    "a total first, and a note": (
        csv(spelled(DAYS, Day="%F")).replace("v\n", "v\nTotal,4800\n") + "Source: our shop\n",
        series(DAYS, "v"),
    ),
}


def assert_reads_as(path, expected, **layout):
    panel = to_panel(read_records(path, Layout(**layout)))
    assert panel.names == tuple(expected)
    assert panel.times(slice(None)).tolist() == expected.index.tolist() * expected.shape[1]
    np.testing.assert_allclose(panel.values[:, 0], expected.to_numpy().T.ravel())


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_series(tmp_path, name):
    text, expected = LAYOUTS[name]
    (path := tmp_path / "data.txt").write_text(text)
    assert_reads_as(path, expected)


PLAIN = spelled(MONTHS, date=MONTHS)
WRITERS = {
    "data.csv.gz": lambda path: PLAIN.to_csv(path, index=False, encoding="utf-16"),
    "data.json": lambda path: PLAIN.to_json(path, date_format="iso"),
    "data.jsonl": lambda path: PLAIN.to_json(path, orient="records", lines=True, date_format="iso"),
    "split.json": lambda path: series(MONTHS, "v").to_json(path, orient="split", date_format="iso"),
    "index.json": lambda path: PLAIN.to_json(path, orient="index", date_format="iso"),
    "arrow.parquet": PLAIN.astype({"date": pd.ArrowDtype(pa.timestamp("s"))}).to_parquet,
    "days.parquet": PLAIN.astype({"date": pd.ArrowDtype(pa.date32())}).to_parquet,
    "periods.parquet": PLAIN.assign(date=MONTHS.to_period()).to_parquet,
    "index.parquet": series(MONTHS.to_period(), "v").to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_its_series(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_reads_as(tmp_path / name, series(MONTHS, "v"))


def test_bars_as_lists_in_json(tmp_path):
    bars_at(HOURS, time=HOURS.as_unit("ms").asi8).to_json(tmp_path / "a.json", orient="values")
    assert_reads_as(tmp_path / "a.json", series(HOURS.tz_localize("UTC"), "a"))


def test_tickers_in_parquet(tmp_path):
    TICKERS.to_parquet(tmp_path / "data.parquet")
    assert_reads_as(tmp_path / "data.parquet", series(DAYS, "A", "B"))


def test_numbered_files_are_shards_unless_their_times_overlap(tmp_path):
    PLAIN[:20].to_parquet(tmp_path / "part-9.parquet", index=False)
    PLAIN[20:].to_parquet(tmp_path / "part-10.parquet", index=False)
    assert_reads_as(tmp_path, series(MONTHS, "v"))
    PLAIN.to_parquet(tmp_path / "part-9.parquet", index=False)
    assert set(read_records(tmp_path, Layout()).groups) == {"part-9", "part-10"}


def test_columns_that_only_resemble_other_layouts_stay_series(tmp_path):
    levels = pd.DataFrame(np.tile(VALUES, 5) * np.arange(1, 11), DAYS).add_prefix("s")
    (path := tmp_path / "data.csv").write_text(
        levels.rename(columns={"s0": "NO", "s1": "hr", "s2": "day"}).to_csv()
    )
    assert len(read_records(path, Layout()).targets) == 10
    path.write_text(levels.to_csv(header=False))
    assert len(read_records(path, Layout()).targets) == 10
    path.write_text(csv(levels))
    assert len(read_records(path, Layout()).targets) == 10


ADVICE = {
    "a rare spelling": (
        csv(spelled(MONTHS, period="%YM%m")),
        {"time_format": "%YM%m"},
        series(MONTHS, "v"),
    ),
    "a rare spelling across": (
        csv(across(MONTHS.strftime("%YM%m"), geo=["A", "B"])),
        {"time_format": "%YM%m"},
        series(MONTHS, "A", "B"),
    ),
    "quarters": (
        csv(spelled(QUARTERS, when=QUARTERS.to_period().strftime("T%q de %Y"))),
        {"time_format": "T%q de %Y"},
        series(QUARTERS, "v"),
    ),
    "weeks": (
        csv(spelled(WEEKS, when="KW %V/%Y")),
        {"time_format": "KW %V/%Y"},
        series(WEEKS, "v"),
    ),
    "spans": (
        csv(spelled(HOURS, MTU="%d.%m.%Y %H:00 - %H:59")),
        {"time_format": "%d.%m.%Y %H:%M"},
        series(HOURS, "v"),
    ),
    "a month with a short year": (
        csv(spelled(YEARS, date="%b-%y")[:30]),
        {"time_format": "%b-%y"},
        series(YEARS, "v")[:30],
    ),
    "two columns of dates": (
        csv(spelled(DAYS, ordered="%F", shipped=DAYS.shift(2))),
        {"time_column": "ordered"},
        series(DAYS, "v"),
    ),
    "parts under other names": (
        csv(spelled(MONTHS, year="%Y", maand="%m")),
        {"time_column": ("year", "maand"), "time_format": "%Y %m"},
        series(MONTHS, "v"),
    ),
    "parts that are all under other names": (
        csv(spelled(HOURS, YY="%Y", MM="%m", DD="%d", hh="%H")),
        {"time_column": ("YY", "MM", "DD", "hh"), "time_format": "%Y %m %d %H"},
        series(HOURS, "v"),
    ),
    "the order of a date": (
        csv(spelled(YEARS, date="%d/%m/%Y")),
        {"date_order": "dmy"},
        series(YEARS, "v"),
    ),
    "the decimal mark": (
        csv(spelled(DAYS, date="%F"), sep=";", decimal=",", float_format="%.3f"),
        {"decimal": ","},
        series(DAYS, "v"),
    ),
    "codes that are mostly numbers": (
        csv(spelled(DAYS, date="%F", holiday=["0"] * 47 + ["a"])),
        {"targets": ("v",)},
        series(DAYS, "v"),
    ),
    "keys that are numbers": (
        csv(LONG.replace({"geo": {"A": 1, "B": 2}})),
        {"series_columns": ("geo",)},
        series(YEARS, "1", "2"),
    ),
    "keys with no times": (
        csv(series(STEPS, "m1", "m2").melt(var_name="machine")),
        {"series_columns": ("machine",)},
        series(STEPS, "m1", "m2"),
    ),
}


@pytest.mark.parametrize("name", ADVICE)
def test_following_a_refusals_advice_reads_the_file(tmp_path, name):
    text, options, expected = ADVICE[name]
    (path := tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError) as refusal:
        to_panel(read_records(path, Layout()))
    assert all(f"--{option}" in str(refusal.value) for option in options)
    assert_reads_as(path, expected, **options)


def test_following_the_advice_on_zones_and_on_folders(tmp_path):
    times = pd.date_range("2024-04-06", periods=48, freq="h", tz="America/Santiago")
    (path := tmp_path / "a.csv").write_text(csv(spelled(times, time="%F %R")))
    with pytest.raises(ValueError, match="--timezone"):
        to_panel(read_records(path, Layout()))
    assert_reads_as(path, series(times.tz_localize(None), "v"), timezone="America/Santiago")

    path.write_text(csv(PLAIN))
    (tmp_path / "b.csv").write_text(csv(PLAIN.assign(v=VALUES[:, 1], w=0.5)))
    with pytest.raises(ValueError, match="--targets"):
        read_records(tmp_path, Layout())
    assert_reads_as(tmp_path, series(MONTHS, "a", "b"), targets=("v",))


@pytest.mark.parametrize("columns", ["Year", ("Year", "Quarter"), ("Quarter", "Year")])
def test_naming_the_parts_of_a_time_changes_nothing(tmp_path, columns):
    text, expected = LAYOUTS["year and quarter"]
    (path := tmp_path / "data.csv").write_text(text)
    assert_reads_as(path, expected, time_column=columns)
