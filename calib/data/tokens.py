"""Turns text into a model's inputs as transformers does, with a model's folder or its `tokenizer.json`."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calib.errors import CalibError, option, require, warn
from calib.files import PathLike, read_text
from calib.graph.inputs import Feeds, InputSpec

# One sentence, or a pair.
Text = tuple[str, ...]

# The longest sequence that BERT-like models have position embeddings for.
_USUAL_LIMIT = 512
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_ROLES = {
    "attention_mask": re.compile(r"(attention|attn|input)?_?masks?"),
    "token_type_ids": re.compile(r"(token_?type|type|segment|seg)s?(_?ids)?"),
    "position_ids": re.compile(r"(position|pos)s?(_?ids)?"),
    "input_ids": re.compile(r"(input|token|input_?word|word)s?(_?ids)?|ids|text|src"),
}
# A decoder's keys and values of earlier tokens, as batch x heads x tokens x size.
_PAST = re.compile(r"past([._]?key_?values?|[._]?(key|value)s?)?[._\d]+(key|value)?")
# These tokenizer classes pad on the left unless their config says otherwise.
_PAD_LEFT = re.compile(r"(CodeLlama|Cohere|Gemma|Llama|Siglip2|XLNet)Tokenizer(Fast)?")
# Models from fairseq number their tokens from the padding's id plus one. This matches a model type or tokenizer class.
_COUNT_FROM_PADDING = re.compile(
    r"roberta|camembert|mpnet|longformer|luke|data2vec-text|xmod|ibert|^esm|markuplm"
)
# transformers writes 1e30 for a tokenizer that has no limit.
_NO_LIMIT = 10**9


@dataclass(frozen=True)
class _Conventions:
    """How transformers calls the tokenizer. `first_position` is None where no file says."""

    limit: int
    cut_side: str
    pad_side: str
    pad_id: int
    first_position: int | None
    has_token_types: bool


class TokenizerFile:
    """`files` are `path` and, if a folder was given, the configs beside it."""

    def __init__(self, path: PathLike) -> None:
        is_folder = Path(path).is_dir()
        self.path = Path(path, "tokenizer.json") if is_folder else Path(path)
        remedy = (
            "Give the model's folder with its tokenizer.json, which AutoTokenizer's save_pretrained writes."
        )
        if not self.path.exists():
            raise CalibError(f"{self.path}: no such tokenizer file. {remedy}")
        self._library = require("tokenizers", extra="text", purpose="Reading text")
        if not self._library.__version__.startswith("0."):
            raise CalibError(
                f"calib cannot use tokenizers {self._library.__version__}, whose API changed in 1.0. "
                "Run: pip install 'tokenizers<1'"
            )
        try:
            tokenizer = self._library.Tokenizer.from_str(read_text(self.path))
        except BaseException as error:  # A Rust panic is not an Exception.
            raise CalibError(f"{self.path} is not a tokenizer file ({error}). {remedy}") from None
        configs = [Path(path, name) for name in ("tokenizer_config.json", "config.json")]
        self.files = [self.path, *(each for each in configs if each.is_file())]
        self._json = tokenizer.to_str()
        try:
            self._conventions = _conventions(tokenizer, *map(_read_config, configs))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise CalibError(
                f"The configs in {path} cannot be read ({error}). Fix them, or give {self.path} alone."
            ) from None

    def __str__(self) -> str:
        described = self._json + (repr(self._conventions) if self.files[1:] else "")
        return f"tokenizer ({hashlib.sha256(described.encode()).hexdigest()[:8]})"

    def encoder(self, inputs: Sequence[InputSpec], length: int | None = None) -> "Encoder":
        return Encoder(self._library.Tokenizer.from_str(self._json), self._conventions, inputs, length)


def _read_config(path: Path) -> dict[str, Any]:
    stated = json.loads(read_text(path)) if path.is_file() else {}
    return {key: value for key, value in stated.items() if value is not None}


def _conventions(tokenizer: Any, config: dict[str, Any], model: dict[str, Any]) -> _Conventions:
    padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
    kind, processor = config.get("tokenizer_class", ""), type(tokenizer.post_processor).__name__

    pad_token = config.get("pad_token", padding.get("pad_token"))
    pad_tokens = (pad_token.get("content") if isinstance(pad_token, dict) else pad_token, *_PAD_TOKENS)
    pad_id = next(
        (each for each in map(tokenizer.token_to_id, filter(None, pad_tokens)) if each is not None), 0
    )

    family = model.get("model_type", kind.lower())
    first_position: int | None = 0
    if _COUNT_FROM_PADDING.search(family or processor.lower()):
        first_position = pad_id + 1
    elif not family and tokenizer.token_to_id("<pad>") == 1:  # fairseq's vocabulary, which OPT has too.
        first_position = None

    # The limit in tokenizer.json is left over from its author's last call, and transformers resets it.
    positions = model.get("max_position_embeddings", model.get("n_positions", 0)) - (first_position or 0)
    limits = [int(each) for each in (config.get("model_max_length", 0), positions) if 0 < each < _NO_LIMIT]
    cut_side = config.get("truncation_side", truncation.get("direction", "right"))
    usual_side = "left" if _PAD_LEFT.fullmatch(kind) else "right"
    pad_side = config.get("padding_side", padding.get("direction", usual_side))
    if not {cut_side, pad_side} <= {"left", "right"}:
        raise ValueError("'padding_side' and 'truncation_side' must be left or right")
    return _Conventions(
        limit=min(limits, default=truncation.get("max_length", _USUAL_LIMIT)),
        cut_side=cut_side,
        pad_side=pad_side,
        pad_id=pad_id,
        first_position=first_position,
        # GPT-2 accepts token types, and would add an embedding for them that it was never trained with.
        has_token_types=model.get("type_vocab_size", 0) > 1 if model else processor != "ByteLevel",
    )


class Encoder:
    """Text keeps its own length, unless the model's inputs or `length` fix one. A decoder's past is empty."""

    def __init__(
        self, tokenizer: Any, conventions: _Conventions, inputs: Sequence[InputSpec], length: int | None
    ) -> None:
        self._tokenizer, self._first_position = tokenizer, conventions.first_position or 0
        self._past = {spec.name: _empty_past(spec) for spec in inputs if _PAST.fullmatch(spec.name.lower())}
        inputs = [spec for spec in inputs if spec.name not in self._past]
        usual = ["input_ids", "attention_mask", *["token_type_ids"] * conventions.has_token_types]
        self._roles = _roles(inputs) or {role: role for role in usual}
        self.length = next((spec.shape[-1] for spec in inputs if spec.shape and spec.shape[-1]), length)
        if self._past and self.length == 1:
            raise CalibError(
                "The decoder takes one token at a time, so a text cannot be fed to it in one pass. "
                "Export it with a free number of tokens."
            )
        if conventions.first_position is None and "position_ids" in self._roles.values():
            raise CalibError(
                "The model takes position_ids, and tokenizer.json does not say whether they count from 0 or, as "
                f"RoBERTa's do, from 2. Give the model's folder, with its config.json, as {option('tokenizer')}."
            )
        self._limit = self.length or conventions.limit
        tokenizer.enable_truncation(self._limit, direction=conventions.cut_side)
        tokenizer.no_padding()
        if self.length:
            tokenizer.enable_padding(
                direction=conventions.pad_side, pad_id=conventions.pad_id, length=self.length
            )

    def __call__(self, text: Text, name: str) -> Feeds:
        try:
            encoding = self._tokenizer.encode(*text)
        except Exception as error:
            raise CalibError(
                f"The tokenizer fails on {name} ({error}). Fix the text, or pass {option('skip_bad')}."
            ) from None
        if encoding.overflowing:
            warn(f"Longer texts are cut to {self._limit} tokens, the limit of the model or tokenizer.")
        mask = np.array(encoding.attention_mask, np.int64)
        values = {
            "input_ids": encoding.ids,
            "attention_mask": mask,
            "token_type_ids": encoding.type_ids,
            "position_ids": np.maximum(mask.cumsum() * mask + self._first_position - 1, 0),
        }
        return {input: np.array(values[role], np.int64) for input, role in self._roles.items()} | self._past


def _empty_past(spec: InputSpec) -> np.ndarray:
    """With no earlier tokens, the decoder reads the whole text in one pass, as it reads a prompt."""
    if spec.shape is None or len(spec.shape) != 4 or spec.shape[1:].count(None) != 1:
        raise CalibError(
            f"The input {spec} cannot be left empty, which needs a batch axis, a free number of tokens, and fixed "
            "heads. Export the decoder without its past, as calib.to_onnx does."
        )
    return np.zeros([size or 0 for size in spec.shape[1:]], spec.dtype)


def _roles(inputs: Sequence[InputSpec]) -> dict[str, str]:
    """Each input's role, from its name. If only one integer input is unrecognised, it takes the token ids."""
    roles = {}
    for spec in inputs:
        name = re.sub(r"[:._]\d+\Z", "", spec.name.lower())
        roles[spec.name] = next((role for role, names in _ROLES.items() if names.fullmatch(name)), "")
    unknown = [spec for spec in inputs if not roles[spec.name]]
    if len(unknown) == 1 and "input_ids" not in roles.values():
        roles[unknown[0].name] = "input_ids"
    for spec in inputs:
        role = roles[spec.name]
        takes_tokens = role != "input_ids" or (
            spec.dtype.kind in "iu" and list(roles.values()).count(role) == 1
        )
        if not (role and takes_tokens and (spec.shape is None or len(spec.shape) in (1, 2))):
            raise CalibError(
                f"The input {spec} cannot be filled from text. A tokenizer gives {', '.join(reversed(_ROLES))}, "
                "each with one value per token. Tokenize in Python, and save an .npz with one key per input."
            )
    return roles
