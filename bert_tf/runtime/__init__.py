"""Runs an export: a SavedModel in a session, or a flatbuffer in LiteRT. Only the first needs TensorFlow."""
