"""A template's limits, and that ordinary templates do not feel them."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tensorproof.models.text import sandbox, template_meter
from tensorproof.models.text.sandbox import Sandbox

# The limits are scaled down, so that what slips past one shows in the memory that it takes.
STEPS, CHARACTERS = 10_000, 2**16


def repeated(start, change, times=60, end=""):
    """Changes `n.x`, which both texts call X."""
    loop = f"{{% for i in range({times}) %}}{{% set X = {change} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{end}".replace("X", "n.x")


def printed(*expressions):
    return [f"{{% set s = 'a ' * 2000 %}}{{{{ ({text}) is none }}}}" for text in expressions]


def of_a_tree(*uses):
    return [repeated("(1,)", "(X, X)", 25, f"{{{{ {use} }}}}") for use in uses]


TWO_LOOPS = "{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}"
LONG = "{% set r = range(999) %}{% set s = 'a' * 60000 %}"
MANY = "{% for i in r %}{{ s }}{% endfor %}"
TOO_LONG = [
    "{% for i in range(999) %}{% for j in range(999) if false %}{% endfor %}{% endfor %}",
    LONG + "{% for i in s %}{% for j in s if false %}{% endfor %}{% endfor %}",
    LONG + "{% set x %}" + TWO_LOOPS + "{% endset %}",
    LONG + "{% filter upper %}" + TWO_LOOPS + "{% endfilter %}",
    LONG
    + "{% macro f() %}{{ caller() }}{% endmacro %}{% call f() %}"
    + TWO_LOOPS
    + "{% endcall %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for i in 'ab' recursive %}{{ loop('ab') if loop.depth < 60 }}{% endfor %}",
    LONG + "{% for i in r %}" + "{{ a }}" * 99 + "{% endfor %}",
    *(
        LONG + f"{{% for i in r %}}{{{{ ({use}) is none }}}}{{% endfor %}}"
        for use in ("'b' in s", "s[::-1]", "s.count('b')", "s + 'b'", "r|sum", "-1 is in r")
    ),
    *printed(
        "[]|slice(10**9)|list",
        "s.rfind(s[:999] ~ 'b' ~ s[:999]) ~ (s * 9).strip('b' * 9000 ~ s)",
        "range(0, 2**61 * 999, 2**61 - 1)|unique|list",
        "dict.fromkeys(range(0, 2**61 * 999, 2**61 - 1))",
        "lipsum(10**6)",
        "lipsum(1, max=10**9)",
        "('<a>' * 9999)|striptags",
        "(s * 9)|wordwrap(1)",
    ),
]
TOO_LARGE = [
    *(LONG + text for text in (MANY, "{% set x %}" + MANY + "{% endset %}")),
    LONG + "{% filter length %}" + MANY + "{% endfilter %}",
    LONG + "{% macro f() %}" + MANY + "{% endmacro %}{{ f() is none }}",
    LONG + "{% macro f(x) %}{{ f(x ~ 'b') }}{% endmacro %}{{ f(s) }}",
    LONG + "{{ (s" + " ~ s" * 999 + ") is none }}",
    repeated("[]", "[X, 'a' * 60000]", 999),
    *(
        repeated("'a\"'", change)
        for change in ("X + X", "X ~ X", "[X, X]|join", "'%s%s' % (X, X)", "X|tojson", "[X]|string")
    ),
    repeated("'\\\\'", "X|pprint"),
    repeated("'&'", "X|forceescape ~ X|urlencode"),
    *(repeated("[1]", change) for change in ("X + X", "X * 2", "[X, X]|sum(start=[])")),
    *of_a_tree("X", "X ~ ''", "n", "X|tojson", "X == X[0]", "X is eq X", "{X: 1}", "{}[X]"),
    *of_a_tree("X in {}", "1 in X", "{}.get(X)", "X.count(1)", "raise_exception(X)", "'%s' % [X]"),
    *of_a_tree("[X]|map('string')|list", "dict([(X, 1)]|select)", "'{}'.format(X)"),
    "{{ 'a'|center(10**8) }}",
    "{{ '%100000000s'|format(1) }}",
    *printed(
        "s * 10**4",
        "10**7 * [1]",
        *(f"s.{name}(10**8)" for name in ("center", "ljust", "rjust", "zfill")),
        "(s|safe).center(10**8)",
        "'\t'.expandtabs(tabsize=10**8)",
        "s.replace('', s)",
        "s|replace(new=s, old='a')",
        "s.join(s)",
        "s|join(s)",
        "s|select|join(d=s)",
        "s.translate({97: s})",
        "s|indent(10**8)",
        "('\n' * 4000)|indent(s, blank=true)",
        "'%100000000s' % 1",
        "'%.100000000f' % 1",
        "'%*s' % (10**8, 1)",
        "'%(a(b))100000000s' % {'a(b)': 1}",
        "('%(a)s' * 99) % {'a': s * 9}",
        "'%100000000s' is odd",
        "'{:100000000}'.format(1)",
        "('{0}' * 999).format(s * 9)",
        "('{a}' * 999).format_map({'a': s * 9})",
        "[1]|batch(10**7, 0)|list",
        "[1]|tojson(indent=10**8)",
        "([1] * 999)|tojson(indent=s * 9)",
        "([1] * 999)|tojson(separators=(s * 9, ''))",
        "s[:2000]|wordwrap(1, wrapstring=s * 9)",
        "('a.com ' * 300)|urlize(target=s * 9)",
        "([{}] * 999)|groupby('a', default=s * 9)",
        "[[s * 9]]|sort(attribute='0,' * 999 ~ '0')",
        "('猫' * 60000)|list",
        "('猫 ' * 30000).split()",
        "cycler(*('猫' * 60000))",
        "strftime_now('%999Y' * 9999)",
    ),
]
TOO_MANY_BITS = [
    repeated("3", "X * X"),
    repeated("3", "X ** 2"),
    repeated("3", "X + X", 2000),
    *printed("9 ** (9 ** 9)", "('f' * 9999)|int(base=16)", "1|round(10**8, 'ceil')"),
]
OTHERS = {
    "{{ 'a'.encode('punycode') }}": "unsafe",
    "{{ (1).to_bytes(10**9) }}": "unsafe",
    "{{ '{:{}}'.format(1, 10**8) }}": "width of a field",
    "{% autoescape 'a'|center(10**8) %}{% endautoescape %}": "autoescape",
    "{% for i in 'ab' %}{{ [loop]|join(attribute='nextitem') }}{% endfor %}": "as data",
    "{{ namespace(unsafe_callable=1)() }}": "calls a namespace",
    repeated("()", "(X,)", 200, "{{ {X: 1} }}"): "nested more than 100",
    repeated("0", "n", 1, "{{ n }}"): "nested more than 100",
    "a" * (2**17 + 1): "longer than 131,072",
}
REFUSALS = {
    **dict.fromkeys(TOO_LONG, "takes more than 10,000 steps"),
    **dict.fromkeys(TOO_LARGE, "(makes|holds) more than [0-9,]+ characters"),
    **dict.fromkeys(TOO_MANY_BITS, "integer of more than 1,024 bits"),
    **OTHERS,
}


@pytest.mark.parametrize("text", REFUSALS, ids=lambda text: ascii(text[-70:]))
def test_a_runaway_is_refused_in_little_memory(text, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_STEPS", STEPS if text in TOO_LONG else 10 * STEPS)
    monkeypatch.setattr(template_meter, "MOST_CHARACTERS", CHARACTERS)
    monkeypatch.setattr(template_meter, "MOST_HELD", 4 * CHARACTERS)
    monkeypatch.setattr(template_meter, "_SWEEP_AFTER", CHARACTERS // 4)

    def render():
        compiled = Sandbox(text)
        tracemalloc.start()
        compiled.render({})

    try:
        with pytest.raises(TemplateError, match=REFUSALS[text]):
            render()
        assert tracemalloc.get_traced_memory()[1] < 16 * CHARACTERS
    finally:
        tracemalloc.stop()


def test_nothing_is_computed_while_compiling():
    tracemalloc.start()
    try:
        Sandbox(
            "{{ 'a'|center(99999999) }}{% set x = '%99999999s' % 1 %}{{ 'a'|indent(99999999) }}"
        )
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


# In the manners of published templates: one gathers its text, and looks ahead from each message.
GATHERING = """
{%- set n = namespace(text='', last=-1) %}
{%- for m in messages[::-1] if m.role == 'user' and n.last < 0 %}
    {%- set n.last = loop.index0 %}
{%- endfor %}
{%- for m in messages %}
    {%- set n.text = n.text + '<' + m['role'] + '>' + m.content.split('</t>')[-1].strip() ~ 1 %}
{%- endfor %}{{ n.text }}{{ n.last }}"""
LOOKING_AHEAD = """
{%- for m in messages %}{% set later = namespace(found=false) %}
    {%- for other in messages[loop.index:] %}
        {%- if other.role == 'assistant' and 'tool_calls' not in other %}
            {%- set later.found = true %}
        {%- endif %}
    {%- endfor %}{{ m.content|trim if not later.found }}
{%- endfor %}"""
EVERYTHING = """
{%- macro typed(spec) %}{{ spec.type|default('any')|title }}{{ caller() if caller }}{% endmacro %}
{%- set tool = {'name': 'é', 'parameters': {'b': {'type': 'list'}, 'a': {}}} %}
{%- for name, spec in tool.parameters|dictsort %}{% call typed(spec) %}!{% endcall %}{% endfor %}
{{ tool|tojson }} {{ tool|tojson(indent=2)|indent(3) }} {{ tool|tojson(separators=(',', ':')) }}
{{ 'user' in messages|map(attribute='role') }} {{ messages|map(attribute='role')|unique|join('/') }}
{{ (messages|selectattr('role', 'in', ['user'])|first).content[:9]|replace(' ', '_')|center(20) }}
{{ ', '.join(tool.keys()|reject('eq', 'name')) }} {{ tool.keys() - ['name'] }}
{{ tool.items is defined }}
{{ '%s: %05.1f%%' % ('a', 2.25) }} {{ '{0:>4} {x!r}'.format(7, x='y') }} {{ '%(a)s'|format(a=1) }}
{{ 1 < 2 <= 2 != 3 }} {{ 7 // 2 - 7 % 2 + 2 ** 10 / 4 }} {{ -1 ** 3 }} {{ 3 is odd }}
{{ none }} {{ nothing }}
{{ range(7)|batch(3, 0)|list }} {{ range(7)|slice(2)|map('sum')|max }}
{{ 2.567|round(1) }} {{ ('<'|safe) ~ '<' }}
{% set block | upper %}a{{ 'b' }}{% endset %}{{ block }}{% filter trim %} c {% endfilter %}
{% for item in [[1, [2]], 3] recursive %}
{{ loop(item) if item is iterable else loop.cycle('x', 'y') }}{% endfor %}
{% for i in [] recursive %}{% else %}none{% endfor %}
{% autoescape false %}{{ '<' }}{% endautoescape %}
{% for role, group in messages|groupby('role') %}{{ role }}{{ group|length }}{% break %}{% endfor %}
{{ dict(tool, c=messages|length)|items|map('first')|sort|list }} {{ strftime_now('%Y')|length }}"""


@pytest.mark.parametrize(
    ("text", "count"), [(GATHERING, 1000), (LOOKING_AHEAD, 200), (EVERYTHING, 9)], ids=range(3)
)
def test_a_long_conversation_renders_as_in_transformers(text, count, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_STEPS", 0)  # What the messages bring is enough.
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": f" turn {i}" * 30} for i in range(count)]
    [wanted], _ = render_jinja_template([messages], None, None, text)
    assert Sandbox(text).render({"messages": messages}) == wanted


def test_each_rendering_has_steps_of_its_own(monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_STEPS", STEPS)
    template = Sandbox("{% for i in range(6000) %}.{% endfor %}")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(template.render, [{}] * 20)) == {"." * 6000}
