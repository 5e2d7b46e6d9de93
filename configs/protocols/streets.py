"""The papers' methods on the street shifts, for docs/results.md and docs/speed.md."""

from pathlib import Path

from mmseg_osuda.io.config_files import read_config

SHIFTS = [('day', 'dusk'), ('day', 'sim_rain'), ('sim', 'day'), ('sim', 'dusk'), ('sim', 'sim_rain')]
TWO_SHIFTS = [('day', 'dusk'), ('sim', 'sim_rain')]
CONFIG = '../osuda/{}_r18_streets.py'.format
SOURCE_ONLY = CONFIG('source_only/deeplabv2')
ONE_SHOT = CONFIG('one_shot/sm-ppm_deeplabv2')
NORM_UPDATE = CONFIG('source_free/norm-update_deeplabv2')
FINE_TUNING = CONFIG('source_free/fine-tuning_deeplabv2')
NEW_STUDENT = CONFIG('source_free/self-training_deeplabv2')
TEST_TIME = CONFIG('test_time/test-time_deeplabv2')
EPISODIC = {'model.episodic': True, 'model.optimizer': 'sgd', 'model.lr': 1e-3}  # The paper's setting, for TENT too.
runs = []


def get_data_root(domain):
    return f'data/streets/{domain}'


def add_run(table, row, column, config, test_domain, options=(), **fields):
    """Add a run, and return its key."""
    options = {'test_dataloader.dataset.data_root': get_data_root(test_domain), **dict(options)}
    runs.append(dict(table=table, row=row, column=column, config=config, options=options, **fields))
    return table, row, column, fields.get('repeat', 0)


def add_on_shift(table, row, config, source, target, options=(), **fields):
    """Add a run that loads the source model and is scored on the target, and return its key."""
    fields.setdefault('checkpoints', dict(load_from=source_keys[source]))
    return add_run(table, row, f'{source}→{target}', config, target, options, **fields)


def get_source_options(domain):
    return {'train_dataloader.dataset.data_root': get_data_root(domain)}


def get_target_options(domain):
    return {'train_dataloader.dataset.images': f'{get_data_root(domain)}/images/train'}


def get_norm_update_options(domain):
    return {'default_hooks.norm_update.images': f'{get_data_root(domain)}/images/train'}


def get_one_shot_options(source, target, repeat):
    """Repeats 0, 1 and 2 use the target's first, middle and last training image by name, and ``repeat`` as the seed."""
    directory = Path(get_data_root(target), 'images/train')
    images = sorted(directory.glob('*.jpg'))
    image = images[repeat * (len(images) - 1) // 2] if images else directory
    return {**get_source_options(source), 'model.target': str(image), 'randomness.seed': repeat}


source_keys = {
    domain: add_run('In domain', 'Source', domain, SOURCE_ONLY, domain, get_source_options(domain))
    for domain in ('day', 'sim')
}

# The control has SM-PPM's schedule and uses no target data, so one run is scored on every shift of its source.
CONTROL = {
    'model.style_mix.stages': [],
    'model.use_prototypes': False,
    'model.loss': dict(alpha=0.0, use_entropy=False),
    'model.target_pass': 'eval',
}
controls = {}
for source, target in SHIFTS:
    add_on_shift('One-shot', 'Source', SOURCE_ONLY, source, target, test_only=True)
    for repeat in range(3):
        options = get_one_shot_options(source, target, repeat)
        if (source, repeat) in controls:
            trained = dict(checkpoints=dict(load_from=controls[source, repeat]), test_only=True)
            add_on_shift('One-shot', 'Control', SOURCE_ONLY, source, target, repeat=repeat, **trained)
        else:
            controls[source, repeat] = add_on_shift(
                'One-shot', 'Control', ONE_SHOT, source, target, options | CONTROL, repeat=repeat
            )
        add_on_shift('One-shot', 'SM-PPM', ONE_SHOT, source, target, options, repeat=repeat)

for source, target in SHIFTS:
    add_on_shift(
        'Source-free', 'Norm update', NORM_UPDATE, source, target, get_norm_update_options(target), test_only=True
    )
    add_on_shift('Source-free', 'Fine-tuned', FINE_TUNING, source, target, get_target_options(target))
    for method in ('ptn', 'bn', 'tent', 'entropy', 'likelihood_ratio', 'pseudo_label'):
        add_on_shift(
            'Test-time', method, TEST_TIME, source, target, {'model.method': method, **EPISODIC}, test_only=True
        )

# A new student trains as long as its source model did. So these runs have the FCN of fields.py, which learns faster.
FCN = '../examples/fcn_r18_streets.py'
fcn = read_config(Path(__file__).parent / FCN).to_dict()
fcn_model = dict(fcn['model'], _delete_=True)
SCHEDULE = {'optim_wrapper': fcn['optim_wrapper'], 'train_cfg': fcn['train_cfg']}
AS_STUDENT = SCHEDULE | {'model.segmentor': fcn_model}
fcn_keys = {
    domain: add_run('In domain', 'FCN', domain, FCN, domain, get_source_options(domain)) for domain in source_keys
}


def add_student(column, config, target, model, options=()):
    """Add the runs of a source model, of its norm update (the teacher), and of the student."""
    dependency = dict(checkpoints=dict(load_from=model))
    add_run('New student', 'Source', column, FCN, target, test_only=True, **dependency)
    updated = get_norm_update_options(target) | {'model': fcn_model}
    add_run('New student', 'Teacher', column, NORM_UPDATE, target, updated, test_only=True, **dependency)
    add_run('New student', 'Student', column, config, target, AS_STUDENT | dict(options), **dependency)


for source, target in TWO_SHIFTS:
    column, dependency = f'{source}→{target}', dict(checkpoints=dict(load_from=fcn_keys[source]))
    add_student(column, NEW_STUDENT, target, fcn_keys[source], get_target_options(target))
    options = AS_STUDENT | get_target_options(target) | {'model.transforms.names': []}
    add_run('New student', 'Student, no consistency', column, NEW_STUDENT, target, options, **dependency)


def get_multi_source_options(option):
    """Return the options and checkpoints that set the two FCNs as the source models under ``option``."""
    options = {f'{option}.{index}.model': fcn_model for index in range(len(fcn_keys))}
    return options, {f'{option}.{index}.checkpoint': key for index, key in enumerate(fcn_keys.values())}


column, target = 'day+sim→sim_rain', 'sim_rain'
options, teachers = get_multi_source_options('model.decode_head.sources')
config = CONFIG('multi_source/ensemble_deeplabv2')
add_run(
    'New student',
    'Teacher',
    column,
    config,
    target,
    options | get_norm_update_options(target),
    checkpoints=teachers,
    test_only=True,
)
options, teachers = get_multi_source_options('model.sources')
config = CONFIG('multi_source/self-training_deeplabv2')
add_run(
    'New student',
    'Student',
    column,
    config,
    target,
    AS_STUDENT | options | get_target_options(target),
    checkpoints=teachers,
)

column = '1/8 of day'
phase1_key = add_run(
    'In domain', 'FCN', column, CONFIG('semi_supervised/phase1_deeplabv2'), 'day', SCHEDULE | {'model': fcn_model}
)
add_student(column, CONFIG('semi_supervised/phase2_deeplabv2'), 'day', phase1_key)

# Reference runs without the fast paths, for repeat 0 of 'SM-PPM', for 'Fine-tuned' and for 'pseudo_label'.
FLOAT32 = {'optim_wrapper.type': 'OptimWrapper'}
for source, target in SHIFTS:
    options = (
        get_one_shot_options(source, target, 0) | FLOAT32 | {'model.target_interval': 1, 'model.confidence_grad': True}
    )
    add_on_shift('Literal', 'SM-PPM', ONE_SHOT, source, target, options)
    options = get_target_options(target) | FLOAT32 | {'model.labelling.amp': False}
    add_on_shift('Literal', 'Fine-tuned', FINE_TUNING, source, target, options)
    add_on_shift('Literal', 'Test-time', TEST_TIME, source, target, {'model.amp': False}, test_only=True)
