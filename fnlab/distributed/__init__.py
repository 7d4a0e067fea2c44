"""Training on several processes: ranks, collectives, and sharded state."""
