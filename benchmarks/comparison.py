"""Turns the ``runs.csv`` of configs/protocols/baselines.py into gains over the source model: tables and a chart."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from mmseg_osuda.experiments.grid_tables import format_change, format_markdown

# The mean over the seeds of the change in mIoU, by table, row and column.
Gains = dict[str, dict[str, dict[str, float]]]
_SOURCE_ROW = 'Source'
_OUR_ROW_PREFIXES = ('Default', 'Predictor', 'predict --adapt')


def read_gains(path: Path) -> Gains:
    """Return the gains of the runs whose column has a run of the source model."""
    scores = defaultdict(list)
    with path.open(encoding='utf-8', newline='') as file:
        for run in csv.DictReader(file):
            scores[run['table'], run['row'], run['column']].append(float(run['value']))
    source_scores = {column: mean(values) for (_, row, column), values in scores.items() if row == _SOURCE_ROW}
    gains: Gains = defaultdict(lambda: defaultdict(dict))
    for (table, row, column), values in scores.items():
        if row != _SOURCE_ROW and column in source_scores:
            gains[table][row][column] = mean(values) - source_scores[column]
    return gains


def list_columns(rows: dict[str, dict[str, float]]) -> list[str]:
    return list(dict.fromkeys(column for cells in rows.values() for column in cells))


def format_table(title: str, rows: dict[str, dict[str, float]]) -> str:
    """Return a Markdown table. A row that lacks a column has no mean, which would not be comparable."""
    columns, lines = list_columns(rows), []
    for row, cells in rows.items():
        row_mean = format_change(mean(cells.values())) if len(cells) == len(columns) else ''
        lines.append([row, *(format_change(cells[name]) if name in cells else '' for name in columns), row_mean])
    return format_markdown([title, *columns, 'Mean'], lines)


def draw_chart(gains: Gains) -> Figure:
    """Draw a bar for the mean of each row that has all of its table's columns, and a point for each column."""
    tables = {
        title: {row: list(cells.values()) for row, cells in rows.items() if len(cells) == len(list_columns(rows))}
        for title, rows in gains.items()
    }
    heights = [len(rows) + 1 for rows in tables.values()]
    figure = Figure((7.5, 0.3 * sum(heights) + 0.8), layout='constrained')
    panels = figure.subplots(len(tables), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(panels, tables.items(), strict=True):
        for row, values in rows.items():
            label = f'{row}  {format_change(mean(values))}'
            axes.barh(label, mean(values), color='#2171b5' if row.startswith(_OUR_ROW_PREFIXES) else '#bdbdbd')
            axes.plot(values, [label] * len(values), '.', color='black', markersize=4)
        axes.axvline(0, color='black', linewidth=0.8)
        axes.invert_yaxis()
        axes.set_title(title, loc='left', fontweight='bold', fontsize=10)
        axes.spines[['top', 'right']].set_visible(False)
    panels[-1].set_xlabel('Change in test mIoU. A bar is the mean, and a point is one shift')
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('runs', type=Path, help='the runs.csv that `mmseg-osuda grid` wrote')
    parser.add_argument('--chart', type=Path, help='save the chart as this PNG or SVG')
    arguments = parser.parse_args()
    if not (gains := read_gains(arguments.runs)):
        parser.error(f"{arguments.runs} has no method beside a source model. Run the protocol's `Source` rows too.")
    print('\n'.join(format_table(*item) for item in gains.items()))
    if arguments.chart:
        draw_chart(gains).savefig(arguments.chart, dpi=120)


if __name__ == '__main__':
    main()
