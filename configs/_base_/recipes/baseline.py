# The base of the field's standard methods. They train on as many target crops as the default recipe does.
_base_ = ['common.py', '../schedules/adamw_fine_tune.py']

method = dict(uses_source=None, uses_teachers=False)
schedule = dict(batch_pixels=160_000, largest_batch=8, per_image=4, least_crops=600, least=150, most=20_000)
on_gpu = dict(schedule=dict(factor=4))
augment = dict(stretch_crop=1.25, zoom=1.5, zoom_any_model=False, flip=True)
train_dataloader = dict(batch_size=2)
