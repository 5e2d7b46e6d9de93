_base_ = 'gta5.py'

train_dataloader = dict(dataset=dict(type='SceneNetDataset', data_root='data/scenenet'))
_base_.train_dataloader.dataset.pipeline[2].scale = (320, 240)
