# SM-PPM, with the adapter's defaults.
_base_ = ['../_base_/recipes/common.py', '../_base_/schedules/one_shot_500.py']

# A target pass covers every target image, so its cost grows with their number.
method = dict(uses_source=True, uses_teachers=False, max_image_count=16)
schedule = dict(per_image=0, least=500, most=500)
model = dict(type='OneShotAdapter')
