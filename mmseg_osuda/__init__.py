"""Unsupervised domain adaptation for MMSegmentation. Importing the package registers all of it."""

from .utils.installation import check_stack

check_stack()

from . import compat, datasets, engine, evaluation, models, pseudo_labels
from .apis.adapt import adapt
from .apis.ask import ask
from .apis.evaluate import evaluate
from .apis.export import export
from .apis.label import label
from .apis.predict import predict
from .apis.predictor import Predictor
from .io import checkpoints
from .models.components import connect_components
from .utils.errors import InputError
