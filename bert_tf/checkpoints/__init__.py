"""Models on disk: Hugging Face folders, Google's TF1 checkpoints and SavedModels."""
