"""The pure training step, and the replaceable ways to compute its gradient."""
