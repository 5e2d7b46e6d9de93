_base_ = 'gta5.py'

train_dataloader = dict(dataset=dict(type='SynthiaDataset', data_root='data/synthia'))
