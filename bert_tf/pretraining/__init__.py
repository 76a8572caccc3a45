"""What BERT learns from plain text."""
