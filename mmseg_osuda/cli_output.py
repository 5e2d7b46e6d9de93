"""Prints the result of a command, as text or as JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .utils.text_tables import format_score_table

# The key of the JSON object, for each command whose function returns a plain value.
_JSON_KEYS = dict(
    predict='masks', label='masks', ask='page', convert='files', configs='files', demo='miou', grid='tables'
)


def print_json(command: str, result: Any) -> None:
    if command in _JSON_KEYS:
        content = {_JSON_KEYS[command]: result}
    else:
        content = asdict(result) if command == 'adapt' else result.as_json()
    print(json.dumps(content, default=str))


def _print_adaptation(result: Any) -> None:
    summary = result.summary
    if not summary:
        print(f'Wrote {result.config}\nRun it with tools/train.py or dist_train.sh, then finish with --resume.')
        return
    proxies, validation, selection = summary['proxies'], summary['validation'], summary['selection']
    for note in summary['refiner_notes']:
        print(note)
    is_adapted = not selection or selection['kept'] == 'adapted'
    if selection:
        name = 'previous' if 'previous' in summary['files'] and not is_adapted else selection['kept']
        print(f'Kept the {name} model: {selection["reason"]}.')
    if validation:
        line = f'Validation mIoU: {validation["before"]["miou"]:.2f} before, {validation["after"]["miou"]:.2f} after'
        if validation['adapted'] not in (None, validation['after']):
            line += f'; the trained weights in adapted.pth score {validation["adapted"]["miou"]:.2f}'
        print(line)
    if source_domain := summary['source_domain']:
        print(f'Source-domain mIoU: {source_domain["before"]:.2f} before, {source_domain["after"]:.2f} after')
    elif selection and is_adapted:
        print('The new model usually scores lower on its source domain. Keep the source model for that.')
    if is_adapted:
        print(f'Pixels changed (a proxy, not accuracy): {proxies["changed_pixels"]:.1%}')
    if proxies['vanished_classes']:
        print(f'Classes that vanished: {", ".join(proxies["vanished_classes"])}')
    print(f'Model:  {result.model}\nReport: {result.report}')


def print_text(command: str, arguments: Mapping[str, Any], result: Any) -> None:
    if command == 'adapt':
        _print_adaptation(result)
    elif command in ('predict', 'label'):
        print(f'Wrote {len(result)} mask(s) and overlay(s) in {arguments["out"]}')
    elif command == 'ask':
        print(f'Open {result} in a browser, and save your answers. Then give that file to adapt as --answers.')
    elif command in ('convert', 'configs'):
        print('Wrote', *result)
    elif command == 'evaluate' and arguments['labels'] is not None:
        print(format_score_table('Class', 'IoU', result.iou))
        print(f'mIoU {result.miou:.2f}')
    elif command == 'demo':
        print()
        print(format_score_table('On generated night scenes', 'mIoU', result))
        for name in ('before_after.png', 'report.html'):
            print(*sorted(Path(arguments['out']).glob(f'*/{name}')), sep='\n')
    else:
        print(result)
