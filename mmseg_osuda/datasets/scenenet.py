"""SceneNet RGB-D, with SUN RGB-D's 13 classes."""

import heapq
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.registry import DATASETS

from ..io.image_files import open_image
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError
from ..utils.files import read_json, write_json
from ..utils.progress import track_progress
from .downloaded import DownloadedDataset, SampleFiles
from .scenenet_metadata import read_instance_tables, read_wordnet_table
from .sun import SUNRGBDDataset

INDEX_FORMAT = 1
_MAX_INSTANCES = 1 << 16


@DATASETS.register_module()
class SceneNetDataset(DownloadedDataset):
    """The SceneNet frames with the highest class counts.

    Args:
        toolkit: A copy of github.com/jmccormac/pySceneNetRGBD; by default in ``data_root``.
        max_frames: The number of frames to select; ``None`` for all.
        index_file: The file that caches the selection, which requires reading the labels; by default in ``data_root``.
    """

    METAINFO = SUNRGBDDataset.METAINFO
    LAYOUT = (
        '{split}/SHARD/TRAJECTORY/photo/0.jpg and instance/0.png, '
        'scenenet_rgbd_{split}*.pb (there or in {split}_protobufs/), and pySceneNetRGBD/'
    )

    def __init__(
        self, toolkit: str | None = None, max_frames: int | None = 50_000, index_file: str | None = None, **kwargs: Any
    ) -> None:
        self.toolkit, self.max_frames, self.index_file = toolkit, max_frames, index_file
        super().__init__(**kwargs)

    def iterate_samples(self) -> Iterator[SampleFiles]:
        pattern = f'scenenet_rgbd_{self.split}*.pb'
        protobuf_paths = sorted([*self.root.glob(pattern), *self.root.glob(f'{self.split}_protobufs/{pattern}')])
        if not protobuf_paths:
            raise self.make_layout_error(f'{self.root} has no {pattern}')
        wordnet_table = read_wordnet_table(Path(self.toolkit or self.root / 'pySceneNetRGBD'))
        id_tables = {
            trajectory: id_table
            for path in protobuf_paths
            for trajectory, id_table in read_instance_tables(path, wordnet_table)
            if (self.root / self.split / trajectory).is_dir()  # Shards are separate downloads, so some may be absent.
        }
        for trajectory, frame in self._select_frames(id_tables):
            image_path = self.root / self.split / trajectory / 'photo' / f'{frame}.jpg'
            yield SampleFiles(image_path, self._get_label_path(trajectory, frame), id_tables[trajectory])

    def _get_label_path(self, trajectory: str, frame: str) -> Path:
        return self.root / self.split / trajectory / 'instance' / f'{frame}.png'

    def _list_frames(self, trajectory: str) -> list[str]:
        return sorted(path.stem for path in (self.root / self.split / trajectory).glob('photo/[0-9]*.jpg'))

    def _select_frames(self, id_tables: Mapping[str, bytes]) -> list[tuple[str, str]]:
        """Return (trajectory, frame) pairs, from the index file if it is up to date."""
        if self.max_frames is None:
            return [(trajectory, frame) for trajectory in id_tables for frame in self._list_frames(trajectory)]
        path = Path(self.index_file or self.root / f'{self.split}_richest_{self.max_frames}.json')
        hex_tables = {trajectory: id_table.hex() for trajectory, id_table in id_tables.items()}
        cache_key = dict(format=INDEX_FORMAT, max_frames=self.max_frames, tables=hex_tables)
        index = read_json(path) if path.exists() else {}
        if index.get('made_from') != cache_key:
            try:
                write_json(path, {})  # Detects an unwritable path before the slow search.
            except OSError as error:
                raise InputError(
                    f'{path} cannot be written ({error.strerror}). Set index_file to a writable path.'
                ) from error
            index = dict(made_from=cache_key, frames=self._find_top_frames(id_tables, self.max_frames))
            write_json(path, index)
        return index['frames']

    def _find_top_frames(self, id_tables: Mapping[str, bytes], frame_count: int) -> list[tuple[str, str]]:
        """Return the ``frame_count`` frames with the highest class counts.

        A trajectory's class count bounds those of its frames, so trajectories with low counts are not read.
        """
        class_counts = {trajectory: len(set(id_table) - {IGNORE_INDEX}) for trajectory, id_table in id_tables.items()}
        trajectories = sorted(id_tables, key=lambda trajectory: (-class_counts[trajectory], trajectory))
        heap: list[tuple[int, str, str]] = []
        for trajectory in track_progress(trajectories, 'Selecting SceneNet frames', len(trajectories)):
            if len(heap) == frame_count and heap[0][0] >= class_counts[trajectory]:
                continue
            id_table = np.frombuffer(id_tables[trajectory].ljust(_MAX_INSTANCES, bytes([IGNORE_INDEX])), np.uint8)
            for frame in self._list_frames(trajectory):
                with open_image(self._get_label_path(trajectory, frame)) as instances:
                    instance_ids = np.flatnonzero(np.bincount(np.asarray(instances).ravel()))
                entry = len(set(id_table[instance_ids].tolist()) - {IGNORE_INDEX}), trajectory, frame
                (heapq.heappush if len(heap) < frame_count else heapq.heappushpop)(heap, entry)
        return sorted((trajectory, frame) for _, trajectory, frame in heap)
