# For tools/test.py.
_base_ = '../source_only/deeplabv2_r18_streets.py'

model = dict(_delete_=True, type='TestTimeAdapter', segmentor=_base_.model, method='tent')
