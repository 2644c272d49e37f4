import numpy as np
import pytest

from calib import BatchStream, CalibError, CalibWarning
from calib.graph.inputs import InputSpec
from calib.runtime.tensorrt.batches import full_batches
from tests.support import missing, save_model

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "very", "film", ",", '"']
BERT = ("input_ids", "attention_mask", "token_type_ids")
GOOD, VERY_BAD = [1, 4, 7, 2], [1, 6, 8, 6, 5, 2]


@pytest.fixture
def tokenizer(tmp_path):
    try:
        from tokenizers import Tokenizer, models, pre_tokenizers, processors
    except ImportError:
        missing("needs tokenizers")
    made = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


@pytest.fixture
def opened(tmp_path, tokenizer):
    def open_text(
        text="good film\n\nvery, very bad\n", name="t.txt", shape=(None, None), inputs=BERT, **options
    ):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        stream = BatchStream(tmp_path / name, tokenizer=tokenizer, **options)
        return stream.for_inputs([InputSpec(each, np.dtype("int32"), shape) for each in inputs])

    return open_text


def fed(stream, name="input_ids"):
    return [stream.data.feeder.feeds(sample)[name][0].tolist() for sample in stream.data.samples()]


def test_lengths_vary_unless_the_model_or_a_batch_fixes_them(opened):
    padded = [[*GOOD, 3, 3], VERY_BAD]
    assert fed(opened()) == fed(opened(shape=(1, None))) == fed(opened(batch_size=2)) == [GOOD, VERY_BAD]
    assert fed(opened(shape=(4, None))) == padded
    assert next(iter(opened(batch_size=2)))["input_ids"].tolist() == padded
    assert [batch["input_ids"][0].tolist() for batch in full_batches(opened().data, BERT)] == padded
    with pytest.warns(CalibWarning, match="cut to 5 tokens"):
        ids, mask = (fed(opened(shape=(None, 5)), name) for name in BERT[:2])
    assert (ids, mask) == ([[*GOOD, 3], [1, 6, 8, 6, 2]], [[1, 1, 1, 1, 0], [1] * 5])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dev.tsv", "sentence\tlabel\ngood film \t1\nvery, very bad\t0\n"),
        ("dev.tsv", "label\ttext_a\r\n1\tgood film\r\n0\tvery, very bad\r\n".encode("utf-16")),
        ("dev.csv", 'Reviews\nDetails,Values\ntext,label\n,-\ngood film,1\n"very, very bad",0\n'),
        ("dev.tsv", "text;label\ngood film;1\nvery, very bad;0\n"),
        ("dev.txt", 'text,label\ngood film,1\n"very, very bad",0\n'),
        ("dev.csv", 'day,Satz,label\n2024-01-15,good film,1\n2024-01-16,"very, very bad",0\n'),
        ("dev.txt", "good film\t1\nvery, very bad\t0\n"),
        ("dev.csv", ',Satz,Wert\n0,good film,1\n1,"very,\nvery bad",0\n'),
        ("dev.csv", "id;text;source;label\n7;good film;a b c;1\n;;;\n9;very, very bad;d;0\n"),
    ],
)
def test_labelled_tables(opened, name, text):
    stream = opened(text, name)
    assert (fed(stream), [sample.label for sample in stream.data.samples()]) == ([GOOD, VERY_BAD], [1, 0])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("id,comment,created\n1,good,Jan 5 2024 10:00\n2,bad,Jan 6 2024 10:00\n", {}, [[4], [5]]),
        ("id,word,made\n1,good,Jan 5 2024\n2,bad,Jan 6 2024\n", {"column": "word"}, [[4], [5]]),
        (",0\n0,good film\n1,bad\n", {}, [[4, 7], [5]]),
        ("text;label;note\ngood;1;x\nbad\nfilm\n", {}, [[4], [5], [7]]),
        ("a,good film\na,bad\n", {}, [[4, 7], [5]]),
        ("text,text_pair,label\ngood,film,1\n", {}, [[4, 2, 7]]),
        ("document,query\nfilm,good\n", {}, [[4, 2, 7]]),
        ("film,good\nvery,bad\n", {"column": (2, 1)}, [[4, 2, 7], [5, 2, 6]]),
    ],
)
def test_the_right_columns_are_the_text(opened, text, options, expected):
    assert [ids[1:-1] for ids in fed(opened(text, "t.csv", **options))] == expected


def test_a_pair_gets_token_types_and_bare_quotes_stay_text(opened):
    stream = opened('sentence1\tsentence2\n" good\tbad\nfilm\tbad "\n', "dev.tsv")
    assert fed(stream) == [[1, 9, 4, 2, 5, 2], [1, 7, 2, 5, 9, 2]]
    assert fed(stream, "token_type_ids") == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 1]]


def test_inputs_of_other_names(opened):
    stream = opened(inputs=("x", "input_mask:0", "segment_ids:0", "position_ids"))
    assert (fed(stream, "x"), fed(stream, "position_ids")[0]) == ([GOOD, VERY_BAD], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": (*BERT, "pixel_values")}, "'pixel_values'.* cannot be filled from text"),
        ({"inputs": ("a", "b")}, "'a'.* cannot be filled from text"),
        ({"text": b"caf\xe9"}, "line 1 is not UTF-8"),
        ({"text": "\n"}, "holds no text"),
        ({"text": '{"text": "good film"}', "name": "t.jsonl"}, "holds JSON"),
        ({"text": "id,word,made\n1,good,Jan 5 2024\n2,bad,Jan 6 2024\n", "name": "t.csv"}, "holds the text"),
        ({"text": "query,positive\ngood,film\n", "name": "t.csv"}, "holds the text"),
        ({"text": "text\ngood, film\nvery, bad\n", "name": "t.csv"}, "line 2 has 2 cells"),
        ({"text": "a,b,n\nx y z,u v w,1\n", "name": "t.csv"}, "columns are 'a', 'b', 'n'"),
        ({"text": "text,label\ngood,1\nbad,1\nvery, very bad,0\n", "name": "t.csv"}, "line 4 has 3 cells"),
    ],
)
def test_refusals(opened, options, message):
    with pytest.raises(CalibError, match=message):
        fed(opened(**options))


def test_the_command(cli, tmp_path, tokenizer):
    text = "g (int64[B,T] input_ids) => (float[B,T] y) { y = Gather(w, input_ids) }"
    model = save_model(tmp_path / "m.onnx", text, w=np.arange(10, dtype=np.float32))
    (tmp_path / "t.txt").write_text("a very good film\nit is very bad\n")
    (tmp_path / "vocab.txt").write_text("good\n")
    run = ("run", model, tmp_path / "t.txt", "-o", tmp_path / "m.cache", "--threads", 1)
    assert "on 2 samples" in cli(*run, "--tokenizer", tokenizer).out
    assert "--tokenizer" in cli(*run).err
    assert "no such tokenizer file" in cli(*run, "--tokenizer", tmp_path / "absent.json").err
    assert "is not a tokenizer file" in cli(*run, "--tokenizer", tmp_path / "vocab.txt").err


def test_a_later_tokenizers_is_refused_with_the_release_to_install(opened, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(CalibError, match=r"tokenizers 1\.0\.1.* pip install 'tokenizers<1'"):
        opened()
