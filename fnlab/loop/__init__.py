"""The training loop: `fit`, run folders and sweeps. It knows nothing about any one system."""
