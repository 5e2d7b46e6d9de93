"""A model and its test pipeline as one ONNX graph.

torch's exporter traces a call, and records every Python number and branch as a constant. So sizes are tensors here.
"""
