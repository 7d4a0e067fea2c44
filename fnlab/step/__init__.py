"""The pure training step and its seams."""
