"""SUN RGB-D with 13 classes, as published at github.com/ankurhanda/sunrgbd-meta-data."""

from collections.abc import Iterator

from mmseg.registry import DATASETS

from ..io.mask_files import create_default_palette
from .downloaded import DownloadedDataset, SampleFiles, build_id_table

CLASSES = (
    'bed', 'books', 'ceiling', 'chair', 'floor', 'furniture', 'objects',
    'picture', 'sofa', 'table', 'tv', 'wall', 'window',
)  # fmt: skip
SUN_ID_TABLE = build_id_table(range(1, 14), 14)


@DATASETS.register_module()
class SUNRGBDDataset(DownloadedDataset):
    """Each archive is extracted to a directory named after it, because file numbers restart in each split."""

    METAINFO = dict(classes=CLASSES, palette=create_default_palette(len(CLASSES)))
    LAYOUT = 'SUNRGBD-{split}_images/img-000001.jpg and {split}13labels/img13labels-000001.png'

    def iterate_samples(self) -> Iterator[SampleFiles]:
        for image_path in self.root.glob(f'SUNRGBD-{self.split}_images/img-*.jpg'):
            label_name = f'img13labels-{image_path.stem.removeprefix("img-")}.png'
            yield SampleFiles(image_path, self.root / f'{self.split}13labels' / label_name, SUN_ID_TABLE)
