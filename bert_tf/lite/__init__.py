"""Text to answer from a TFLite export. Nothing here imports TensorFlow."""
