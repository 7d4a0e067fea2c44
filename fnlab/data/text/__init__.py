"""Text: files and token arrays, their tokenizers, their split, and batches of windows."""
