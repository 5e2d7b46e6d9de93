# load_from is phase 1's checkpoint. Keep the fraction and the seed the same as there.
_base_ = '../source_free/self-training_deeplabv2_r18_streets.py'

train_dataloader = dict(
    dataset=dict(
        images=dict(
            _delete_=True,
            type='SeededSplit',
            dataset=dict(
                type='BaseSegDataset', data_root='data/streets/day', data_prefix=dict(img_path='images/train')
            ),
            fraction=1 / 8,
            seed=0,
            part='unlabelled',
        )
    )
)
