"""A trained model, written out for deployment."""
