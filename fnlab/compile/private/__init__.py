"""The calls into Inductor, whose interface is private to torch."""
