"""The papers' equations as pure tensor functions, which depend only on torch.

Shapes: B batch, C channels, K classes, H and W height and width, N prototypes.
"""
