"""IRIS, the image generator, as a system."""
