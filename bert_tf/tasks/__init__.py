"""One module per task, each from text to answer."""
