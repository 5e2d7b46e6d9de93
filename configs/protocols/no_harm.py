"""The change in mIoU from the default commands, per case, for docs/results.md.

The published ERFNet is expected in checkpoints/erfnet, as config.py and model.pth.
"""

import runpy
from pathlib import Path

fields = runpy.run_path(str(Path(__file__).with_name('fields.py')))
SHIFTS, SOURCES = fields['SHIFTS'], fields['SOURCES']
DOMAIN_FIELDS = {domain: field for field, *domains in SHIFTS for domain in domains} | dict(munster='streets')
ERFNET = Path('checkpoints/erfnet').absolute()
CITYSCAPES_TO_STREETS = [3, 4, 1, 1, 7, 2, 6, 6, 5, 5, 0, 9, 10, 8, 8, 8, 8, 10, 10]
COLUMNS = ['Source', 'Δ norm update', 'Δ adapt', 'Δ label', 'Δ predict --adapt', 'Δ source domain', 'Δ * to best norm']
COLUMNS += ['Advised', 'Advice correct', 'Δ forced adapt']

source_runs = {
    run['column']: run for run in fields['runs'] if run['table'] == SOURCES[0] and run['column'] in DOMAIN_FIELDS
}
CONVERGED = 'converged dubai_dark'
source_runs[CONVERGED] = dict(source_runs['dubai_dark'], column=CONVERGED, config='../examples/fcn_r18_converged.py')
runs = list(source_runs.values())


def get_split(domain, split):
    """Return the image and label directories. DRIVE has no test split, so its training split is used."""
    root, split = f'data/{DOMAIN_FIELDS[domain]}/{domain}', 'train' if domain == 'drive' else split
    return [f'{root}/images/{split}', f'{root}/labels/{split}']


def add_case(table, model, target, count=None, first=None):
    """Add a case with the target's training images: all, ``count`` evenly spaced ones, or the ``first`` ones."""
    images, labels = get_split(target, 'train')
    if count:
        images = fields['select_training_images'](DOMAIN_FIELDS[target], target, count)
    if first:
        images = list(map(str, sorted(Path(images).glob('*.jpg'))[:first])) or images
    source = 'munster' if model == 'ERFNet' else model.split()[-1]
    case = dict(images=images, labels=labels, test=get_split(target, 'test'), source_test=get_split(source, 'test'))
    row = f'{model}→{target}' + (f', first {first}' if first else f', {count} images' if count else '')
    run = dict(table=table, row=row, column='mIoU', metric=None, details=COLUMNS)
    if model == 'ERFNet':
        options = dict(load_from=str(ERFNET / 'model.pth'), no_harm=dict(case, class_map=CITYSCAPES_TO_STREETS))
        runs.append(dict(run, config=str(ERFNET / 'config.py'), options=options))
    else:
        trained = source_runs[model]
        run.update(config=trained['config'], options=dict(trained['options'], no_harm=case))
        runs.append(dict(run, checkpoints=dict(load_from=(*SOURCES, model, 0))))


for _, source, target in SHIFTS:
    add_case('Eleven shifts', source, target, count=61 if target == 'day' else None)
for target in ('day', 'dusk', 'sim_rain', 'munster'):
    add_case('Fully trained', 'ERFNet', target, count=61 if target == 'day' else None)
for target in ('dubai_bright', 'dubai_dark'):
    add_case('Fully trained', CONVERGED, target)
for source in dict.fromkeys(source for _, source, _ in SHIFTS):
    add_case('No shift', source, source, count=60 if DOMAIN_FIELDS[source] == 'streets' else None)
for count in (5, 20, 40):
    add_case('Small folders', CONVERGED, 'dubai_bright', count)
    add_case('Small folders', 'ERFNet', 'munster', count)
for source, target in (('kvasir', 'clinicdb'), ('sim', 'dusk')):
    add_case('Small folders', source, target, 5)
    add_case('Small folders', source, target, first=30)
