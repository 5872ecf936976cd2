"""Writing HTML. Whatever comes from outside goes through `text`."""

import html

from tensorproof.text import printable


def text(value: object) -> str:
    return html.escape(printable(str(value)))


def tag(name: str, /, *content: str, **attributes: object) -> str:
    """`class_` stands for class, and `aria_label` for aria-label."""
    spelt = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    listed = "".join(f' {key}="{text(value)}"' for key, value in spelt.items())
    return f"<{name}{listed}>{''.join(content)}</{name}>"
