"""The authors' rows in the source-free paper. Source models are expected in checkpoints/NAME/model.pth."""

SHIFTS = [
    ('GTA5→Cityscapes', 'gta5', 'cityscapes', 'mIoU_19'),
    ('SYNTHIA→Cityscapes', 'synthia', 'cityscapes', 'mIoU_16'),
    ('SceneNet→SUN', 'scenenet', 'sun', 'mIoU'),
]
NO_COLLAGE = {'train_dataloader.dataset.collage': False}
PSEUDO_LABELS = {'model.transforms.names': [], **NO_COLLAGE}
TABLE_11 = {
    'Pseudo-label': PSEUDO_LABELS,
    'PL + soft constraints': {'model.consistency.hard_weight': 0},
    'PL + hard constraints': {'model.consistency.soft_weight': 0},
    'Uniform thresholds': {'model.labelling.per_class': False},
    'Constraints using M_s': {'model.consistency_target': 'source'},
    'Fine-tuning M_s': {'model.student_init': 'source'},
    'PL + augment': {'model.consistency_target': 'source_on_transformed', 'model.consistency.soft_weight': 0},
    'Full method': {},  # Also Tables 1, 2 and 6-8, and the last row of Table 10.
}
TABLE_10 = {
    'Collage': {'model.transforms.names': []},
    **{name: {'model.transforms.names': [name], **NO_COLLAGE} for name in ('mirror', 'rotate', 'blur', 'drop_block')},
}
# The columns of Tables 1, 2 and 6-8, by source.
DETAILS = dict(
    gta5=['IoU.*', 'mIoU_stuff', 'mIoU_things', 'mIoU_19'],
    synthia=['IoU.*', 'mIoU_16', 'mIoU_13'],
    scenenet=['IoU.*', 'mIoU_stuff', 'mIoU_things', 'mIoU'],
)
runs = []
EPISODIC = {'model.episodic': True, 'model.optimizer': 'sgd', 'model.lr': 1e-3}  # The paper's setting, for TENT too.


def add_run(table, row, column, config, options=(), **fields):
    runs.append(
        dict(table=table, row=row, column=column, config=f'../osuda/{config}.py', options=dict(options), **fields)
    )


for column, source, target, metric in SHIFTS:
    source_model = dict(load_from=f'checkpoints/{source}/model.pth')
    test = dict(metric=metric, test_only=True)
    add_run(
        'Table 11',
        'Source',
        column,
        f'source_only/deeplabv2_r101_{source}',
        source_model,
        details=DETAILS[source],
        **test,
    )
    add_run('Table 11', 'Norm update', column, f'source_free/norm-update_deeplabv2_r101_{target}', source_model, **test)
    for table, rows in (('Table 11', TABLE_11), ('Table 10', TABLE_10)):
        for row, options in rows.items():
            add_run(
                table,
                row,
                column,
                f'source_free/self-training_deeplabv2_r101_{source}-{target}',
                options,
                metric=metric,
                details=DETAILS[source] if row == 'Full method' else [],
            )
    for method in ('ptn', 'bn', 'tent', 'entropy', 'likelihood_ratio', 'pseudo_label'):
        config = f'test_time/test-time_deeplabv2_r101_{source}-{target}'
        add_run('Table 5', method, column, config, {**source_model, 'model.method': method, **EPISODIC}, **test)

METHODS = {'Pseudo-label': PSEUDO_LABELS, 'Full method': {}}
for row, options in METHODS.items():
    config = 'multi_source/self-training_deeplabv2_r101_gta5-synthia-cityscapes'
    add_run(
        'Table 4', row, 'GTA5+SYNTHIA→Cityscapes', config, options, metric='mIoU_19', details=['mIoU_19', 'mIoU_16']
    )

for table, data in (('Table 3', 'cityscapes'), ('Table 9', 'sun')):
    details = DETAILS['scenenet'] if data == 'sun' else []  # Also the last row of Tables 2 and 8.
    add_run(table, 'Full supervision', 'Full set', f'source_only/deeplabv2_r101_{data}', details=details)
    for parts in (8, 4):
        for split in range(5):
            column, config = f'1/{parts}', f'semi_supervised/phase{{}}_deeplabv2_r101_{data}_1-{parts}'.format
            add_run(table, 'Source', column, config(1), {'train_dataloader.dataset.seed': split}, repeat=split)
            checkpoints = dict(load_from=(table, 'Source', column, split))
            for row, options in METHODS.items():
                options = {**options, 'train_dataloader.dataset.images.seed': split}
                add_run(table, row, column, config(2), options, repeat=split, checkpoints=checkpoints)

# The paper's text gives neither the figures' axes nor their data set. These grids surround its settings for GTA5.
GTA5 = 'source_free/self-training_deeplabv2_r101_gta5-cityscapes'
for size in (16, 32, 64, 128):
    for fraction in (0.1, 0.2, 0.3, 0.4):
        options = {'model.transforms': dict(block_size=size, block_share=fraction)}
        add_run('Fig. 5', f'b = {size}', f'p = {fraction}', GTA5, options, metric='mIoU_19')
for kernel in (5, 11, 21, 31):
    for sigma in (1.0, 2.0, 4.0, 8.0):
        options = {'model.transforms': dict(blur_kernel=kernel, blur_sigma=(0.1, sigma))}
        add_run('Fig. 6', f'Kernel {kernel}', f'Max sigma {sigma:g}', GTA5, options, metric='mIoU_19')
