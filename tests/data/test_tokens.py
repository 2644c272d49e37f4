import json

import numpy as np
import pytest

import calib
from calib import BatchStream, CalibError, CalibWarning
from calib.data.tokens import TokenizerFile
from calib.graph.inputs import InputSpec
from tests.support import gaussian, require, save_model

tokenizers = require("tokenizers")


@pytest.fixture
def folder(tmp_path):
    """A model's folder, with fairseq's special tokens and a limit of 4 left over in its tokenizer.json."""

    def write(model=None, **config):
        words = {word: number for number, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "a", "b"])}
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        made.enable_truncation(4)
        made.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        if model:
            (tmp_path / "config.json").write_text(json.dumps(model))
        return tmp_path

    return write


def encode(path, *text, length=None, name="input_ids", more=()):
    inputs = [InputSpec(each, np.dtype("int64"), (1, length)) for each in dict.fromkeys(["input_ids", name])]
    return TokenizerFile(path).encoder([*inputs, *more])(text, "the text")[name].tolist()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [4, 5, 1]),
        ({"padding_side": "left"}, [1, 4, 5]),
        ({"tokenizer_class": "LlamaTokenizerFast", "pad_token": {"content": "</s>"}}, [2, 4, 5]),
        ({"tokenizer_class": "LlamaTokenizer", "padding_side": "right", "pad_token": None}, [4, 5, 1]),
    ],
)
def test_a_folder_says_how_to_pad(folder, config, expected):
    assert encode(folder(**config), "a b", length=3) == expected


def test_a_folder_says_where_to_cut(folder):
    text = "a a a a b b b b"
    with pytest.warns(CalibWarning, match="cut to"):
        found = [
            encode(folder(model_max_length=6), text),
            encode(folder(model_max_length=6) / "tokenizer.json", text),
            encode(folder(model_max_length=5, truncation_side="left"), text),
            encode(
                folder({"model_type": "roberta", "max_position_embeddings": 7}, model_max_length=1e30), text
            ),
        ]
    assert found == [[4, 4, 4, 4, 5, 5], [4, 4, 4, 4], [4, 5, 5, 5, 5], [4, 4, 4, 4, 5]]


@pytest.mark.parametrize(
    ("model", "side", "expected"),
    [("xlm-roberta", "right", [2, 3, 1]), ("opt", "left", [0, 0, 1])],
)
def test_positions_count_as_the_model_counts_them(folder, model, side, expected):
    path = folder({"model_type": model}, padding_side=side)
    assert encode(path, "a b", length=3, name="position_ids") == expected
    with pytest.raises(CalibError, match="model's folder"):
        encode(path / "tokenizer.json", "a b", name="position_ids")


def test_only_a_model_with_token_types_gets_them_unasked(folder):
    def inputs(model):
        return set(TokenizerFile(folder(model)).encoder(())(("a", "b"), "the pair"))

    assert inputs({"type_vocab_size": 2}) - inputs({"model_type": "gpt2"}) == {"token_type_ids"}


def test_a_damaged_config_is_named(folder):
    (folder() / "config.json").write_text("{")
    with pytest.raises(CalibError, match=r"configs in .* cannot be read"):
        TokenizerFile(folder())


def test_a_decoder_is_calibrated_with_an_empty_past(folder, tmp_path):
    text = """g (int64[B, T] input_ids, float[B, 1, P, 4] "past_key_values.0.key") => (float[B, 1, S, 4] present) {
        embedded = Gather(table, input_ids)
        key = Unsqueeze(embedded, one)
        present = Concat<axis = 2>("past_key_values.0.key", key)
    }"""
    weights = gaussian(6, 4)
    model = save_model(tmp_path / "m.onnx", text, table=weights, one=np.int64([1]))
    (tmp_path / "t.txt").write_text("a b a\nb\n")
    table = calib.collect(model, BatchStream(tmp_path / "t.txt", tokenizer=folder())).table("minmax")
    assert table["present"] * 127 == pytest.approx(np.abs(weights[4:]).max(), rel=1e-2)


@pytest.mark.parametrize(
    ("length", "past", "message"), [(1, None, "one token at a time"), (None, 64, "left empty")]
)
def test_a_decoder_that_cannot_read_a_whole_text_is_refused(folder, length, past, message):
    spec = InputSpec("past_key_values.0.value", np.dtype("float32"), (None, 2, past, 4))
    with pytest.raises(CalibError, match=message):
        encode(folder(), "a b", length=length, more=[spec])
