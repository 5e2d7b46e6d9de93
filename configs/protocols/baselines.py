"""The default recipe beside the field's standard methods, on the eleven shifts and ERFNet. See docs/research.md."""

import runpy
from pathlib import Path

from mmseg_osuda.io.config_files import read_config

no_harm = runpy.run_path(str(Path(__file__).with_name('no_harm.py')))
fields = no_harm['fields']
# The default recipe's number of crops, given source data. DACS draws them in pairs of a source and a target crop.
SOURCE_SCHEDULE = {'schedule.least_crops': 1200, 'schedule.least': 200}
PAIR_SCHEDULE = {'schedule.least_crops': 600, 'schedule.least': 100, 'schedule.per_image': 2}
SOURCE_FREE_OPTIONS = {'optim_wrapper.optimizer.lr': 1e-5}  # From baseline_tuning.py, on one shift.
# Each row's arguments of `adapt`, and each row's test-time adapter.
FOLDER_METHODS = {
    'Default': dict(),
    'Default, GPU schedule': dict(options={'schedule.factor': 4, 'by_size.label_one_in': 1}),
    'Norm update': dict(method='norm-update'),
    'Half norm update': dict(method='norm-update', options={'default_hooks.norm_update.prior': 0.5}),
    'TENT': dict(method='tent'),
    'CoTTA': dict(method='cotta'),
    'Mean teacher': dict(method='dacs', options=SOURCE_FREE_OPTIONS),
    'Mean teacher with MIC': dict(method='mic', options=SOURCE_FREE_OPTIONS),
}
SOURCE_METHODS = {
    'Default': dict(),
    'FDA': dict(method='fda', options=SOURCE_SCHEDULE),
    'DACS': dict(method='dacs', options=PAIR_SCHEDULE),
    'DACS with MIC': dict(method='mic', options=PAIR_SCHEDULE),
}
STREAM_METHODS = {
    'PTN': dict(type='TestTimeAdapter', method='ptn'),
    'TENT': dict(type='TestTimeAdapter', method='tent'),
    'TENT, mixed statistics': dict(type='TestTimeAdapter', method='tent', prior=16 / 17),
    'CoTTA': dict(type='CoTTAAdapter'),
    'CoTTA, stored statistics': dict(type='CoTTAAdapter', prior=1),
}

runs = fields['runs']
runs[:] = [run for run in runs if run['table'] == fields['SOURCES'][0] and run['column'] in fields['source_keys']]


def get_adapt_arguments(options=(), **arguments):
    """Return arguments of `adapt` that train on as many crops as the default does on a CPU, on any device."""
    schedule = {} if arguments.get('method') == 'norm-update' else {'schedule.factor': 1}
    if 'method' not in arguments:
        schedule['by_size.label_one_in'] = 2
    return dict(arguments, options=schedule | dict(options))


def get_case(table, shift):
    _, source, target = shift
    return fields['Case'](table, f'{source}→{target}', shift, fields['source_keys'][source])


def add_folder_run(shift, row, seed=0, **arguments):
    get_case('A folder', shift).add_adapt_run(row, seed, **get_adapt_arguments(**arguments))


def add_source_run(shift, row, **arguments):
    arguments |= fields['get_source_arguments'](*shift[:2])
    get_case('A folder and source labels', shift).add_adapt_run(row, **get_adapt_arguments(**arguments))


def add_stream_run(shift, row, adapter, passes=1):
    case = get_case('A stream' if passes == 1 else f'A stream, pass {passes}', shift)
    fields['add_run'](case.table, row, case.column, *shift, test_only=True, checkpoints=dict(load_from=case.model))
    config, options = read_config(Path(__file__).parent / runs[-1]['config']), runs[-1]['options']
    config.merge_from_dict({key: options.pop(key) for key in list(options) if key.startswith('model.')})
    options.update(model=dict(adapter, segmentor=config.model.to_dict(), _delete_=True), test_passes=passes)


def add_erfnet_run(target, row, arguments=None):
    images, labels = no_harm['get_split'](target, 'test')
    options = dict(load_from=str(no_harm['ERFNET'] / 'model.pth'))
    options['test_set'] = dict(images=images, labels=labels, class_map=no_harm['CITYSCAPES_TO_STREETS'])
    if arguments is not None:
        count = dict(day=61, dusk=62)[target]
        images = fields['select_training_images']('streets', target, count)
        options['adapt'] = get_adapt_arguments(images=images, seed=0, **arguments)
    runs.append(
        dict(table='ERFNet', row=row, column=target, config=str(no_harm['ERFNET'] / 'config.py'), options=options)
    )


for shift in fields['SHIFTS']:
    field, _, target = shift
    for row, arguments in FOLDER_METHODS.items():
        for seed in range(3 if row == 'Default' else 1):
            add_folder_run(shift, row, seed, **arguments)
    add_folder_run(shift, 'Default, 100 answers', user=dict(questions=100))
    for row, arguments in SOURCE_METHODS.items():
        add_source_run(shift, row, **arguments)
    add_source_run(shift, 'Default, one image', images=fields['select_training_images'](field, target, 1))
    get_case('A stream', shift).add_evaluate_runs()
    # What `Predictor(adapt=True)` builds for these models. Only the street models were trained at random scales.
    predictor = dict(type='TwoViewAdapter', flip=True, zoom=1.5 if field == 'streets' else 1)
    for row, adapter in {'Predictor': predictor, **STREAM_METHODS}.items():
        for passes in (1, 10):
            add_stream_run(shift, row, adapter, passes)
for target in ('day', 'dusk'):
    add_erfnet_run(target, 'Source')
    for row, arguments in FOLDER_METHODS.items():
        add_erfnet_run(target, row, arguments)
