"""Reads a model's vocabulary and its JSON settings from the bytes of its files."""

import codecs
import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from swe17_jax.errors import InputError, require
from swe17_jax.tokenizer import kimi_vocabulary

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """One of a model's JSON files; empty if the model has none."""
    try:
        settings = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise InputError(f"the model's {name} is not valid JSON: {error}") from None
    require(isinstance(settings, dict), f"the model's {name} is not a JSON object")
    return settings


def tokenizer_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The tokenizer's settings, which transformers spreads over two files."""
    return read_settings(files, "special_tokens_map.json") | read_settings(files, "tokenizer_config.json")


def portable_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A model's files, with a tokenizer that transformers loads without running any code of the model's."""
    if "tokenizer.json" in files or "tiktoken.model" not in files:
        return dict(files)
    settings = read_settings(files, "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings.pop("auto_map", None)
    return {
        **files,
        "tokenizer.json": read_vocabulary(files).to_str().encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
    }


def read_vocabulary(files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    """Loads tokenizer.json, or else converts Kimi's tiktoken.model."""
    if "tokenizer.json" not in files:
        require("tiktoken.model" in files, "the model has no tokenizer.json or tiktoken.model")
        return kimi_vocabulary.convert(files["tiktoken.model"], read_settings(files, "tokenizer_config.json"))
    try:
        vocabulary = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"].removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InputError(f"the model's tokenizer.json cannot be read: {error}") from None
    try:
        _add_listed_tokens(vocabulary, files)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the added tokens in the model's tokenizer_config.json cannot be read: {error}"
        ) from None
    return vocabulary


def _add_listed_tokens(vocabulary: tokenizers.Tokenizer, files: Mapping[str, bytes]) -> None:
    """Adds the tokens that only the settings files list, in the order in which transformers adds them."""
    settings = tokenizer_settings(files)
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        known = vocabulary.get_vocab()
        ids = read_settings(files, "added_tokens.json")
        listed = {number: {"content": text} for text, number in ids.items() if text not in known}
    for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
        flags = {name: token[name] for name in _TOKEN_FLAGS if name in token}
        vocabulary.add_tokens([tokenizers.AddedToken(token["content"], **flags)])

    named = [settings.get(f"{name}_token") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    added = {token.content for token in vocabulary.get_added_tokens_decoder().values()}
    for token in filter(None, [*named, *(more.values() if isinstance(more, dict) else more)]):
        if (text := token["content"] if isinstance(token, dict) else token) not in added:
            vocabulary.add_special_tokens([text])
