"""WordPiece as TensorFlow ops."""
