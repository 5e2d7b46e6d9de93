"""One module for each command. A command is a short list of stages."""
