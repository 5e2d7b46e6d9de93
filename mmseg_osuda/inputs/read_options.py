"""The command options that control how images are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..utils.errors import InputError

FIT = 'fit'
_MIN_SCALE, _MAX_SCALE = 1 / 16, 8


@dataclass(frozen=True)
class ReadOptions:
    """``--scale``, ``--bands``, ``--range``, ``--nodata`` and ``--keep-all-images``.

    ``bits`` is the bit depth of uint16 files, if the config of a resumed run sets one.
    """

    scale: float | str | None = None
    bands: Sequence[int] | None = None
    value_range: Sequence[float] | None = None
    nodata: float | None = None
    keep_all_images: bool = False
    bits: int | None = None

    def __post_init__(self) -> None:
        for name in ('bands', 'value_range'):  # An array has no truth value.
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))
        scale = self.scale
        if scale is not None and (scale != FIT if isinstance(scale, str) else not _MIN_SCALE <= scale <= _MAX_SCALE):
            raise InputError(f'--scale is {scale!r}. Give a number from {_MIN_SCALE} to {_MAX_SCALE}, or {FIT}.')
        if self.bands and min(self.bands) < 1:
            raise InputError(f'--bands has {min(self.bands)}. Bands are numbered from 1.')
        limits = self.value_range
        if limits and not (len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf):
            raise InputError(f'--range is {limits}. Give the value for black, and then a higher one for white.')

    def apply_to_loader(self, loader: dict, channels: int) -> dict:
        """Return the ``loader`` config with these options, for a model with ``channels`` input channels."""
        arguments: dict[str, Any] = dict(
            bands=list(map(int, self.bands or ())), value_range=list(map(float, self.value_range or ())), bits=self.bits
        )
        arguments = {key: value for key, value in arguments.items() if value}
        if self.nodata is not None and math.isfinite(self.nodata):  # NaN and infinity are always no-data.
            arguments['nodata'] = float(self.nodata)
        if arguments and loader['type'] != 'LoadRasterImage':
            raise InputError(
                "--bands, --range and --nodata do not apply to a config's custom loader. Change it instead."
            )
        if self.bands and len(self.bands) not in ({channels} if loader['color_type'] == 'unchanged' else {1, 3}):
            raise InputError(f'--bands names {len(self.bands)} band(s), but the model takes {channels}.')
        return loader | arguments


DEFAULT_READ_OPTIONS = ReadOptions()
