"""Steps, sessions and clock changes, against pandas' own calendars."""

import numpy as np
import pandas as pd
import pytest

from fnlab.data.series import Layout, load_framed, load_series, read_records, to_panel

NEW_YORK = "America/New_York"


def bars(start, end, zone=NEW_YORK, opens="09:30", closes="15:30"):
    times = pd.date_range(start, end, freq="30min", tz=zone)
    times = times[times.indexer_between_time(opens, closes)]
    return times[times.day_of_week < 5]


@pytest.fixture
def write(tmp_path):
    def to_file(times, name="data.csv"):
        pd.DataFrame({"time": times, "v": np.arange(len(times))}).to_csv(
            tmp_path / name, index=False
        )
        return tmp_path / name

    return to_file


def coming(path, count, future=None, **layout):
    panel = to_panel(read_records(path, Layout(**layout)), ahead=count, future=future)
    assert not np.isnan(panel.values[~panel.coming]).any()
    return panel.times(panel.coming).tolist()


CALENDARS = {
    **{
        freq: pd.date_range("2019-01-31", periods=90, freq=freq)
        for freq in (
            "250ms",
            "7min",
            "h",
            "D",
            "B",
            "W-WED",
            "2W",
            "28D",
            "MS",
            "ME",
            "QS",
            "QE",
            "YS",
        )
    },
    "the 15th": pd.date_range("2019-01-01", periods=90, freq="MS") + pd.Timedelta(days=14),
    "three days a week": pd.bdate_range("2024-01-01", periods=90, freq="C", weekmask="Mon Wed Fri"),
    "six days a week": pd.bdate_range("2024-01-01", periods=90, freq="C", weekmask="1111110"),
    "steps": pd.RangeIndex(5, 455, 5),
    "hours over clock changes": pd.date_range(
        "2023-10-20", "2024-03-31 09:00", freq="h", tz="Europe/Berlin"
    ),
    "days over clock changes": pd.date_range("2023-10-01", "2024-04-05", tz="Europe/Berlin"),
    "sessions": bars("2023-10-01", "2024-03-12"),
    "sessions in UTC": bars("2023-10-01", "2024-03-12").tz_convert("UTC"),
    "sessions in unmarked UTC": bars("2023-10-01", "2024-03-12").tz_convert(None),
    "sessions over midnight": bars("2024-01-01", "2024-06-04", "Australia/Sydney").tz_convert(
        "UTC"
    ),
    "a week of sessions": bars("2024-01-08", "2024-01-17"),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_has_no_gaps_and_is_continued(write, name):
    times = CALENDARS[name]
    assert coming(write(times[:-20]), 20) == times[-20:].tolist()


def test_a_repeated_hour_is_two_steps(write):
    times = pd.date_range("2023-10-20", "2023-11-09", freq="h", tz="Europe/Berlin").tz_localize(
        None
    )
    for layout in (Layout(), Layout(timezone="Europe/Berlin")):
        panel = load_series(write(times), layout)
        assert panel.values[:, 0].tolist() == list(range(len(times)))
        assert panel.times(slice(None)).tolist() == times.tolist()
    with pytest.raises(ValueError, match="02:00:00 comes twice"):
        load_series(write(np.random.default_rng(0).permutation(times)))


def test_holidays_and_early_closes_are_not_missing_but_a_lost_bar_is(write):
    times = bars("2024-01-01", "2024-03-01")
    early = (times.day == 17) & (times.hour > 12)
    times = times[(times.day != 15) & ~early]
    panel = load_series(write(times.delete(100)))
    assert panel.times(slice(None)).tolist() == times.tolist()
    assert np.flatnonzero(np.isnan(panel.values)).tolist() == [100]
    assert panel.times(panel.opens).tolist() == times[times.indexer_at_time("09:30")].tolist()


@pytest.mark.parametrize("columns", [{}, {"series": "v"}])
def test_listed_times_step_over_a_holiday(write, tmp_path, columns):
    days = pd.bdate_range("2024-09-02", "2024-12-31").drop(pd.Timestamp("2024-12-25"))
    pd.DataFrame({"time": days, **columns}).to_csv(tmp_path / "future.csv", index=False)
    args = write(days[:-5]), 4, tmp_path / "future.csv"
    assert coming(*args, prices=True) == days[-5:-1].tolist()
    assert coming(*args) == pd.bdate_range("2024-12-24", periods=4).tolist()


DAYS = pd.bdate_range("2023-01-02", "2024-02-23", name="date")


def test_an_omitted_holiday_is_a_blank_one_unless_the_values_are_prices(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "data.csv"
    table = pd.DataFrame({"calls": rng.normal(100, 2, 300)}, DAYS)
    table.iloc[[20, 21, 77, 150]] = np.nan
    table.dropna().to_csv(path)
    np.testing.assert_allclose(load_framed(path, Layout())[0].values, table)

    walk = np.exp((table / 100 - 1).cumsum()).dropna()
    for name, returns, steps in [("a", None, 296), ("close", None, 296), ("close", False, 300)]:
        walk.set_axis([name], axis=1).to_csv(path)
        assert len(load_framed(path, Layout(), returns=returns)[0].values) == steps


def test_a_far_time_is_counted_in_steps_or_refused(write):
    data, friday = write(DAYS), write(["2024-03-01"], "friday.csv")
    pd.read_csv(friday)[["time"]].to_csv(friday, index=False)
    assert coming(data, 5, friday) == pd.bdate_range("2024-02-26", periods=5).tolist()
    with pytest.raises(ValueError, match="more than the horizon"):
        coming(data, 4, friday)
    with pytest.raises(ValueError, match="skips 4 open days before 2024-03-01"):
        coming(data, 5, friday, prices=True)
    data = write(bars("2024-01-01", "2024-02-24"))
    with pytest.raises(ValueError, match="skips 6 open days"):
        coming(data, 5, write(bars("2024-03-05", "2024-03-06"), "later.csv"))


def test_omitted_zeros_read_as_the_full_file(tmp_path):
    days = pd.date_range("2024-01-01", periods=200, name="date")
    sold = np.random.default_rng(0).poisson(0.5, (200, 2))
    sold[0], sold[-1], sold[-9:, 0] = 1, 1, 0
    table = pd.DataFrame(sold, days, ["jam", "tea"]).melt(var_name="item", ignore_index=False)
    table.to_csv(tmp_path / "full.csv")
    table[table["value"] > 0].assign(offer=1).to_csv(tmp_path / "some.csv")
    panel = load_series(tmp_path / "some.csv", Layout(missing="zero", targets=("value",)))
    assert panel.digest == load_series(tmp_path / "full.csv").digest
    with pytest.raises(ValueError, match="steps with no offer"):
        load_series(tmp_path / "some.csv", Layout(missing="zero", future_covariates=("offer",)))


def test_each_series_keeps_its_own_week(write, tmp_path):
    write(pd.bdate_range("2024-01-01", "2024-05-31"), "shares.csv")
    write(pd.date_range("2024-01-01", "2024-05-31"), "coins.csv")
    assert [time.day for time in coming(tmp_path, 2)] == [1, 2, 3, 4]


def test_a_late_logger_keeps_its_step(write):
    times = pd.date_range("2024-01-01", periods=300, freq="10min")
    panel = load_series(
        write(times + pd.to_timedelta(np.random.default_rng(0).integers(0, 20, 300), "s"))
    )
    assert (str(panel.clock), len(panel.values)) == ("10 minutes", 300)


def test_a_stray_time_costs_little(write):
    times = pd.date_range("2024-01-01", periods=500, freq="s").insert(0, pd.Timestamp("1970-01-01"))
    panel = load_series(write(times))
    assert len(panel.values) < 2000
    assert panel.values[-500:, 0].tolist() == list(range(1, 501))


def test_a_run_refuses_another_step(write):
    clock = load_series(write(CALENDARS["h"])).clock
    with pytest.raises(ValueError, match="a row every 1 day, and the run every 1 hour"):
        load_series(write(CALENDARS["D"]), clock=clock)
