"""What the systems that train on text share: the agent, ARB and Nova."""
