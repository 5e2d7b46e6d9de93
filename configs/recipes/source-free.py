_base_ = '../_base_/recipes/default.py'

method = dict(uses_source=False, uses_teachers=False)
# The probe is fitted to the source model's predictions, so it is regularised more, to avoid fitting their errors.
model = dict(refiner=dict(l2=0.3, balance=1.0, confident_share=0.6))
