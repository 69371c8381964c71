"""A small tokenizer in the files, and chat templates in the layout, of a Kimi model."""

import base64
import functools
import json
import random

import tokenizers

# Written out, and not imported, so that a slip in the product's pattern shows.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By their distance from the end of the vocabulary.
SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>"}
SPECIAL |= {10: "<|im_system|>", 17: "<|im_middle|>", 254: "[UNK]", 255: "[PAD]"}
PLAIN = {11: "<|tool_calls_section_begin|>", 12: "<|tool_calls_section_end|>", 13: "<|tool_call_begin|>"}
PLAIN |= {14: "<|tool_call_argument_begin|>", 15: "<|tool_call_end|>", 22: "<think>", 23: "</think>"}
PIECES = [
    *("中", "文", "汉字", "々", "〇", "𠀀", "，", "。", "かな", "ー", "한", "ع", "कि"),
    *("a", "b", "def", "A", "HTTP", "Get", "é", "e\u0301", "É", "ǅ", "ʰ", "ß", "_"),
    *("'s", "'S", "'t", "'re", "'VE", "'m", "'ll", "'d", "'", "1", "23", "4567", "٣", "½"),
    *(" ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\r", "\xa0", "\x85", "\u3000", "\x00", "\x1c", "\xad"),
    *("😀", "👩\u200d💻", "👍🏽", "(", "):", "==", "/", "```", "<|", "|>"),
]


def random_text(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randrange(30)))


@functools.cache
def trained_ranks():
    """Trained on unsplit text: tokens span the places where the pattern cuts, so a wrong cut shows."""
    rng, bpe = random.Random(0), tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=list(map(chr, range(256))), show_progress=False
    )
    bpe.train_from_iterator((random_text(rng).encode().decode("latin-1") for _ in range(2000)), trainer)
    return {
        token.encode("latin-1"): rank for token, rank in sorted(bpe.get_vocab().items(), key=lambda x: x[1])
    }


def control_ids(ranks=None):
    return {text: len(ranks or trained_ranks()) + i for i, text in (SPECIAL | PLAIN).items()}


def template(opening="", past="", call_id="c.id"):
    """A reply starts with `opening`, and one in the history with `past`, which replaces its reasoning."""
    return (
        "{% set s = namespace(made=0, ids=[], answered=0) %}"
        "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson(separators=(',', ':')) }}"
        "<|im_end|>{% endif %}{% for m in messages %}"
        "<|im_{{ m.role if m.role in ('user', 'assistant') else 'system' }}|>"
        "{{ m.name or m.role }}<|im_middle|>"
        "{% if m.role == 'tool' %}## Return of {{ s.ids[s.answered] }}\n{% set s.answered = s.answered + 1 %}"
        "{% endif %}{% if m.role == 'assistant' %}PAST{{ m.content.split('</think>')[-1] }}"
        "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
        "{% set s.ids = s.ids + [CALL_ID] %}{% set s.made = s.made + 1 %}<|tool_call_begin|>{{ s.ids[-1] }}"
        "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>OPENING{% endif %}"
    ).replace("OPENING", opening).replace("PAST", past).replace("CALL_ID", call_id)  # fmt: skip


TEMPLATES = {
    "k2": template(),
    "k2-thinking": template("", "<think></think>", "'functions.' ~ c.function.name ~ ':' ~ s.made"),
    "k2.5": template("<think>{% if thinking is false %}</think>{% endif %}", "<think></think>"),
    "k2.7": template("<think>", "<think></think>"),
}


def kimi_files(template=TEMPLATES["k2"], ranks=None, **changes):
    ranks = ranks or trained_ranks()
    settings = {
        "added_tokens_decoder": {
            i: {"content": text, "special": text in SPECIAL.values(), "normalized": False}
            for text, i in control_ids(ranks).items()
        },
        "additional_special_tokens": [text for text in SPECIAL.values() if text.startswith("<")],
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
    }
    return {
        "tiktoken.model": b"".join(b"%s %d\n" % (base64.b64encode(t), rank) for t, rank in ranks.items()),
        "tokenizer_config.json": json.dumps(settings | changes).encode(),
        "chat_template.jinja": template.encode(),
    }
