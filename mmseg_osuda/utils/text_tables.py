"""Formats scores as a table for a terminal."""

import math
from collections.abc import Mapping


def format_score_table(heading: str, unit: str, scores: Mapping[str, float | None], decimals: int = 2) -> str:
    """Return two aligned columns. A score that is ``None`` or NaN is a dash."""
    rows = [(heading, unit)]
    rows += [(name, '-' if x is None or math.isnan(x) else f'{x:.{decimals}f}') for name, x in scores.items()]
    width = max(len(name) for name, _ in rows)
    return '\n'.join(f'{name:<{width}}  {score:>{max(len(unit), 6)}}' for name, score in rows)
