"""Published chat templates, rendered by us and by transformers, with tools and without.

    python checks/chat_templates.py llama.cpp/models/templates/*.jinja

It fails if a text differs, or if we refuse a conversation that transformers renders whole.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.conversations import checked_messages
from tensorproof.models.text.omissions import require_places
from tensorproof.models.text.template import Template

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MARKS = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
PROPERTIES = {
    "city": {"type": "string", "description": "Such as Zürich"},
    "unit": {"type": "string", "enum": ["C", "F"], "description": "Of temperature"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "From today"},
    "more": {"type": "object", "properties": {"wind": {"type": "boolean"}}, "description": "Rest"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": PARAMETERS}}
    for name, text in (("weather", "The <forecast> & more"), ("tides", "High and low"))
]
ARGUMENTS = {"city": 'Zürich "ZH"', "days": [0, 1], "more": {"wind": True}}


def said(role: str, content: object, **others: object) -> dict[str, Any]:
    return {"role": role, "content": content, **others}


def calling(*names: str, **others: str) -> list[dict[str, Any]]:
    """A message with these calls, and their results."""
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": f, "arguments": ARGUMENTS}}
        for n, f in enumerate(names)
    ]
    results = [
        said("tool", f'{{"result": {n}7}}', tool_call_id=f"call0000{n}", name=name)
        for n, name in enumerate(names)
    ]
    return [said("assistant", "", tool_calls=calls) | others, *results]


SYSTEM, ASKED = said("system", "Be brief."), said("user", " Will it rain?\n")
AGAIN = [said("assistant", "No."), said("user", "And tomorrow?")]
THOUGHT = {"reasoning_content": "Look it up.", "thinking": "Look it up."}
PARTS = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]
# We join a message's parts, and give its reasoning the name that the template prints.
DUMPED, KEPT = ("'type': 'thinking'", '"type": "thinking"'), ("Look it up.", "Hm.", "No.", "ZH")
CASES: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "a question": ([ASKED], {}),
    "a system prompt": ([SYSTEM, ASKED, *AGAIN], {}),
    "thinking": ([ASKED, *AGAIN], {"enable_thinking": True}),
    "no thinking": ([SYSTEM, ASKED], {"enable_thinking": False}),
    "effort": ([ASKED], {"reasoning_effort": "low"}),
    "earlier reasoning": ([ASKED, AGAIN[0] | THOUGHT, AGAIN[1]], {}),
    "a thinking part": ([ASKED, said("assistant", PARTS), AGAIN[1]], {}),
    "tools": ([ASKED], {"tools": TOOLS}),
    "many tools": ([SYSTEM, ASKED], {"tools": TOOLS * 64}),
    "a call": ([SYSTEM, ASKED, *calling("weather")], {"tools": TOOLS}),
    "two calls": ([ASKED, *calling("weather", "tides")], {"tools": TOOLS}),
    "a call with text": ([ASKED, *calling("weather", content="Wait.")], {"tools": TOOLS}),
    "a call with reasoning": ([ASKED, *calling("weather", **THOUGHT)], {"tools": TOOLS}),
    "after a call": ([ASKED, *calling("weather"), *AGAIN], {"tools": TOOLS}),
    "a long session": ([ASKED, *[*calling("weather"), *AGAIN] * 100], {"tools": TOOLS}),
}


def tokenizer_for(source: str) -> Tokenizer:
    """Of bytes, and of what looks like a special token in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL.values(), *sorted(set(MARKS.findall(source)))])
    return tokenizer


def verdict(template: Template, tokenizer: Tokenizer, case: str) -> tuple[str, str]:
    messages, variables = CASES[case]
    given: dict[str, Any] = {"chat_template": template.text, "add_generation_prompt": True}
    given.update(SPECIAL, **variables)
    try:
        theirs = render_jinja_template([messages], **given)[0][0]
    except Exception:
        return "refused by transformers", ""
    try:
        ours = template.prompt(checked := checked_messages(messages), variables)
    except ValueError as error:
        return "REFUSED", str(error)
    if ours != tokenizer.encode(theirs).ids:
        text = tokenizer.decode(ours, skip_special_tokens=False)
        if any(map(theirs.__contains__, DUMPED)) or any(
            x in text and x not in theirs for x in KEPT
        ):
            return "with parts that transformers drops or dumps", ""
        at = next((i for i, (a, b) in enumerate(zip(text, theirs, strict=False)) if a != b), 0)
        return "DIFFERENT", f"{text[max(at - 30, 0) : at + 50]!r} for {theirs[at : at + 50]!r}"
    try:
        require_places(template, checked, variables)
    except ValueError as error:
        if "has no place for" not in str(error):
            return "REFUSED", str(error)
        return "the same, but with a part left out", "" if "kwargs" in str(error) else str(error)
    return "the same", ""


def main() -> None:
    counts: Counter[str] = Counter()
    for path in map(Path, sys.argv[1:]):
        tokenizer = tokenizer_for(source := path.read_text())
        try:
            template = Template(ChatTemplate(source, SPECIAL), tokenizer, path.stem)
        except ValueError as error:
            counts["NOT COMPILED"] += 1
            print(error)
            continue
        for case in CASES:
            kind, detail = verdict(template, tokenizer, case)
            counts[kind] += 1
            if detail:
                print(f"{path.stem}, {case}: {kind}: {detail}")
    print(dict(counts))
    sys.exit(any(kind.isupper() for kind in counts))


if __name__ == "__main__":
    main()
