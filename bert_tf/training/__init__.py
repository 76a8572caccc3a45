"""The recipe, the optimizer and the train function."""
