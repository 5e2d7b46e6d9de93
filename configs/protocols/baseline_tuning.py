"""A search over the settings of the standard methods of baselines.py, on four shifts. See docs/research.md."""

import runpy
from pathlib import Path

baselines = runpy.run_path(str(Path(__file__).with_name('baselines.py')))
SHIFTS = [
    ('aerial', 'dubai_bright', 'dubai_dark'),
    ('polyps', 'kvasir', 'clinicdb'),
    ('streets', 'day', 'dusk'),
    ('streets', 'sim', 'sim_rain'),
]
LEARNING_RATES = (1e-5, 6e-5, 2e-4)
TENT_LEARNING_RATES = (1e-5, 1e-4, 1e-3)

runs = baselines['runs']
runs[:] = [run for run in runs if run['table'] == 'Source models' and run['column'] in {shift[1] for shift in SHIFTS}]


def get_options(lr, norm_stats='batch'):
    return {'optim_wrapper.optimizer.lr': lr, 'model.norm_stats': norm_stats}


for shift in SHIFTS:
    for lr in LEARNING_RATES:
        for norm_stats in ('batch', 'frozen'):
            row, options = f'MIC, {lr:g}, {norm_stats}', get_options(lr, norm_stats)
            baselines['add_source_run'](shift, row, method='mic', options=baselines['PAIR_SCHEDULE'] | options)
            baselines['add_folder_run'](shift, row, method='mic', options=options)
            options |= {'model.momentum_warm_up': False}
            baselines['add_folder_run'](shift, f'{row}, no warm-up', method='mic', options=options)
        options = get_options(lr)
        baselines['add_folder_run'](shift, f'CoTTA, {lr:g}', method='cotta', options=options)
        baselines['add_source_run'](shift, f'FDA, {lr:g}', method='fda', options=baselines['SOURCE_SCHEDULE'] | options)
        baselines['add_stream_run'](shift, f'CoTTA, {lr:g}', dict(type='CoTTAAdapter', lr=lr))
    for lr in TENT_LEARNING_RATES:
        baselines['add_folder_run'](shift, f'TENT, {lr:g}', method='tent', options=get_options(lr))
        baselines['add_stream_run'](shift, f'TENT, {lr:g}', dict(type='TestTimeAdapter', method='tent', lr=lr))
