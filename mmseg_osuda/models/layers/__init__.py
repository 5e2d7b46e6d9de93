"""Utilities that inspect or modify the layers of any segmentor. The models and the hooks use them."""
