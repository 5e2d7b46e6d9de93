# The paper gives 2.5e-5 with poly decay. The authors' code steps most weights three times,
# and decays over 250,001 steps, so it runs at a constant 7.5e-5 in effect.
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='SGD', lr=7.5e-5, momentum=0.9, weight_decay=5e-4))
train_cfg = dict(type='IterBasedTrainLoop', max_iters=500, val_interval=500)
