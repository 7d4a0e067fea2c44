"""Train a recurrent model a segment at a time, and let each example stop when it is done."""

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
