"""`AdaptationRunner` and the registered hooks."""

from . import dispatch, hooks
