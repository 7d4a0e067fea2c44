from . import series as series, sudoku as sudoku
from .batching import batches as batches, shuffled as shuffled
from .captioned import (
    Encoders as Encoders,
    load_captioned as load_captioned,
    load_examples as load_examples,
)
from .images import load_images as load_images
from .latents import load_latents as load_latents
from .text import Corpus as Corpus, load_text as load_text
from .text_windows import random_windows as random_windows, scoring_windows as scoring_windows
from .tokenizer import Tokenizer as Tokenizer
