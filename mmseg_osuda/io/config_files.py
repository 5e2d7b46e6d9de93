"""Reading and writing MMEngine configs."""

import ast
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.utils import import_modules_from_strings

from ..compat import find_mmseg_configs
from ..migrations import migrate_config
from ..utils.errors import InputError, format_error
from ..utils.files import write_text


def get_shipped_configs_directory() -> Path:
    """Return this project's ``configs`` directory: inside the wheel, or next to the package in a checkout."""
    package = Path(__file__).parents[1]
    return package / 'configs' if (package / 'configs').is_dir() else package.parent / 'configs'


@contextmanager
def _extend_sys_path(*directories: Path) -> Iterator[None]:
    entries = [str(directory) for directory in directories]
    sys.path.extend(entries)
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)


def read_config(path: str | Path | Config) -> Config:
    """Load a config file, or copy a ``Config``, and import its ``custom_imports``.

    The working directory and the config's directory are on ``sys.path`` during the import.

    Raises:
        InputError: If the file is missing, or executing it raises any exception.
    """
    file = Path((path.filename or '.') if isinstance(path, Config) else path).expanduser()
    if not (isinstance(path, Config) or file.is_file()):
        raise InputError(f'{path} does not exist. Pass the path of an MMSeg config file.')
    try:
        with find_mmseg_configs(), _extend_sys_path(Path.cwd(), file.absolute().parent):
            config = deepcopy(path) if isinstance(path, Config) else Config.fromfile(file, import_custom_modules=False)
            if imports := config.get('custom_imports'):  # MMEngine skips them in a lazy-import config.
                import_modules_from_strings(get_custom_imports(config), imports.get('allow_failed_imports', False))
            return migrate_config(config)
    except Exception as error:
        hint = "Pass an MMSeg 1.x config whose _base_ files exist, such as the copy in the model's work directory."
        if isinstance(error, ImportError):
            hint = 'Install its custom_imports, or add their directory to PYTHONPATH.'
        raise InputError(f'{file} does not load as a config ({format_error(error)}). {hint}') from error


def get_custom_imports(config: Config) -> list[str]:
    names = (config.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)


def parse_option_value(text: str) -> Any:
    """Parse one ``--cfg-options`` value. MMEngine's parser would leave ``dict(...)`` and ``{...}`` as strings."""
    if not text.lstrip('[( ').startswith(('dict(', '{')):
        return DictAction._parse_iterable(text)
    try:
        return _evaluate_literal(ast.parse(text.strip(), mode='eval').body)
    except (SyntaxError, ValueError, TypeError) as error:
        raise InputError(f"--cfg-options: {text} is not a literal such as dict(type='Name', size=1).") from error


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate ``node`` like ``ast.literal_eval``, with support for ``dict(key=value)``."""
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict' and not node.args:
        return {keyword.arg: _evaluate_literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return (list if isinstance(node, ast.List) else tuple)(map(_evaluate_literal, node.elts))
    return ast.literal_eval(node)


def map_values(function: Callable[[Any], Any], node: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples with ``function`` applied to every leaf value."""
    if isinstance(node, Mapping):
        return {key: map_values(function, item) for key, item in node.items()}
    if isinstance(node, list | tuple):
        items = [map_values(function, item) for item in node]
        return tuple(items) if isinstance(node, tuple) else items
    return function(node)


def _to_import_path(value: Any) -> Any:
    """Replace a class or function, as in a lazy-import config, with its import path."""
    return f'{value.__module__}.{value.__qualname__}' if callable(value) else value


def write_config(path: Path, config: Config) -> None:
    text = Config(map_values(_to_import_path, config.to_dict())).pretty_text
    # MMEngine expands {{...}} anywhere in a config file, even inside a file name.
    write_text(path, text.replace('{{', r'{\x7b').replace('{{', r'\x7b{'))
