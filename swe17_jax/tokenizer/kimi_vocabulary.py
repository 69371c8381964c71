"""Kimi's tiktoken.model as a `tokenizers` BPE, without running the code that comes with it."""

import base64
import codecs
from collections.abc import Mapping
from typing import Any

import msgspec
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from swe17_jax.errors import InputError, require

# The file holds neither the pattern that splits text into words nor the number of control tokens after it.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED = 256
_MOST_RESERVED = 258  # K2's code has two more, which its embedding lacks

# ByteLevel spells a visible byte as itself, and the others as the characters from 256 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + i for i, byte in enumerate(_INVISIBLE)}


class _Added(msgspec.Struct):
    content: str
    special: bool = False


def convert(data: bytes, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Builds the tokenizer from the bytes of tiktoken.model and the contents of tokenizer_config.json."""
    code = str(settings.get("auto_map") or "")
    require(
        not code or "tokenization_kimi." in code or "tokenization_moonshot." in code,
        f"the model's tiktoken.model is not Kimi's, so how it splits words is unknown: its code is {code}",
    )
    ranks = _read_ranks(data)
    added = _control_tokens(settings, len(ranks))
    # tiktoken joins any two neighbours that make a token, lowest rank first, and takes a known word whole.
    merges = [
        (token[:i], token[i:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for i in range(1, len(token))
        if token[:i] in ranks and token[i:] in ranks
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [tokenizers.AddedToken(t.content, special=t.special, normalized=False) for t in added]
    )
    for i, token in enumerate(added, len(ranks)):
        require(
            tokenizer.token_to_id(token.content) == i,
            f"the model's tokenizer_config.json gives id {i} an empty or repeated token: {token.content!r}",
        )
    return tokenizer


def _read_ranks(data: bytes) -> dict[str, int]:
    require(
        not data.startswith(b"version https://git-lfs"),
        "the model's tiktoken.model is a Git LFS pointer; fetch the file with `git lfs pull`",
    )
    damaged = "the model's tiktoken.model is damaged"
    ranks: dict[str, int] = {}
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, digits = line.split()
            token, rank = base64.b64decode(encoded, validate=True), int(digits)
        except ValueError:
            raise InputError(f"{damaged}: line {number} is not a base64 token and a rank") from None
        spelled = token.decode("latin-1").translate(_SPELLING)
        require(spelled not in ranks, f"{damaged}: line {number} repeats a token")
        ranks[spelled] = rank
    require(ranks, "the model's tiktoken.model is empty")
    if missing := set(range(len(ranks))).difference(ranks.values()):
        raise InputError(f"{damaged}: no token has rank {min(missing)}")
    # The BPE would silently drop such a byte from a text.
    if missing := {byte for byte in range(256) if chr(byte).translate(_SPELLING) not in ranks}:
        raise InputError(f"{damaged}: the byte {min(missing):#04x} has no token")
    return ranks


def _control_tokens(settings: Mapping[str, Any], first: int) -> list[_Added]:
    """The control tokens, whose ids start at `first`."""
    source = "added_tokens_decoder in the model's tokenizer_config.json"
    try:
        named = msgspec.convert(settings.get("added_tokens_decoder", {}), dict[int, _Added], str_keys=True)
    except msgspec.ValidationError as error:
        raise InputError(f"{source} cannot be read: {error}") from None
    require(named, f"tiktoken.model needs {source}, which names the control tokens")
    require(
        min(named) == first,
        f"the model's tiktoken.model is cut short or another model's: it has {first:,} tokens, "
        f"and the control tokens start at {min(named):,}",
    )
    require(max(named) < first + _MOST_RESERVED, f"{source} has the id {max(named):,}, which is not reserved")
    ids = range(first, max(first + _RESERVED, max(named) + 1))
    return [named.get(i) or _Added(f"<|reserved_token_{i}|>", special=True) for i in ids]
