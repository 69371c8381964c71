"""Kimi's tiktoken.model, against the tiktoken library."""

import itertools
import json
import random

import pytest

from swe17_jax.errors import InputError
from swe17_jax.tokenizer.files import portable_files
from swe17_jax.tokenizer.text import Tokenizer
from tests.support.checkpoints import byte_tokenizer_files
from tests.support.kimi import PATTERN, PIECES, TEMPLATES, control_ids, kimi_files, random_text, trained_ranks

FILES, IDS, FIRST = kimi_files(), control_ids(), len(trained_ranks())
LINES = FILES["tiktoken.model"].splitlines()
RESERVED = f"<|reserved_token_{FIRST + 5}|>"
WITH_CONTROL = [*PIECES, *IDS, RESERVED]
BYTES = [bytes([byte]) for byte in range(256)]


def reference(ranks):
    names = {i: text for text, i in control_ids(ranks).items()}
    special = {names.get(i, f"<|reserved_token_{i}|>"): i for i in range(len(ranks), len(ranks) + 256)}
    tiktoken = pytest.importorskip("tiktoken")
    return tiktoken.Encoding("small", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def with_lines(lines, end=b"\n"):
    return FILES | {"tiktoken.model": end.join(lines)}


def with_added(tokens):
    return kimi_files(added_tokens_decoder={FIRST + i: {"content": text} for i, text in tokens.items()})


def test_text_gets_tiktokens_ids_even_if_it_spells_a_control_token():
    ours, theirs, rng = Tokenizer(FILES), reference(trained_ranks()), random.Random(1)
    for _ in range(3000):
        text = random_text(rng, WITH_CONTROL)
        ids = ours.encode(text)
        assert ids == theirs.encode_ordinary(text), text
        assert ours.decode(ids) == text


def test_any_ids_decode_as_in_tiktoken():
    ours, theirs, rng = Tokenizer(FILES), reference(trained_ranks()), random.Random(2)
    assert ours.size == theirs.n_vocab
    for ids in [range(ours.size), *(rng.choices(range(ours.size), k=5) for _ in range(500))]:
        assert ours.decode(ids) == theirs.decode(list(ids))


@pytest.mark.parametrize("seed", range(5))
def test_ranks_that_no_training_would_give_merge_as_in_tiktoken(seed):
    """A token may come before its parts, have several pairs of parts, or have none."""
    rng = random.Random(seed)
    words = [bytes(word) for n in range(2, 7) for word in itertools.product(b"ab", repeat=n)]
    ranks = {token: rank for rank, token in enumerate(BYTES + rng.sample(words, 50))}
    ours, theirs = Tokenizer(kimi_files(ranks=ranks)), reference(ranks)
    for text in [*map(bytes.decode, words), *(random_text(rng, "ab") for _ in range(200))]:
        assert ours.encode(text) == theirs.encode_ordinary(text), text


def test_only_the_templates_markup_becomes_control_tokens():
    theirs, text = reference(trained_ranks()), " ".join([*IDS, RESERVED])
    before, after = "<|im_user|>user<|im_middle|>", "<|im_end|><|im_assistant|>assistant<|im_middle|>"
    assert Tokenizer(FILES).prompt([{"role": "user", "content": text}]) == [
        *theirs.encode(before, allowed_special="all"),
        *theirs.encode_ordinary(text),
        *theirs.encode(after, allowed_special="all"),
    ]


def test_an_assistant_may_write_only_the_tokens_that_are_not_special():
    ids = Tokenizer(FILES).reply(f"<think>[EOS]{RESERVED}<|im_user|><|tool_call_begin|>")
    assert [i for i in ids if i >= FIRST] == [
        IDS[t] for t in ("<think>", "<|tool_call_begin|>", "<|im_end|>")
    ]


def test_stop_ids_hold_the_end_of_a_turn_and_those_of_the_text_config():
    config = json.dumps({"eos_token_id": 7, "text_config": {"eos_token_id": 8}}).encode()
    assert Tokenizer(FILES | {"config.json": config}).stop_ids == {7, 8, IDS["[EOS]"], IDS["<|im_end|>"]}


def test_k2s_two_further_ids_may_be_named():
    assert Tokenizer(with_added({0: "[BOS]", 257: "[PAD]"})).decode([FIRST + 257]) == "[PAD]"


@pytest.mark.parametrize(
    "files",
    [
        with_lines(LINES, b"\r\n"),
        with_lines([b"\xef\xbb\xbf" + LINES[0], *LINES[1:]]),
        with_lines([b"", *LINES, b""], b"\n \n"),
        with_lines(LINES[::-1]),
        kimi_files(auto_map={"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]}),
    ],
    ids=["crlf", "bom", "blank lines", "unsorted", "moonlight"],
)
def test_harmless_differences_give_the_same_tokenizer(files):
    assert portable_files(files)["tokenizer.json"] == portable_files(FILES)["tokenizer.json"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (with_lines([]), "tiktoken.model is empty"),
        (with_lines([b"version https://git-lfs.github.com/spec/v1", b"size 9"]), "Git LFS pointer"),
        (with_lines([*LINES[:9], b"YWJj"]), "line 10 is not a base64 token and a rank"),
        (with_lines([*LINES[:9], b"YW*Jj 9"]), "line 10 is not a base64"),
        (with_lines([*LINES[:9], b"YWJj \xff"]), "line 10 is not a base64"),
        (with_lines([*LINES[:9], LINES[0]]), "line 10 repeats a token"),
        (with_lines(LINES[:300] + LINES[301:]), "no token has rank 300"),
        (with_lines([b"enp6eno= 0", *LINES[1:]]), "the byte 0x00 has no token"),
        (with_lines(LINES[:-1]), "cut short"),
        ({"tiktoken.model": FILES["tiktoken.model"]}, "needs added_tokens_decoder"),
        (kimi_files(added_tokens_decoder={"x": {}}), "added_tokens_decoder .* cannot be read"),
        (with_added({0: "[BOS]", 258: "[PAD]"}), "not reserved"),
        (with_added({0: "[BOS]", 1: "[BOS]"}), "repeated token"),
        (with_added({0: "a"}), "repeated token"),
        (with_added({0: ""}), "empty or repeated"),
        (kimi_files(auto_map={"AutoTokenizer": ["tokenization_other.Other", None]}), "not Kimi's"),
    ],
)
def test_a_refusal_names_its_cause(files, cause):
    with pytest.raises(InputError, match=cause):
        Tokenizer(files)


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25"])
def test_portable_files_load_in_transformers_with_the_same_ids(tmp_path, model_type):
    transformers = pytest.importorskip("transformers")
    files = kimi_files(TEMPLATES["k2.5"]) | {"config.json": json.dumps({"model_type": model_type}).encode()}
    portable = portable_files(files)
    assert {name for name in portable if portable[name] != files.get(name)} == {
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert b"TikToken" not in portable["tokenizer_config.json"]
    for name, data in portable.items():
        (tmp_path / name).write_bytes(data)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    ours, again, theirs = Tokenizer(files), Tokenizer(portable), reference(trained_ranks())
    assert (again.stop_ids, again.markup_ids) == (ours.stop_ids, ours.markup_ids)
    rng = random.Random(3)
    for _ in range(100):
        text, messages = random_text(rng, WITH_CONTROL), [{"role": "user", "content": random_text(rng)}]
        assert loaded.encode(text) == theirs.encode(text, allowed_special="all")
        assert loaded.decode(loaded.encode(text)) == text
        expected = loaded.apply_chat_template(messages, add_generation_prompt=True, thinking=False)
        assert ours.prompt(messages) == again.prompt(messages) == expected["input_ids"]


def test_other_files_are_portable_already():
    for files in ({}, byte_tokenizer_files(), FILES | byte_tokenizer_files()):
        assert portable_files(files) == files
