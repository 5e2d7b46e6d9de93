# SM-PPM as the authors' code runs it. The adapter's other defaults already follow that code.
_base_ = 'deeplabv2_r101.py'

# The paper's alpha is 0.5. The learning rate of one_shot_500.py is the code's, and goes with the code's alpha.
model = dict(_delete_=True, type='OneShotAdapter', segmentor=_base_.model, confidence_grad=True, loss=dict(alpha=1.0))
