"""SST-2's sentences as an encoder's inputs, so that every tool gets the same arrays."""

from pathlib import Path

import numpy as np

TOKENS = 64


def tokenize(sentences: Path, model: Path, rows: slice) -> dict[str, np.ndarray]:
    """`sentences` has a heading, and then a label and a sentence on each line. The tokenizer is beside `model`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model.with_suffix(".tokenizer.json")))
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    lines = sentences.read_text("utf-8").splitlines()[1:][rows]
    encoded = tokenizer.encode_batch([line.split("\t")[1] for line in lines])
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
    }
