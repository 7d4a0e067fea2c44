"""Images: captioned folders and latents, their encoders, their split, and their batches."""
