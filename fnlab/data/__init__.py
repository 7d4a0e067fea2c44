"""Reading text, images, time series and puzzles, splitting them, and making batches of them."""

lazy from fnlab.data import pairs as pairs, series as series, sudoku as sudoku
lazy from fnlab.data.batching import batches as batches, shuffled as shuffled
lazy from fnlab.data.images.caption_embeddings import embed_captions as embed_captions
lazy from fnlab.data.images.captioned import (
    load_captioned as load_captioned,
    load_examples as load_examples,
)
lazy from fnlab.data.images.codecs import load_codec as load_codec
lazy from fnlab.data.images.encoders import Encoders as Encoders
lazy from fnlab.data.images.image_set import load_images as load_images
lazy from fnlab.data.images.latents import (
    load_latents as load_latents,
    synthetic_latents as synthetic_latents,
)
lazy from fnlab.data.images.parts import find_splits as find_splits
lazy from fnlab.data.images.vocabulary import Vocabulary as Vocabulary
lazy from fnlab.data.shapes import draw_shapes as draw_shapes
lazy from fnlab.data.text.corpus import Corpus as Corpus, load_text as load_text
lazy from fnlab.data.text.tokenizer import Tokenizer as Tokenizer
lazy from fnlab.data.text.windows import (
    random_windows as random_windows,
    scoring_windows as scoring_windows,
)
