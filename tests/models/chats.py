"""Chat templates in the manners of the published ones, and tokenizers for them."""

import json

from models.checkpoints import byte_tokenizer, make_checkpoint
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.utils.chat_template_utils import render_jinja_template

from tensorproof.models.generation.decoder import Decoder

BOS, START, END = "<|endoftext|>", "<|start|>", "<|end|>"
SPECIAL_TOKENS = {"bos_token": BOS, "eos_token": END}

TEMPLATES = {
    "headers": """{{ bos_token }}
{%- for message in messages %}
    {{- '<|start|>' + message.role[0] + '\\n' + message.content | trim + eos_token + '\\n' }}
{%- endfor %}
{% if add_generation_prompt %}
<|start|>a
{% endif %}
""",
    "declared": (
        "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}:"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|end|>"
        "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    ),
    # The system prompt moves to the last question, and nothing opens an answer.
    "brackets": (
        "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
        "{% set last = turns | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}"
        "{% for m in turns %}{% if m.role == 'assistant' %}{{ m.content.strip() + eos_token }}"
        "{% continue %}{% endif %}[{% if m is sameas last and messages[0].role == 'system' %}"
        "{{ messages[0] | tojson }}{% endif %}{{ m.content }}]{% endfor %}"
    ),
    # Only the last answer keeps its thoughts.
    "thinking": (
        "{% for m in messages %}<|start|>{{ m.role }} {% if m.role == 'assistant' and loop.last %}"
        "<think>{{ m.content.rpartition('</think>')[0].removeprefix('<think>') }}</think>"
        "{% endif %}{{ m.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    ),
    "plain": (
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content | trim + '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT: {% endif %}"
    ),
}

# The last answer ends with another token than the earlier ones.
TWO_ENDS = (
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}"
    "{{ bos_token if loop.last and m.role == 'assistant' else eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
)

# With tools, and with reasoning that is kept only since the last question.
AGENT = """\
{% set asked = namespace(at=0) %}
{% for m in messages %}
    {% if m.role == 'user' and not m.content.startswith('<result>') %}
        {% set asked.at = loop.index %}
    {% endif %}
{% endfor %}
{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{% for m in messages if m.role != 'developer' %}
<|start|>{{ m.role }}:
    {%- if m.role == 'assistant' %}
        {% set thought, _, said = m.content.rpartition('</think>') %}
        {% set thought = m.reasoning_content or thought.removeprefix('<think>') %}
        {% if loop.index > asked.at and (thought or loop.last) %}
<think>{{ thought }}</think>
        {%- endif %}
{{ said }}
        {%- for call in m.tool_calls or [] %}
<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>
        {%- endfor %}
    {% elif m.role == 'tool' %}<result>{{ m.content }}</result>
    {%- else %}{{ m.content | trim }}{% endif %}<|end|>
{%- endfor %}
{% if add_generation_prompt %}
<|start|>assistant:{{ '<think></think>' if enable_thinking is false }}
{%- endif %}
"""
AGENT_TOKENS = ["<think>", "</think>", "<call>", "</call>", "<result>", "</result>"]


def chat_tokenizer() -> Tokenizer:
    """Like Llama's, it adds a BOS of its own unless it is told not to."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([START, END])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )
    return tokenizer


def character_tokenizer(characters: str, kind: str = "bpe") -> Tokenizer:
    vocabulary = {character: i for i, character in enumerate(characters)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, []) if kind == "bpe" else models.WordLevel(vocabulary)
    )
    if kind != "bpe":
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([BOS, START, END])
    return tokenizer


def make_chat_checkpoint(folder, template="headers", tokenizer=None, context=160):
    """The config names no end token, so only the template can tell where an answer ends."""
    tokenizer = tokenizer or chat_tokenizer()
    sizes = {"vocab_size": tokenizer.get_vocab_size() + 3, "n_positions": context}
    bos = tokenizer.token_to_id(BOS)
    make_checkpoint(folder, tie_word_embeddings=False, bos_token_id=bos, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATES[template], **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def text_of_transformers(template, messages, answer=True, **variables):
    [text], _ = render_jinja_template(
        [messages],
        chat_template=template,
        add_generation_prompt=answer,
        **SPECIAL_TOKENS | variables,
    )
    return text


def ids_of_transformers(template, tokenizer, messages, answer=True):
    text = text_of_transformers(TEMPLATES[template], messages, answer)
    return tokenizer.encode(text, add_special_tokens=False).ids


def record_feeds(monkeypatch):
    """A list that gains (the tokens in the cache, the ids) for each pass through a model."""
    feeds, feed = [], Decoder.feed

    def recording(decoder, ids):
        feeds.append((decoder.length, ids.tolist()[0]))
        return feed(decoder, ids)

    monkeypatch.setattr(Decoder, "feed", recording)
    return feeds
