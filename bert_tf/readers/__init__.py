"""Users' files, read into typed rows. Nothing here imports TensorFlow."""
