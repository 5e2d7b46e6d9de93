# For a student that starts from the source model. The rate is the one SM-PPM's paper fine-tunes with:
# at the from-scratch rates of deeplabv2_150k.py, Eq. 8's two further terms wreck a trained head.
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='SGD', lr=2.5e-5, momentum=0.9, weight_decay=5e-4))
param_scheduler = [dict(type='PolyLR', power=0.9, by_epoch=False)]
train_cfg = dict(type='IterBasedTrainLoop', max_iters=300, val_interval=300)
