"""The street scene data sets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from .downloaded import DownloadedDataset, SampleFiles, build_id_table

# Each table maps label file ids to Cityscapes' 19 training classes.
_CITYSCAPES_ID_TABLE = build_id_table((7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33), 35)
_SYNTHIA_ID_TABLE = build_id_table((3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11), 23)
_TRAIN_ID_TABLE = build_id_table(range(19), 19)


@DATASETS.register_module()
class GTA5Dataset(DownloadedDataset):
    METAINFO = CityscapesDataset.METAINFO
    LAYOUT = 'images/00001.png and labels/00001.png'
    ALLOW_MISSING_LABELS = True
    BLANK_IMAGE_STEMS = ('15188', '17705')

    def iterate_samples(self) -> Iterator[SampleFiles]:
        for image_path in self.root.glob('images/*.png'):
            if image_path.stem not in self.BLANK_IMAGE_STEMS:
                yield SampleFiles(image_path, self.root / 'labels' / image_path.name, _CITYSCAPES_ID_TABLE)


@DATASETS.register_module()
class SynthiaDataset(DownloadedDataset):
    """SYNTHIA-RAND-CITYSCAPES."""

    METAINFO = CityscapesDataset.METAINFO
    LAYOUT = 'RGB/0000000.png and GT/LABELS/0000000.png'
    IDS_IN_RED = True

    def iterate_samples(self) -> Iterator[SampleFiles]:
        for image_path in self.root.glob('RGB/*.png'):
            yield SampleFiles(image_path, self.root / 'GT' / 'LABELS' / image_path.name, _SYNTHIA_ID_TABLE)


class _CityscapesLike(DownloadedDataset):
    """Images are ``*_{IMAGE_DIRECTORY}.png`` under that directory. Labels mirror them under ``LABEL_DIRECTORY``."""

    METAINFO = CityscapesDataset.METAINFO
    IMAGE_DIRECTORY, LABEL_DIRECTORY = 'rgb_anon', 'gt'

    def _list_images(self, subdirectory: str) -> list[Path]:
        """List the images in ``subdirectory`` and its children, except ``*_ref``, the clear daytime references."""
        pattern, root = f'*_{self.IMAGE_DIRECTORY}.png', self.root / self.IMAGE_DIRECTORY / subdirectory
        directories = [root, *(child for child in root.glob('*') if not child.name.endswith('_ref'))]
        return [image_path for directory in directories for image_path in directory.glob(pattern)]

    def _pair_with_labels(self, images: Sequence[Path]) -> Iterator[SampleFiles]:
        for image_path in images:
            relative_path = image_path.relative_to(self.root / self.IMAGE_DIRECTORY)
            relative_stem = str(relative_path).removesuffix(f'{self.IMAGE_DIRECTORY}.png')
            stem = f'{self.root / self.LABEL_DIRECTORY / relative_stem}{self.LABEL_DIRECTORY}'
            if (label_path := Path(f'{stem}_labelIds.png')).is_file():
                yield SampleFiles(image_path, label_path, _CITYSCAPES_ID_TABLE)
            else:
                yield SampleFiles(image_path, Path(f'{stem}_labelTrainIds.png'), _TRAIN_ID_TABLE)


@DATASETS.register_module()
class RawCityscapesDataset(_CityscapesLike):
    IMAGE_DIRECTORY, LABEL_DIRECTORY = 'leftImg8bit', 'gtFine'
    LAYOUT = 'leftImg8bit/{split}/CITY/*_leftImg8bit.png and gtFine/{split}/CITY/*_gtFine_label[Train]Ids.png'

    def iterate_samples(self) -> Iterator[SampleFiles]:
        return self._pair_with_labels(self._list_images(self.split))


@DATASETS.register_module()
class RawDarkZurichDataset(_CityscapesLike):
    """The night images. Only ``split='val'`` has labels."""

    LAYOUT = 'rgb_anon/{split}/night/SEQUENCE/*_rgb_anon.png and gt/val/night/SEQUENCE/*_gt_labelTrainIds.png'

    def iterate_samples(self) -> Iterator[SampleFiles]:
        return self._pair_with_labels(self._list_images(f'{self.split}/night'))


@DATASETS.register_module()
class ACDCDataset(_CityscapesLike):
    """``conditions`` are any of fog, night, rain and snow; by default all. A flattened copy has no conditions."""

    LAYOUT = 'rgb_anon/[CONDITION/]{split}/[SEQUENCE/]*_rgb_anon.png and the same under gt/ as *_gt_labelTrainIds.png'

    def __init__(self, conditions: Sequence[str] | str | None = None, **kwargs: Any) -> None:
        self.conditions = [conditions] if isinstance(conditions, str) else conditions
        super().__init__(**kwargs)

    def iterate_samples(self) -> Iterator[SampleFiles]:
        conditions = self.conditions or ('fog', 'night', 'rain', 'snow')
        images_by_condition = {condition: self._list_images(f'{condition}/{self.split}') for condition in conditions}
        if self.conditions is None and not any(images_by_condition.values()):
            return self._pair_with_labels(self._list_images(self.split))
        if missing := [condition for condition, images in images_by_condition.items() if not images]:
            raise self.make_layout_error(
                f'{self.root} has no images for {", ".join(missing)}; `conditions` selects which to use'
            )
        return self._pair_with_labels([image_path for images in images_by_condition.values() for image_path in images])


@DATASETS.register_module()
class CamVidDataset(DownloadedDataset):
    """The 11-class version that was published with SegNet."""

    METAINFO = dict(
        classes=(
            'sky', 'building', 'pole', 'road', 'pavement', 'tree', 'sign', 'fence', 'car', 'pedestrian', 'bicyclist',
        ),
        palette=[CityscapesDataset.METAINFO['palette'][index] for index in (10, 2, 5, 0, 1, 8, 7, 4, 13, 11, 12)],
    )  # fmt: skip
    LAYOUT = '{split}/NAME.png and {split}annot/NAME.png'

    def iterate_samples(self) -> Iterator[SampleFiles]:
        table = build_id_table(range(11), 12)
        for image_path in self.root.glob(f'{self.split}/*.png'):
            yield SampleFiles(image_path, self.root / f'{self.split}annot' / image_path.name, table)
