"""Finds a DINOv2's files, in a directory or on the Hugging Face hub."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ...utils.digests import ENCODER_FILE_NAMES, compute_file_digest, compute_settings_digest
from ...utils.errors import InputError
from ...utils.files import read_json

DEFAULT_ENCODER = 'facebook/dinov2-small'
# A commit cannot change, so its downloaded copy is opened without a request.
_PINNED_COMMITS = {DEFAULT_ENCODER: 'ed25f3a31f01632728cabb09d1542f84ab7b0056'}
_CONFIG, _WEIGHTS = ENCODER_FILE_NAMES
PREPROCESSOR_FILE_NAME = 'preprocessor_config.json'
_MODEL_TYPES = ('dinov2', 'dinov2_with_registers')


@dataclass(frozen=True)
class EncoderFiles:
    """An encoder's local files.

    Args:
        preprocessor: The content of ``preprocessor_config.json``; empty if there is none.
        commit: The hub's; ``None`` for a directory.
    """

    name: str
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    weights: Path
    commit: str | None

    def compute_revision(self) -> str:
        """Return an identifier of the config and the weights. A directory's can change, so its weights are hashed."""
        return self.commit or compute_settings_digest([self.config, compute_file_digest(self.weights)])


def find_encoder(name: str) -> EncoderFiles:
    """Return the files in the directory ``name``, or of that hub name, which is downloaded on first use.

    Raises:
        InputError: They are missing, damaged, or not those of a supported DINOv2.
    """
    try:
        directory, commit = Path(name).expanduser(), None
        if not directory.is_dir():
            directory = _download_encoder(name)
            commit = directory.name  # The hub's client keeps each commit's files in a directory of that name.
        preprocessor_path = directory / PREPROCESSOR_FILE_NAME
        preprocessor = dict(read_json(preprocessor_path)) if preprocessor_path.exists() else {}
        files = EncoderFiles(name, dict(read_json(directory / _CONFIG)), preprocessor, directory / _WEIGHTS, commit)
        with safe_open(files.weights, 'pt') as stored:
            stored.get_slice('embeddings.cls_token')
    except Exception as error:  # The hub client's errors have no common base across its versions.
        raise build_damaged_encoder_error(name, error) from error
    if files.config.get('model_type') not in _MODEL_TYPES or files.config.get('use_swiglu_ffn'):
        raise InputError(
            f'The encoder {name} is not supported. Use a small, base or large DINOv2, with or without registers.'
        )
    return files


def build_damaged_encoder_error(name: str, cause: Exception) -> InputError:
    return InputError(
        f'The encoder {name} is missing or damaged ({type(cause).__name__}). Put its {_CONFIG} and {_WEIGHTS} in a '
        'directory and pass --encoder DIR (model.refiner.encoder in a config), or do without: --encoder none.'
    )


def _download_encoder(name: str) -> Path:
    """Return the directory of the pinned commit, or else of the newest one, in the hub client's cache."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import EntryNotFoundError

    def download_file(file_name: str, commit: str | None) -> Path:
        # Recent clients make a request in `hf_hub_download`, even for a commit that they have.
        if commit and isinstance(cached := try_to_load_from_cache(name, file_name, revision=commit), str):
            return Path(cached)
        return Path(hf_hub_download(name, file_name, revision=commit))

    directory = download_file(_CONFIG, _PINNED_COMMITS.get(name)).parent
    download_file(_WEIGHTS, directory.name)
    if name != DEFAULT_ENCODER:  # Its file declares ImageNet's normalisation, which is the default.
        with suppress(EntryNotFoundError):
            download_file(PREPROCESSOR_FILE_NAME, directory.name)
    return directory
