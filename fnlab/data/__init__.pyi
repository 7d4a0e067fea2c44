from . import series as series, sudoku as sudoku
from .batching import batches as batches, shuffled as shuffled
from .captioned import (
    Encoders as Encoders,
    load_captioned as load_captioned,
    load_examples as load_examples,
)
from .captions import find_splits as find_splits
from .image_codecs import load_codec as load_codec
from .images import load_images as load_images
from .latents import load_latents as load_latents, synthetic_latents as synthetic_latents
from .shapes import draw_shapes as draw_shapes
from .text import Corpus as Corpus, load_text as load_text
from .text_encoders import Vocabulary as Vocabulary, embed_captions as embed_captions
from .text_windows import random_windows as random_windows, scoring_windows as scoring_windows
from .tokenizer import Tokenizer as Tokenizer
