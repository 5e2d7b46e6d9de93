# The source-free paper's fully supervised rows, in its Tables 2, 8 and 9.
_base_ = 'deeplabv2_r101_scenenet.py'

train_dataloader = dict(dataset=dict(type='SUNRGBDDataset', data_root='data/sunrgbd'))
