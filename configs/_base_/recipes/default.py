# The default: plain training on refined labels. docs/default_recipe.md gives the reasons.
_base_ = 'common.py'

method = dict(uses_encoder=True)
# A student forgets the source domain, and only labels can measure that. Without any, it is at least 40% source model.
selection = dict(by_consistency=True, source_fractions=(0.25, 0.4, 0.75), min_source_fraction_without_labels=0.4)
schedule = dict(batch_pixels=160_000, largest_batch=8, per_image=4, least_crops=600, least=150, most=20_000)
# Pseudo-labels that annotations have corrected are more accurate, and the student needs longer to fit them.
schedule.update(least_crops_if_known=1200)
# Colour and scale may be what separates the classes. Only a model that was trained at random scales is zoomed.
augment = dict(stretch_crop=1.25, zoom=1.5, zoom_any_model=False, flip=True)
by_size = dict(
    # The source's norm statistics count as this many images, so that a few target images cannot dominate them.
    source_counts_as=4,
    # Labelling is the slowest stage, so only a subset of a large image set is labelled.
    label_least=150,
    label_one_in=2,
    # The hold-out, on which a model is selected.
    hold_out_from=5,
    hold_out_one_in=10,
    hold_out_most=32,
)
# A GPU can afford more. These entries replace the ones above, and `--cfg-options` replace both.
on_gpu = dict(schedule=dict(factor=4), by_size=dict(label_one_in=1))
model = dict(
    type='SelfTrainingAdapter',
    student_init='best_source',
    # The statistics of a few crops depend on their content, and differ from those that the model predicts with.
    norm_stats='frozen',
    labelling=dict(
        threshold=0.0,
        only_refined=True,
        # Norm updates, also for `predict --adapt`: none, half, full, and full in the shallow layers only.
        candidates=[dict(prior=1), dict(prior=0.5), dict(), dict(depth=0.25)],
        second_view=dict(),
    ),
    refiner=dict(type='FeatureProbeRefiner', common_share=0.2, rarity_power=0.5, teacher_power=0.3, teacher_weight=0.2),
    more_refiners=[dict(type='KnownLabelRefiner'), dict(type='ThinClassRefiner')],
    class_balance=0.3,
    transforms=dict(names=[]),
)
train_dataloader = dict(batch_size=2, dataset=dict(type='PseudoLabelDataset', paste='shifted'))
train_cfg = dict(type='IterBasedTrainLoop')
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='AdamW', lr=2e-4, weight_decay=0.01))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, end=20, by_epoch=False),
    dict(type='PolyLR', power=0.9, by_epoch=False),
]
