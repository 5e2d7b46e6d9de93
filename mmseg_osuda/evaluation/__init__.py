from .iou import ExactIoUMetric
