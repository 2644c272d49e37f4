"""Turns text into a model's inputs, with a Hugging Face `tokenizer.json`."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.errors import CalibError, warn
from calib.extras import require
from calib.files import PathLike, decode_text, read_bytes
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


class TokenizerFile:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
        remedy = "Give the model's tokenizer.json, which AutoTokenizer's save_pretrained writes."
        if not self.path.exists():
            raise CalibError(f"{self.path}: no such tokenizer file. {remedy}")
        self._library = require("tokenizers", extra="text", purpose="--tokenizer")
        if not self._library.__version__.startswith("0."):
            raise CalibError(
                f"--tokenizer cannot use tokenizers {self._library.__version__}, whose API changed in 1.0. "
                "Run: pip install 'tokenizers<1'"
            )
        try:
            self._json = self._library.Tokenizer.from_str(decode_text(read_bytes(self.path))).to_str()
        except BaseException as error:  # A Rust panic is not an Exception.
            raise CalibError(f"{self.path} is not a tokenizer file ({error}). {remedy}") from None

    def __str__(self) -> str:
        return f"tokenizer ({hashlib.sha256(self._json.encode()).hexdigest()[:8]})"

    def encoder(self, inputs: Sequence[InputSpec], length: int | None = None) -> "Encoder":
        return Encoder(self._library.Tokenizer.from_str(self._json), inputs, length)


class Encoder:
    """Text keeps its own length, unless the model's inputs or `length` fix one."""

    def __init__(self, tokenizer: Any, inputs: Sequence[InputSpec], length: int | None) -> None:
        self._tokenizer, self._roles = tokenizer, _roles(inputs)
        self.length = next((spec.shape[-1] for spec in inputs if spec.shape and spec.shape[-1]), length)
        padding, truncation = tokenizer.padding, tokenizer.truncation or {}
        self._limit = self.length or truncation.get("max_length", _USUAL_LIMIT)
        tokenizer.enable_truncation(self._limit, direction=truncation.get("direction", "right"))
        tokenizer.no_padding()
        if self.length:
            known = (tokenizer.token_to_id(token) for token in _PAD_TOKENS)
            padding = padding or {"pad_id": next((each for each in known if each is not None), 0)}
            tokenizer.enable_padding(**padding | {"length": self.length, "pad_to_multiple_of": None})

    def __call__(self, text: Text, name: str) -> Feeds:
        try:
            encoding = self._tokenizer.encode(*text)
        except Exception as error:
            raise CalibError(
                f"The tokenizer fails on {name} ({error}). Fix the text, or pass --skip-bad."
            ) from None
        if encoding.overflowing:
            warn(f"Longer texts are cut to {self._limit} tokens, the limit of the model or tokenizer.")
        mask = np.array(encoding.attention_mask, np.int64)
        values = {
            "input_ids": encoding.ids,
            "attention_mask": mask,
            "token_type_ids": encoding.type_ids,
            "position_ids": np.maximum(mask.cumsum() - 1, 0),
        }
        return {input: np.array(values[role], np.int64) for input, role in self._roles.items()}


def _roles(inputs: Sequence[InputSpec]) -> dict[str, str]:
    """Each input's role, from its name. If only one integer input is unrecognised, it takes the token ids."""
    if not inputs:
        return {role: role for role in ("input_ids", "attention_mask", "token_type_ids")}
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
