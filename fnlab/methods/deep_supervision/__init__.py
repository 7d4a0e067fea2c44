"""Deep supervision: train a recurrent model one segment at a time, and let each example halt.

A segment is one call of the model, which refines a carry and gives an answer. Every segment has a
loss, and no gradient passes from one segment to the next, so memory does not grow with depth.

References:
    Wang et al., "Hierarchical Reasoning Model", 2025, arXiv:2506.21734.

    Jolicoeur-Martineau, "Less is More: Recursive Reasoning with Tiny Networks", 2025,
    arXiv:2510.04871.
"""

from fnlab.methods.deep_supervision.inference import Answer, Solver
from fnlab.methods.deep_supervision.scores import Score, Scorer, classification
from fnlab.methods.deep_supervision.segments import Recurrence, Segment
from fnlab.methods.deep_supervision.training import make_step

__all__ = [
    "Answer",
    "Recurrence",
    "Score",
    "Scorer",
    "Segment",
    "Solver",
    "classification",
    "make_step",
]
