_base_ = 'gta5.py'

train_dataloader = dict(dataset=dict(type='RawCityscapesDataset', data_root='data/cityscapes'))
_base_.train_dataloader.dataset.pipeline[2].scale = (1024, 512)
