# For tools/test.py.
_base_ = '../source_only/deeplabv2_r101_synthia.py'

model = dict(_delete_=True, type='TestTimeAdapter', segmentor=_base_.model)
