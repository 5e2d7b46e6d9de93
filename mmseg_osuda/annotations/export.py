"""The files of one label option: a file, a directory, a zip archive, or a list of files and directories."""

import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from ..io.image_files import IMAGE_SUFFIXES, find_images
from ..utils.digests import compute_file_digest, compute_settings_digest
from ..utils.errors import InputError, format_error
from .annotation import Annotation, parse_path
from .class_map import ClassMap, find_class_list
from .label_options import LabelOptions

JPEG_SUFFIXES = frozenset(['.jpg', '.jpeg', '.jfif'])
MASK_SUFFIXES = IMAGE_SUFFIXES | {'.gif', '.pbm'}
DOCUMENT_SUFFIXES = frozenset(['.json', '.geojson', '.xml'])
_IMAGE_DIRECTORIES = ('images', 'JPEGImages')


@contextmanager
def translate_parse_errors(path: Path, format_name: str) -> Iterator[None]:
    """Turn any failure to read or parse a file into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f'{path} cannot be read ({error.strerror or error}). Pass a readable {format_name} file.'
        ) from error
    except Exception as error:  # A damaged file can hold any type and any value in any field.
        cause = f'it lacks {error}' if isinstance(error, KeyError) else format_error(error)
        raise InputError(f'{path} is not valid {format_name} ({cause}). Repair it, or export it again.') from error


def is_exported_image(relative_path: PurePath) -> bool:
    """Whether the file is where tools put their copies of the images."""
    is_document = relative_path.suffix.lower() in DOCUMENT_SUFFIXES
    return relative_path.parts[0] in _IMAGE_DIRECTORIES and len(relative_path.parts) > 1 and not is_document


class Export:
    """The files under ``root``, which the format modules claim in turn. An archive stays unpacked while this lives.

    Args:
        is_image: Tells whether a file of an export is one of the images, or a copy of one.
        mask_suffixes: The file types that may be masks.

    Attributes:
        annotations: What the formats have found.
        unsupported_files: The files of formats that are recognised but not read, with the format's name.
    """

    def __init__(
        self,
        paths: str | Path | Sequence[str | Path],
        options: LabelOptions,
        class_map: ClassMap,
        is_image: Callable[['Export', Path], bool] = lambda export, file: False,
        mask_suffixes: Collection[str] = MASK_SUFFIXES,
    ) -> None:
        self.options, self.class_map, self.is_image, self.mask_suffixes = options, class_map, is_image, mask_suffixes
        self.annotations: list[Annotation] = []
        self.unsupported_files: dict[Path, str] = {}
        self._claimed_files: set[Path] = set()
        self.paths = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
        for path in self.paths:
            if not path.exists() or (path.is_dir() and not any(path.iterdir())):
                raise InputError(
                    f'{path} {"is empty" if path.exists() else "does not exist"}. Pass the path of the labels.'
                )
        is_archive = len(self.paths) == 1 and self.paths[0].is_file() and self.paths[0].suffix.lower() == '.zip'
        self.archive = self.paths[0] if is_archive else None
        location = self._unpack_archive(self.archive) if self.archive else paths
        self.root, self.files, _ = find_images(location, suffixes=None)

    def __str__(self) -> str:
        return str(self.paths[0] if len(self.paths) == 1 else self.root)

    def make_temporary_directory(self) -> Path:
        """Return a directory that is deleted with this object."""
        directory = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return directory

    def _unpack_archive(self, archive_path: Path) -> Path:
        directory = self.make_temporary_directory() / archive_path.name
        try:
            with zipfile.ZipFile(archive_path) as archive:
                for member in archive.infolist():
                    member.filename = member.filename.replace('\\', '/')  # PowerShell writes backslashes.
                    if not member.is_dir() and not is_exported_image(parse_path(member.filename)):
                        archive.extract(member, directory)
        except Exception as error:  # Each decompressor has its own error types.
            raise InputError(
                f'{archive_path} cannot be unpacked ({format_error(error)}). Download it again, or pass it unpacked.'
            ) from error
        if not directory.exists():
            raise InputError(f'{archive_path} holds no labels. Export them again.')
        return directory

    def restore_paths(self, message: str) -> str:
        """Name unpacked files by their path in the archive."""
        return message.replace(str(self.root), str(self.archive)) if self.archive else message

    @contextmanager
    def restore_error_paths(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(self.restore_paths(str(error))) from error.__cause__

    def list_unclaimed_files(self, suffixes: Collection[str] | None = None) -> list[Path]:
        files = [file for file in self.files if file not in self._claimed_files]
        return [file for file in files if suffixes is None or file.suffix.lower() in suffixes]

    def has_label_suffix(self, file: Path) -> bool:
        """Whether the name ends in ``--label-suffix``, which may include the extension."""
        return any(
            name.casefold().endswith((self.options.label_suffix or '').casefold()) for name in (file.stem, file.name)
        )

    def claim_files(self, files: Iterable[Path]) -> None:
        """Record files that belong to a format without being an annotation's ``file``, such as its previews."""
        self._claimed_files.update(files)

    def add_annotations(self, annotations: Sequence[Annotation]) -> None:
        self.annotations += annotations
        self.claim_files(annotation.file for annotation in annotations)

    def list_label_files(self) -> list[Path]:
        """Return every file that the labels consist of. The order goes into the digest of a stored run."""
        if self.archive:
            return [self.archive]
        files = {annotation.file for annotation in self.annotations}
        class_lists = {annotation.class_list for annotation in self.annotations if annotation.class_list}
        return [*sorted(files), *sorted(self._claimed_files - files - class_lists), *sorted(class_lists)]

    def compute_options_digest(self) -> str:
        """Return a digest of what decides how the annotations' files are read: the options, and the other files."""
        annotation_files = {self.archive, *(annotation.file for annotation in self.annotations)}
        files = [file for file in self.list_label_files() if file not in annotation_files]
        files += [Path(self.options.class_map).expanduser()] if self.options.class_map else []
        return compute_settings_digest(
            [self.options.label_format, self.options.label_suffix, *map(compute_file_digest, files)]
        )

    def make_mask_annotations(
        self, masks: Sequence[Path], format_name: str, root: Path | None = None
    ) -> list[Annotation]:
        """Return the masks, each with the nearest class list at or below ``root``, by default the export's."""
        class_lists = {
            directory: find_class_list(directory, root or self.root) for directory in {mask.parent for mask in masks}
        }
        return [Annotation(mask, format_name, class_list=class_lists[mask.parent]) for mask in masks]

    def find_layout_masks(
        self, format_name: str, is_mask_directory: Callable[[Path], bool], preview_directories: Collection[str]
    ) -> list[Annotation]:
        """Return the masks of a layout in which the class list and the previews lie beside the masks' directory.

        The export may be the layout's root, the masks' directory, or a part of that.
        """
        files = {file: Path(os.path.abspath(file)) for file in self.list_unclaimed_files(self.mask_suffixes)}
        annotations = []
        for directory in sorted(
            filter(is_mask_directory, {parent for path in files.values() for parent in path.parents})
        ):
            previews = {directory.with_name(name) for name in preview_directories}
            self.claim_files(file for file, path in files.items() if previews.intersection(path.parents))
            masks = [file for file, path in files.items() if directory in path.parents]
            annotations += self.make_mask_annotations(masks, format_name, directory.parent)
        return annotations
