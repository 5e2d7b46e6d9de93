"""The registered data sets and transforms."""

from . import fourier_transfer, listed, pseudo_labelled, scenenet, splits, streets, sun, transforms, unlabelled
