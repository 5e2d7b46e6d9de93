from mmseg_osuda.reports.comparison import Comparison


def test_collapsed_classes_exclude_reduced_and_rare_classes():
    before, after = dict(a=0.5, b=0.3, c=0.2, d=1e-6), dict(a=0.9, b=0.099, c=0.001, d=0.0)
    assert Comparison(1, 0.5, before, after, [], []).collapsed_classes == ['c']
