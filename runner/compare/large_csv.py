"""Reads the numbers of a large CSV file with Arrow. `logs` cannot, since it also runs where there is no Arrow."""

from __future__ import annotations

from array import array

import numpy as np
import pyarrow
import pyarrow.csv
from numpy.typing import NDArray

from runner.logs.options import CsvLayout
from runner.logs.table import LAST_STEP, Column


def read_numbers(layout: CsvLayout) -> dict[int, Column] | None:
    """The wanted columns that have any value. None unless each of their cells is empty or a plain number."""
    path, delimiter, lines_before, width, wanted, counters = layout
    names = [str(column) for column in range(width)]
    types = {str(column): pyarrow.float64() for column in wanted}
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=lines_before, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
        )
    except pyarrow.ArrowInvalid:
        return None
    columns = {}
    for index in wanted:
        cells = table[str(index)]
        values = cells.drop_null().to_numpy()
        if len(values):
            rows = np.flatnonzero(cells.is_valid().to_numpy()) if cells.null_count else None
            columns[index] = Column(
                range(len(values)) if rows is None else array("q", rows.astype(np.int64).tobytes()),
                (_as_a_range(values) if index in counters else None) or array("d", values.tobytes()),
            )
    return columns


def _as_a_range(steps: NDArray[np.float64]) -> range | None:
    """Evenly spaced whole steps need no further checks, and no room."""
    if len(steps) < 2 or not 0 <= steps[0] < steps[1] <= steps[-1] < LAST_STEP:
        return None
    first, interval = int(steps[0]), int(steps[1] - steps[0])
    if interval and np.array_equal(steps, first + interval * np.arange(len(steps))):
        return range(first, first + interval * len(steps), interval)
    return None
