import logging.handlers
from collections import OrderedDict

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import calib
from calib import BatchStream, CalibError, Preprocess
from calib.data.model_and_data import model_and_dataset, to_onnx
from tests.support import gaussian, require

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning"),  # PyTorch's own.
]
torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask=None, labels=None):
        return {"logits": self.head((self.embed(input_ids) * attention_mask[..., None]).sum(1))}


class Difference(nn.Module):
    def forward(self, left, right):
        return left - 2 * right


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.fixture
def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(144, 5)
    return nn.Sequential(*layers)


def loader(batch_size):
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(gaussian(22, 3, 8, 8)), torch.arange(22) % 5)
    return torch.utils.data.DataLoader(dataset, batch_size)


def shapes(model):
    return {spec.name: spec.shape for spec in model.inputs}


def test_the_saved_model_is_the_module_in_evaluation_mode_and_the_one_that_tables_name(cnn, tmp_path):
    cnn[1].eval()
    path = to_onnx(cnn, loader(4), tmp_path / "float.onnx")
    assert [each.training for each in cnn] == [True, False, True, True, True, True]
    images = gaussian(7, 3, 8, 8)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"input": images})
    np.testing.assert_allclose(found, cnn.eval()(torch.from_numpy(images)).detach(), atol=1e-5)
    table = calib.collect(*model_and_dataset(cnn, (x for x, _ in loader(1)))).table("minmax")
    assert dict(table) == dict(calib.collect(path, gaussian(22, 3, 8, 8)).table("minmax"))
    assert len(calib.export(path, table).int8_layers) == 2
    with pytest.raises(CalibError, match=r"Sequential is .*calib\.to_onnx"):
        calib.export(cnn, table)


def test_an_export_does_not_complain_that_torchvision_is_missing(cnn, tmp_path, monkeypatch):
    registry = logging.getLogger("torch.onnx._internal.exporter._registration")
    heard = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(registry, "handlers", [heard])
    real_export = torch.onnx.export

    def export(*args, **kwargs):
        registry.warning("torchvision is not installed. Skipping %s", "torchvision::nms")
        registry.warning("Something else.")
        return real_export(*args, **kwargs)

    monkeypatch.setattr(torch.onnx, "export", export)
    to_onnx(cnn, loader(4), tmp_path / "float.onnx")
    assert ([record.getMessage() for record in heard.buffer], registry.filters) == (["Something else."], [])


def test_a_loaders_targets_are_the_labels(cnn):
    table = calib.collect(*model_and_dataset(cnn, loader(4))).table("minmax")
    (result,) = calib.evaluate(cnn, table, loader(5)).to_dict()["results"]
    ((images, labels),) = loader(22)
    assert result["top1_fp32"] == (cnn.eval()(images).argmax(1) == labels).sum().item() / 22
    assert result["layers_int8"] == 2


def test_a_module_is_tuned_and_its_layers_ranked(cnn):
    with pytest.warns(calib.CalibWarning, match="Only 22 samples") as caught:
        tuned = calib.tune(cnn, loader(4), threads=1)
    assert {each.filename for each in caught if each.category is calib.CalibWarning} == {__file__}
    assert tuned.sqnr_db > 30
    ranked = calib.sensitivity(cnn, tuned.table, loader(3), threads=1).to_frame()
    assert sorted(ranked["layer"]) == sorted(tuned.model.int8_layers)


def test_dicts_of_tokens_may_vary_in_length():
    def batch(length):
        ids = torch.arange(3 * length).reshape(3, length) % 9
        return {"labels": torch.zeros(3), "attention_mask": torch.ones_like(ids), "input_ids": ids}

    model, dataset = model_and_dataset(Text(), [batch(5), batch(7)])
    assert shapes(model) == {"input_ids": (None, None), "attention_mask": (None, None)}
    assert calib.collect(model, dataset).samples == 6
    assert calib.collect(*model_and_dataset(Text(), [(batch(5), torch.zeros(3))])).samples == 3


@pytest.mark.parametrize("batch", [lambda x, y: (x, x), lambda x, y: [x, x, y], lambda x, y: ((x, x), y)])
def test_the_inputs_are_told_from_the_targets(batch):
    model, dataset = model_and_dataset(Difference(), [batch(torch.ones(2, 3), torch.zeros(2))])
    assert calib.collect(model, dataset).samples == 2
    assert shapes(model) == {"left": (None, 3), "right": (None, 3)}
    assert all(value.uses() for value in model.ir.graph.inputs)


def test_image_files_need_a_size(cnn, tmp_path):
    Image.new("RGB", (40, 20)).save(tmp_path / "x.ppm")
    model, _ = model_and_dataset(cnn, BatchStream(tmp_path, preprocess=Preprocess(size=8)))
    assert shapes(model) == {"input": (None, 3, 8, 8)}
    with pytest.raises(CalibError, match="size=224"):
        model_and_dataset(cnn, BatchStream(tmp_path, preprocess="imagenet"))


@pytest.mark.parametrize(
    ("module", "data", "message"),
    [
        (
            Branching(),
            [torch.ones(2, 3)],
            r"PyTorch cannot export Branching .* x \(2, 3\): .*data-dependent",
        ),
        (nn.Linear(4, 4), [torch.ones(2, 3)], "PyTorch cannot export Linear .*runs on this batch"),
        (Text(), [(torch.ones(2, 3), torch.ones(2, 3))], "the targets, or the argument 'attention_mask'"),
        (
            Difference(),
            [{"a": torch.ones(2), "b": torch.ones(2)}],
            "holds 'a', 'b', but .*forward takes 'left'",
        ),
        (Difference(), [], "empty"),
    ],
)
def test_what_will_not_export_gets_one_short_error(module, data, message, capfd):
    with pytest.raises(CalibError, match=message) as caught:
        model_and_dataset(module, data)
    assert "\n" not in str(caught.value)
    assert "def forward" not in capfd.readouterr().err
    assert module.training


@pytest.mark.parametrize(
    "batch",
    [lambda x, y: (x, y, ["a.png", "b.png"]), lambda x, y: (x, y, y), lambda x, y: {"image": x, "id": y}],
)
def test_what_follows_the_inputs_in_a_batch_is_left_out(batch):
    model, _ = model_and_dataset(nn.Linear(3, 2), [batch(torch.ones(2, 3), torch.arange(2))])
    assert list(shapes(model).values()) == [(None, 3)]


def test_layers_are_named_after_their_modules_and_no_source_is_stored(cnn, tmp_path):
    twice = nn.Linear(5, 5)
    module = nn.Sequential(OrderedDict(body=cnn, head=nn.Sequential(twice, nn.ReLU(), twice)))
    path = to_onnx(module, loader(4), tmp_path / "float.onnx")
    layers = [node.name for node in onnx.load(path).graph.node if node.op_type in ("Conv", "Gemm")]
    assert layers[:3] == ["body.0", "body.5", "head.0"]
    assert len(set(layers)) == 4
    assert b".py" not in path.read_bytes()


def test_a_hugging_face_decoder_is_exported_as_loaded(tmp_path):
    transformers = require("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, output_hidden_states=True, **sizes)
    decoder = transformers.LlamaForCausalLM(config).bfloat16()
    ids = torch.arange(12).reshape(2, 6)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    path = to_onnx(decoder, batch, tmp_path / "m.onnx", outputs=["hidden_states.1", "logits"])
    assert (decoder.dtype, decoder.config.use_cache) == (torch.bfloat16, True)

    session, longer = onnxruntime.InferenceSession(path), torch.arange(9)[None]
    assert [each.name for each in session.get_outputs()] == ["hidden_states.1", "logits"]
    feeds = {"input_ids": longer.numpy(), "attention_mask": np.ones((1, 9), np.int64)}
    expected = decoder.float()(longer).logits.detach()
    np.testing.assert_allclose(session.run(["logits"], feeds)[0], expected, atol=1e-4)


def test_an_output_that_the_module_lacks_is_refused_with_those_that_it_has(tmp_path):
    batch = {"input_ids": torch.ones(2, 3).long(), "attention_mask": torch.ones(2, 3).long()}
    with pytest.raises(CalibError, match=r"no output 'scores'. Choose from 'logits'"):
        to_onnx(Text(), batch, tmp_path / "m.onnx", outputs=["scores"])
