"""The default recipe on eleven shifts in six fields, for docs/results.md."""

from dataclasses import dataclass
from pathlib import Path

STREETS, FIELDS = '../examples/fcn_r18_streets.py', '../examples/fcn_r18_fields.py'
CLASSES = dict(
    aerial=('building', 'land', 'road', 'vegetation', 'water'),
    roadlines=('background', 'road'),
    polyps=('background', 'polyp'),
    cracks=('background', 'crack'),
    retina=('background', 'vessel'),
)
SHIFTS = [
    ('aerial', 'dubai_dark', 'dubai_bright'),
    ('aerial', 'dubai_bright', 'dubai_dark'),
    ('roadlines', 'vegas', 'shanghai'),
    ('polyps', 'kvasir', 'clinicdb'),
    ('cracks', 'cfd', 'masonry'),
    ('retina', 'drive', 'chase'),
    ('streets', 'day', 'dusk'),
    ('streets', 'day', 'sim_rain'),
    ('streets', 'sim', 'day'),
    ('streets', 'sim', 'dusk'),
    ('streets', 'sim', 'sim_rain'),
]
POLYP_CROP = (192, 192)
runs = []


def add_run(table, row, column, field, source, target, options=(), **fields):
    """Add a run of the model for `source`, scored on `target`, and return its key."""
    settings = {
        'train_dataloader.dataset.data_root': f'data/{field}/{source}',
        'test_dataloader.dataset.data_root': f'data/{field}/{target}',
    }
    if field in CLASSES:
        settings['model.decode_head.num_classes'] = len(CLASSES[field])
        for loop in ('train', 'test'):
            settings[f'{loop}_dataloader.dataset.metainfo'] = dict(_delete_=True, classes=CLASSES[field])
    if field == 'polyps':
        settings['model.data_preprocessor.size'] = POLYP_CROP
        settings['train_dataloader.dataset.pipeline.2.crop_size'] = POLYP_CROP
    config = FIELDS if field in CLASSES else STREETS
    runs.append(dict(table=table, row=row, column=column, config=config, options=settings | dict(options), **fields))
    return table, row, column, fields.get('repeat', 0)


def select_training_images(field, domain, count):
    """Return ``count`` evenly spaced training images or, if there are none, their directory for `grid` to report."""
    directory = Path(f'data/{field}/{domain}/images/train')
    files = sorted(directory.glob('*.jpg'))
    indices = [(2 * index + 1) * len(files) // (2 * count) for index in range(count)]
    return [str(files[index]) for index in indices] if files else str(directory)


def get_source_arguments(field, domain):
    root = f'data/{field}/{domain}'
    return dict(source_images=f'{root}/images/train', source_labels=f'{root}/labels/train')


@dataclass
class Case:
    """A column: the source model of the run ``model``, on a target."""

    table: str
    column: str
    shift: tuple
    model: tuple
    config: str | None = None

    def add_command(self, row, command, arguments, repeat=0, user=None, **checkpoints):
        field, _, target = self.shift
        options = {command: arguments}
        if user is not None:
            options['user'] = dict(user, labels=f'data/{field}/{target}/labels/train')
        checkpoints['load_from'] = self.model
        add_run(self.table, row, self.column, *self.shift, options, repeat=repeat, checkpoints=checkpoints)
        runs[-1]['config'] = self.config or runs[-1]['config']

    def add_evaluate_runs(self):
        field, _, target = self.shift
        test = dict(images=f'data/{field}/{target}/images/test', labels=f'data/{field}/{target}/labels/test')
        self.add_command('Source', 'evaluate', test)
        self.add_command('predict --adapt', 'evaluate', dict(test, adapt=True))

    def add_adapt_run(self, row, seed=0, teachers=(), user=None, **arguments):
        field, _, target = self.shift
        arguments = dict(images=f'data/{field}/{target}/images/train', seed=seed) | arguments
        self.add_command(
            row, 'adapt', arguments, seed, user, **{f'teachers.{name}': source_keys[name] for name in teachers}
        )

    def add_label_run(self, row, **user):
        field, _, target = self.shift
        self.add_command(row, 'label', dict(images=f'data/{field}/{target}/images/train'), user=user)


SOURCES = 'Source models', 'On its first target'
FPN, UNET = '../examples/fpn_r18_streets.py', '../examples/unet_retina.py'
# The oracle: the default recipe's schedule, on labelled data only.
LABELS_ONLY = {
    'train_dataloader.dataset': dict(labelled_share=1, paste_labelled=True),
    'schedule': dict(least_crops=600, least=150),
}
source_keys = {}
for shift in SHIFTS:
    field, source, target = shift
    if source not in source_keys:
        source_keys[source] = add_run(*SOURCES, source, *shift)
    case = Case('Streets' if field == 'streets' else 'Fields', f'{source}→{target}', shift, source_keys[source])
    case.add_evaluate_runs()
    for seed in range(3):
        case.add_adapt_run('Folder', seed, user={})
    case.add_adapt_run('Folder, paper', method='self-training')
    case.add_adapt_run('Folder and source', **get_source_arguments(field, source))
    case.add_adapt_run(
        'One image', images=select_training_images(field, target, 1), **get_source_arguments(field, source)
    )
    case.add_adapt_run('Ceiling', options=LABELS_ONLY, **get_source_arguments(field, target))
    case.add_adapt_run('100 answers', user=dict(questions=100))
    case.add_adapt_run('100 answers, 10 wrong', user=dict(questions=100, wrong_share=0.1))
    case.add_adapt_run('3 labelled images', user=dict(images=3))
    case = Case('Labels', case.column, shift, case.model)
    case.add_label_run('No answers')
    for count in (25, 50, 100, 200):
        case.add_label_run(f'{count} asked', questions=count)
        case.add_label_run(f'{count} at random', questions=count, at_random=True)

fpn = add_run(*SOURCES, 'FPN sim', 'streets', 'sim', 'dusk')
runs[-1]['config'] = FPN
runs.append(dict(table=SOURCES[0], row=SOURCES[1], column='UNet drive', config=UNET))
for column, shift, model, config, images in (
    ('day→day', ('streets', 'day', 'day'), source_keys['day'], None, 60),
    ('kvasir→kvasir', ('polyps', 'kvasir', 'kvasir'), source_keys['kvasir'], None, None),
    ('dubai_dark→dubai_dark', ('aerial', 'dubai_dark', 'dubai_dark'), source_keys['dubai_dark'], None, None),
    ('5 images, sim→dusk', ('streets', 'sim', 'dusk'), source_keys['sim'], None, 5),
    ('5 images, kvasir→clinicdb', ('polyps', 'kvasir', 'clinicdb'), source_keys['kvasir'], None, 5),
    ('5 images, dubai_dark→dubai_bright', ('aerial', 'dubai_dark', 'dubai_bright'), source_keys['dubai_dark'], None, 5),
    ('FPN sim→dusk', ('streets', 'sim', 'dusk'), fpn, FPN, None),
    ('UNet drive→chase', ('retina', 'drive', 'chase'), (*SOURCES, 'UNet drive', 0), UNET, None),
):
    case = Case('Other cases', column, shift, model, config)
    case.add_evaluate_runs()
    case.add_adapt_run('Folder', **dict(images=select_training_images(shift[0], shift[2], images)) if images else {})

for target in ('dusk', 'sim_rain'):
    case = Case('Two sources', f'day+sim→{target}', ('streets', 'day', target), source_keys['day'])
    case.add_adapt_run('Folder', teachers=['sim'])
