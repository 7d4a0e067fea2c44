"""Time series: reading tables, aligning them to regular steps, and cutting them into windows."""

from fnlab.data.series.clock import Clock
from fnlab.data.series.demand import demand
from fnlab.data.series.framing import Framing, fit_framing, load_framed, split_times
from fnlab.data.series.layout import Layout
from fnlab.data.series.order import sample
from fnlab.data.series.panel import Panel, load_series, to_panel
from fnlab.data.series.records import read_records
from fnlab.data.series.windows import Batch, Windows

__all__ = [
    "Batch",
    "Clock",
    "Framing",
    "Layout",
    "Panel",
    "Windows",
    "demand",
    "fit_framing",
    "load_framed",
    "load_series",
    "read_records",
    "sample",
    "split_times",
    "to_panel",
]
