"""The authors' rows in SM-PPM's Tables 1-6 and Fig. 8.

Source models are expected in checkpoints/NAME/model.pth.
"""

CONFIG = '../osuda/one_shot/sm-ppm_deeplabv2_r101_{}.py'.format
AACHEN = 'data/cityscapes/leftImg8bit/train/aachen/aachen_00000{}_000019_leftImg8bit.png'.format
FIVE_IMAGES = [{'model.target': AACHEN(image)} for image in range(5)]
GTA5 = 'GTA5→Cityscapes', CONFIG('gta5-cityscapes'), 'mIoU_19', FIVE_IMAGES
SYNTHIA = 'SYNTHIA→Cityscapes', CONFIG('synthia-cityscapes'), 'mIoU_13', FIVE_IMAGES
# The paper does not name its four night images. These are evenly spaced among the 2,416.
FOUR_NIGHT_IMAGES = [{'model.target.indices': [604 * image]} for image in range(4)]
DARK_ZURICH = 'Cityscapes→Dark Zurich', CONFIG('cityscapes-dark-zurich'), 'mIoU_19', FOUR_NIGHT_IMAGES
# The columns of Tables 1-3. Table 2 gives the mean over 16 classes beside that over 13.
DETAILS = dict(mIoU_19=['IoU.*', 'mIoU_19'], mIoU_13=['IoU.*', 'mIoU_16', 'mIoU_13'])
runs = []


def add_runs(table, row, options, shifts=(GTA5, SYNTHIA), per_class=False):
    """Add one run per shift, target image and seed, with five seeds."""
    for column, config, metric, targets in shifts:
        for image, target in enumerate(targets):
            for seed in range(5):
                cell = dict(table=table, row=row, column=column, repeat=f'image{image}-seed{seed}', metric=metric)
                cell.update(details=DETAILS[metric] if per_class else [])
                runs.append(dict(cell, config=config, options={**target, 'randomness.seed': seed, **options}))


for column, config, metric, _ in (GTA5, SYNTHIA, DARK_ZURICH):
    cell = dict(table='Tables 1-3', row='Source only', column=column, metric=metric, details=DETAILS[metric])
    runs.append(dict(cell, config=config, test_only=True))
add_runs('Tables 1-3', 'SM-PPM', {}, (GTA5, SYNTHIA, DARK_ZURICH), per_class=True)

NO_MIXING = {'model.style_mix.stages': []}
NO_PROTOTYPES = {**NO_MIXING, 'model.use_prototypes': False}
UNWEIGHTED_LOSS = {'model.loss': dict(alpha=0.0, use_entropy=False), 'model.target_pass': 'eval'}
add_runs('Table 4', 'Source-only', NO_PROTOTYPES | UNWEIGHTED_LOSS)
add_runs('Table 4', 'Without Conf', NO_PROTOTYPES)
add_runs('Table 4', 'Without E', {**NO_MIXING, 'model.loss.use_entropy': False})
add_runs('Table 4', 'Eq. 12', NO_MIXING)

# Table 5's base is Table 4's last row. Its "Ours", and Table 6's size 32, are the rows of Tables 1 and 2.
for stage in ('image', 'layer1', 'layer2', 'layer3', 'layer4'):
    add_runs('Table 5', stage, {'model.style_mix.stages': [stage]})
add_runs('Table 5', 'AdaIN', {'model.style_mix.adain': True})

for size in (8, 16, 64, None):
    add_runs('Table 6', f'Patch size {size}' if size else 'No patch', {'model.patch_size': size})

# The paper's text does not give the figure's iteration counts. Each run stops early on the same learning-rate schedule.
for max_iters in (5_000, 10_000, 25_000, 50_000, 100_000, 150_000):
    options = {'train_cfg.max_iters': max_iters, 'param_scheduler.0.end': 150_000}
    cell = dict(table='Fig. 8', row=f'{max_iters} steps', column=GTA5[0], metric='mIoU_19')
    runs.append(dict(cell, config=CONFIG('gta5-cityscapes_no-source-model'), options=options))
