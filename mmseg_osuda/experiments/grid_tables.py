"""Formats a protocol's results as Markdown and CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from ..utils.files import write_text

# A metric whose name starts with this is a change. It is printed with its sign, its mean and its worst value.
CHANGE_PREFIX = 'Δ'

# The values of the repeats, by (row, column).
Cells = dict[tuple[str, str], list[float]]


class RunResult(NamedTuple):
    """A finished run. ``metric`` and ``details`` are those of the protocol's entry, and ``metrics`` has every value."""

    table: str
    row: str
    column: str
    repeat: str
    metric: str | None
    details: Sequence[str]
    metrics: Mapping[str, float]


def _format_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator='\n').writerows(rows)
    return text.getvalue()


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ['---'] * len(header), *rows]
    return ''.join('| ' + ' | '.join(text.replace('|', r'\|') for text in line) + ' |\n' for line in lines)


def _format_number(value: float, sign: str = '') -> str:
    return f'{round(value, 1) + 0:{sign}.1f}'.replace('-', '−')


def format_change(value: float) -> str:
    return _format_number(value, '+')


def _format_cell(values: Sequence[float], column: str = '') -> str:
    if not values:
        return ''
    text = format_change(mean(values)) if column.startswith(CHANGE_PREFIX) else _format_number(mean(values))
    return f'{text} ± {stdev(values):.1f}' if len(values) > 1 else text


def _list_axes(cells: Cells) -> tuple[list[str], list[str]]:
    return list(dict.fromkeys(row for row, _ in cells)), list(dict.fromkeys(column for _, column in cells))


def _format_main_table(title: str, cells: Cells) -> str:
    (rows, columns), lines = _list_axes(cells), []
    for row in rows:
        values = [cells.get((row, column), []) for column in columns]
        lines.append([row, *map(_format_cell, values), f'{mean(map(mean, values)):.1f}' if all(values) else ''])
    return format_markdown([title, *columns, 'Mean'], lines)


def _format_detail_table(title: str, cells: Cells) -> str:
    rows, columns = _list_axes(cells)
    lines = [[row, *(_format_cell(cells.get((row, column), []), column) for column in columns)] for row in rows]
    if changes := [column for column in columns if column.startswith(CHANGE_PREFIX)]:
        means = {name: mean(mean(cells[row, name]) for row in rows if (row, name) in cells) for name in changes}
        lines.append(['Mean', *(_format_cell([means[name]], name) if name in means else '' for name in columns)])
    return format_markdown([title, *columns], lines)


def _format_worst_changes(results: Sequence[RunResult]) -> Iterator[str]:
    changes = defaultdict(list)
    for result in results:
        for name, value in result.metrics.items():
            if name.startswith(CHANGE_PREFIX):
                changes[name].append((value, f'{result.table}: {result.row}'))
    if worst := {name: min(values) for name, values in changes.items()}:
        lines = [[name, _format_cell([value], name), run] for name, (value, run) in worst.items()]
        yield format_markdown(['Change', 'Worst', 'Run'], lines)


def _compute_statistics(values: Sequence[float]) -> tuple[object, ...]:
    return len(values), mean(values), stdev(values) if len(values) > 1 else ''


def write_tables(results: Sequence[RunResult], output_directory: Path) -> str:
    """Write ``results.md`` and the CSV files that docs/protocols.md lists, and return the Markdown."""
    main: dict[str, Cells] = defaultdict(lambda: defaultdict(list))
    details: dict[str, Cells] = defaultdict(lambda: defaultdict(list))
    all_metrics, runs = defaultdict(list), []
    for table, row, column, repeat, metric, patterns, metrics in results:
        if metric:
            main[table][row, column].append(metrics[metric])
            runs.append((table, row, column, repeat, metric, metrics[metric]))
        for name in (name for pattern in patterns for name in metrics if fnmatchcase(name, pattern)):
            details[f'{table}, {column}'][row, name].append(metrics[name])
        for name, value in metrics.items():
            all_metrics[table, row, column, name].append(value)
    cell_keys, statistics = ('table', 'row', 'column'), ('runs', 'mean', 'std')
    cell_rows = [(table, *key, *_compute_statistics(values)) for table in main for key, values in main[table].items()]
    metric_rows = [(*key, *_compute_statistics(values)) for key, values in all_metrics.items()]
    files: dict[str, list[Sequence[object]]] = {
        'runs.csv': [(*cell_keys, 'repeat', 'metric', 'value'), *runs],
        'results.csv': [(*cell_keys, *statistics), *cell_rows],
        'metrics.csv': [(*cell_keys, 'metric', *statistics), *metric_rows],
    }
    for name, rows in files.items():
        write_text(output_directory / name, _format_csv(rows))
    tables = [_format_main_table(*item) for item in main.items()]
    tables += [_format_detail_table(*item) for item in details.items()]
    markdown = '\n'.join([*tables, *_format_worst_changes(results)])
    write_text(output_directory / 'results.md', markdown)
    return markdown
