"""The results of the commands: the model, ``summary.json``, HTML pages, masks and videos."""
