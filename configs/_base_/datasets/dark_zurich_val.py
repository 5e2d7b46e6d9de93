_base_ = 'cityscapes_val.py'

val_dataloader = test_dataloader = dict(dataset=dict(type='RawDarkZurichDataset', data_root='data/dark_zurich'))
