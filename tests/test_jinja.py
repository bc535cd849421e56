"""The Jinja interpreter against jinja2 as transformers sets it up: the same text, or an error from both."""

import copy
import itertools
import json
import random
import subprocess
import warnings

import pytest
from support import tool
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "n": None,
    "s": " Héllo, wörld 🙂\n",
    "numbers": [3, 1, 2, 1],
    "d": {"b": 1, "A": [1.0, None, True], "items": "it's", "": {}},
    "people": [
        {"name": "bo", "age": 30, "home": {"city": "Oslo"}},
        {"name": "Al", "age": 30, "home": {"city": "oslo"}},
        {"name": "Cy", "age": 7, "home": {"city": "Bern"}, "pet": None},
    ],
    "tree": [{"v": 1, "c": [{"v": 2, "c": [{"v": 3, "c": []}]}]}, {"v": 4, "c": []}],
    "odd": "\x00\x1f\x7f\x85\xa0\u2028\u200b\"'\\<&>\U000e0001",
}


def run_jobs(jobs):
    """Answers from tests/tools/render.c."""
    lines = "".join(json.dumps(job) + "\n" for job in jobs).encode()
    result = subprocess.run([tool("render")], input=lines, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def render(source, **variables):
    return run_jobs([{"source": source, "variables": variables}])[0]


def reference(source):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's, about the code that jinja2 generates
            return _compile_jinja_template(source).render(copy.deepcopy(VARIABLES))  # `indent` changes lists
    except Exception:
        return None


def differences(sources, expected):
    answers = run_jobs({"source": source, "variables": VARIABLES} for source in sources)
    rows = zip(sources, expected, answers, strict=True)
    return [f"{source!r}: {want!r}, not {got}" for source, want, got in rows if got.get("text") != want]


def assert_agree(sources):
    sources = list(sources)
    expected = [reference(source) for source in sources]
    assert any(expected)
    assert not (wrong := differences(sources, expected)), "\n".join(wrong[:40])


def cases(table):
    """Cases end at " ; " and at line breaks, but an indented line continues the one above."""
    lines = table.strip().replace("\n    ", "").splitlines()
    return [case.strip() for line in lines for case in line.split(" ; ")]


def printed(expression):
    return "{{ " + expression + " }}"


EXPRESSIONS = r"""
1 + 2 * 3 ** 2 ; 2 ** 3 ** 2 ; -2 ** 2 ; 2 ** -1 ; -7 // 2 ; -7 % 3 ; 7 % -3 ; 7.5 // -2 ; -7.5 % 2 ; 6 / 3
1 ~ 2 * 3 ; 'a' + 1 ~ 2 ; -1 | abs ; - - 1 ; +true ; not 1 == 2 ; not n is none ; 1 < 2 < 3 ; 3 > 2 > 2
0 or '' or 'x' ; 1 and [] and 2 ; 1 if 0 ; 1 if 0 else 2 if 0 else 3 ; 1 if 1 if 0 else 4 ; 1, 2 ; (1,) ; ()
1_000 ; 0x1F + 0o17 + 0b11 ; 1e3 ; 1.5E-7 ; 1e16 ; 0.1 + 0.2 ; -0.0 ; [[1, 2]].0.1 ; {'a': {'b': 1,},}
'a' "b" 'c' ; '\n\t\\\'\"\x41\u00e9\U0001F642\101\0\q\é' ; '}}' ~ '%}' ; {1: 'a', 1.0: 'b', true: 'c'}
s ; [s] ; [odd] ; d ; n ; u ; [u] ; d.items() ; d.keys() ; d.values() ; range(3) ; namespace(a=1) ; ['\'"']
d.b ; d['items'] ; d.items is callable ; people[0]['items'] is defined ; d.pop is defined ; d.x ; n.x ; n[0]
s[2] ; s[-2] ; s[99] ; s[-99] ; s[2:5] ; s[-3:] ; s[:-99] ; s[5:2] ; s[::-1] ; s[8:1:-3] ; s[n:3] ; s[true]
numbers[::2] ; numbers[-9:9] ; numbers[9:-9:-1] ; numbers[4] ; numbers[1.0] ; (1, 2, 3)[1:] ; d[numbers]
s | length ; s | list ; s | first ; s | last ; s | reverse ; d | first ; d | last ; [] | first ; u | last
u | default('x') ; n | d('x') ; n | default('x', true) ; '' | default(boolean=true, default_value=1)
d | tojson ; odd | tojson ; (odd ~ s) | tojson(true) ; d | tojson(indent=2) ; d | tojson(indent=0)
d | tojson(indent='\t', sort_keys=true) ; d | tojson(separators=(',', ':')) ; {1: 2, none: 1.5} | tojson
['nan' | float, '-inf' | float] | tojson ; ['nan' | float, 'inf' | float] ; [[], {}, ()] | tojson(indent=1)
'<' + '<' | safe ; '<' | safe + odd ; '<' ~ '<' | safe ; ('<' | safe | string | trim) + '>' ; ['a' | safe]
odd | e | e ; odd | e | forceescape ; ('%s' | safe) % '<' ; ('{}' | safe).format('<') ; '<' | safe * 2 + '<'
(',' | safe).join(['<', '>']) ; ('a' | safe).replace('a', '<') ; 'a' | safe | replace('a', '<') + '<'
('a b' | safe).split()[0] + '<' ; d | tojson | safe + '"' ; ['<' | safe, '<'] | join + '<'
'straße İ ΟΔΟΣ ﬁn' | upper ; 'İ ΟΔΟΣ Σ' | lower ; "o'neil mc-x (y) ßa" | title ; "o'neil x1y ßa".title()
'éA b' | capitalize ; 'aB'.swapcase() ; '\x1c\xa0a\u3000\u200b' | trim ; 'xéaéx' | trim('éx') ; 12 | trim
'a\n\nb\r\nc\n' | indent ; 'a\n\nb' | indent(2, true) ; 'a\n\nb' | indent('>', blank=true) ; '' | indent(1, 1)
'foo bar baz qux' | truncate(9) ; 'foo bar baz qux' | truncate(9, true, '…', 0) ; s | wordcount
'ab' | center(5) ; 'a'.center(4, 'é') ; 'a'.ljust(3) ; 'a'.rjust(3, '0') ; '-5'.zfill(4) ; 121 | replace(1, 3)
' 1_2 ' | int ; '1.9' | int ; 'x' | int(7) ; '0x1f' | int(base=16) ; '0b11' | int(0, 2) ; '0x1' | float
2.5 | round ; 2.675 | round(2) ; 1250 | round(-2) ; 7 | round ; 1.21 | round(1, 'ceil')
-0.5 | round(0, 'ceil')
numbers | sort ; people | sort(attribute='age,name') ; people | sort(true, attribute='age')
['b', 'A', 'a'] | sort
d | dictsort ; d | dictsort(true, reverse=true) ; {'a': 2, 'b': 1} | dictsort(by='value') ; d | items | list
numbers | unique | list ; ['a', 'A'] | unique | list ; numbers | sum ; people | sum('age', 1) ; [] | max
[[1], [2]] | sum(start=[]) ; people | min(attribute='name') ; people | max(attribute='age') ; d | attr('b')
people | map(attribute='home.city') | list ; people | map(attribute='pet', default=0) | list
['a'] | map('replace', 'a', new='b') | list ; people | join(', ', 'name')
[[1, 2]] | map(attribute='1') | list
numbers | select('odd') | list ; numbers | reject('>', 1) | list ; [0, 1, ''] | select | list
n | select | list
people | selectattr('pet', 'defined') | list ; people | rejectattr('name', 'in', ['Al']) | first
people | groupby('home.city') ; people | groupby('age') | map(attribute='grouper') | list
range(7) | batch(3, 0) | list ; range(7) | slice(3) | list ; range(7) | slice(3, 0) | list
[] | batch(2) | list
'yes' if [] | select ; range(5, 0, -2) | list ; range(2, 1) | list ; dict(d, b=2) ; dict([(1, 2)], a=3)
6 is divisibleby 3 ; 6 is divisibleby(4) ; 1 is in numbers ; 1 is not eq 1 ; n is sameas none
0 is sameas false
'trim' is filter ; 'x' is test ; 1 is odd and 2 is even ; 1 is lt 2 | string ; 'é' in s ; 'x' not in d
'a,b,,c'.split(',') ; 'a,b,c'.split(',', 1) ; 'a,b,c'.rsplit(',', maxsplit=1) ; ' a  b c '.split(none, 1)
' a  b c '.rsplit(none, 1) ; ''.split() ; ''.split(',') ; 'aaa'.rsplit('aa') ; 'a\r\nb\x0c\n'.splitlines(true)
'a=b=c'.partition('=') ; 'a=b=c'.rpartition('=') ; 'a'.partition('=') ; 'a'.rpartition('=') ; s.lstrip()
s.startswith(('x', ' H')) ; s.startswith('é', 2) ; s.endswith('é', 0, 3) ; s.startswith('', 99)
s.rstrip('\n')
s.find('l') ; s.rfind('l') ; s.find('l', 5) ; s.find('z') ; s.find('', 3, 2) ; s.rindex('ö') ; s.count('l')
'é'.count('') ; 'éa'.replace('', '-') ; 'aaa'.replace('a', 'b', 2) ; 'ab'.removeprefix('a')
'ab'.removesuffix('a')
'12'.isdigit() ; ''.isalpha() ; 'é1'.isalnum() ; ' \n'.isspace() ; 'a1'.islower() ; s.isascii() ; '-'.join(d)
numbers.index(1, 2) ; numbers.count(1) ; d.get('x') ; d.get('x', 1) ; people[2].get('pet', 1) ; d.copy()
'%s %r %5s|%-5s|%.2s %%' % (n, 'a', 'é', 'é', 'ééé')
'%d %+d %05d %.3d %x %#X %#o %c' % (1.9, 1, -2, 3, 255, 255, 8, 233)
'%f %.1e %g %*.*f' % (1, 12345, 1e-5, 7, 2, 0.5) ; '%(b)s' % d ; '%s' % numbers ; '%s' % d
'%s-%s' | format(1, 2)
'%(a)d' | format(a=1) ; '{} {!r} {{}}'.format(n, 'a') ; '{1}{0}{x}'.format(1, 2, x=3) ; '{b}'.format_map(d)
'{:>4}|{:é^5}|{:<3}|{:3}|{:.1}'.format('a', 'b', 1, 2, 'xy')
'{:+08.2f} {:,} {:#b} {:.0%} {:.3}'.format(-1.5, 1234567, 5, 0.5, 2.0)
'{0.b} {0[A][0]} {1:>{2}}'.format(d, 'a', 3) ; '{:02d} {:d} {}'.format(7, true, true) ; strftime_now('é%%%z')
"""

FAILING_EXPRESSIONS = r"""
u.x ; u[0] ; u + 1 ; u() ; u | int ; u | tojson ; n[1:] ; d[1:] ; s[::0] ; 1 / 0 ; 1 % 0 ; 0 ** -1 ; 1 in s
s + d ; n | length ; numbers | select | length ; numbers | select | last ; numbers | select | tojson
s | items | list
numbers.append(1) ; d.update({}) ; d.get([]) ; {[]: 1} ; [1, 'a'] | sort ; s.split('') ; s.index('z')
s.strip(1)
s | nothing ; s is nothing ; s | trim(1, 2) ; s | trim(x=1) ; s | replace('a') ; range(100001)
range(1, 2, 0)
'%s %s' % 1 ; '%s' % (1, 2) ; '%d' % 'a' ; '%' % () ; '{'.format() ; '}'.format() ; '{1}'.format(0)
'{:d}'.format(s)
1 + ; (1 ; [1 2] ; 'a ; '\x4' ; a.'b' ; 1 ? 2 ; a not b ; ; raise_exception('no') ; ','.join([1]) ; n | indent
"""

TEMPLATES = r"""
{% for x in 'abc' %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}
    {% endfor %}
{% for x in numbers if x < 3 %}{{ [loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b')] }}
    {% endfor %}
{% for p in people %}{{ loop.changed(p.age) }}{% endfor %}
{% for k in d %}{{ k }}{% endfor %}{{ k }}{{ loop }}
{% macro m() %}{{ varargs[0:], varargs | slice(2) | list }}{% endmacro %}{{ m() }}
{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %} ; {% for x in 1, 2 %}{{ x }}{% endfor %}
{% for x in u %}a{% else %}b{% endfor %} ; {% for x in [1] %}{% break %}{% else %}b{% endfor %}
{% for x in range(9) %}{% if x is odd %}{% continue %}{% elif x > 4 %}{% break %}{% endif %}{{ x }}
    {% endfor %}
{% for x in 'ab' %}{% for y in [] %}{% else %}{% break %}{% endfor %}{{ x }}{% endfor %}.
{% for x in 'ab' %}{{ x }}{% set y %}lost{% break %}{% endset %}{% endfor %}
{% for x in 'ab' %}{% for y in 'cd' if loop.first %}{{ x ~ y }}{% endfor %}{% endfor %}
{% for t in tree recursive %}{{ t.v }}@{{ loop.depth }}({{ loop(t.c) }}){% else %}-{% endfor %}
{% set ns = namespace(go=true) %}{% for x in numbers if ns.go %}{{ x }}{% set ns.go = x > 1 %}{% endfor %}
{% set x = 1 %}{% for i in 'ab' %}{{ x }}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}
{% for i in 'ab' %}{% if loop.first %}{% set x = 1 %}{% endif %}[{{ x }}]{% endfor %}
{% if true %}{% set x = 1 %}{% endif %}{{ x }} ; {% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}
{% set ns = namespace({'a': 1}, b=[]) %}{% for i in 'xy' %}{% set ns.b = ns.b + [i ~ i] %}{% set ns.c = i %}
    {% endfor %}{{ ns }}
{% set ns = namespace() %}{% set ns.a, b = 1, 2 %}{% set ns.t | upper %}t{% endset %}{{ ns['a'], ns.t, ns.x }}
{% set a = s + '1' %}{% set b = a + '2' %}{% set c = a + '3' %}{% set e = '4' + a %}{{ a, b, c, e, '5' + a }}
{% set a = numbers + [1] %}{% set b = a + [2] %}{{ a + [3], b, [4] + a, [5] + a, a[:2] + [6], a }}
{% set x %}a{% set y = 1 %}{{ y }}{% endset %}{{ x }}{{ y }}
{% filter upper | replace('A', 'b') %}a{% endfilter %}
{% with a = 1, s = s | length %}{{ a, s }}{% endwith %}{{ a }} ; {% print 1, s %}
{% if 1: %}a{% endif %}
{% generation %}{% set x = 1 %}a{% endgeneration %}{{ x }}
{% if false %}{{ s | nothing }}{% endif %}{{ 1 if 1 else s | nothing }}
{% macro m(a, b=a + 1, c=none) %}{{ a, b, c }}{% endmacro %}
    {{ m(1), m(1, c=3), m(b=0), m(*[1, 2], **{'c': 3}) }}
{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, x=3) }}{{ m() }}
{% macro f(n) %}{{ n * f(n - 1) | int if n else 1 }}{% endmacro %}{{ f(20) }}
{% macro m(n) %}{% for i in [1] %}{% if n %}{{ m(n - 1) }}.{% endif %}{% endfor %}{% endmacro %}{{ m(150) }}
{% macro m() %}{{ x }}{{ i }}{% set x = 0 %}{% endmacro %}{% set x = 1 %}{% for i in 'a' %}{{ m() }}
    {% endfor %}{{ x }}
{% macro a() %}{{ b() }}{% endmacro %}{% macro b() %}b{% endmacro %}{{ a() | upper }}
{% macro m(t) %}<{{ t }}{{ caller(1) if caller }}>{% endmacro %}{% call(x) m('a') %}{{ x }}{{ s }}
    {% endcall %}{{ m(2) }}
{% macro m(ns) %}{% set ns.x = ns.x ~ '!' %}{% endmacro %}{% set o = namespace(x='') %}{% for i in 'ab' %}
    {{ m(o) }}{% endfor %}{{ o.x }}
{% set o = namespace() %}{% for i in 'ab' %}{% set inner = namespace() %}{% for j in 'cd' %}
    {% set inner.x = i ~ j %}{% set o.y = inner %}{% endfor %}{% endfor %}{{ o }}
{% set g = numbers | select %}{{ g | first }}{{ 1 in g }}{{ g | list }}{{ g | list }}
{% set c = cycler(1, 2) %}{% set j = joiner('|') %}{% for i in 'abc' %}{{ j() }}{{ c.current }}{{ c.next() }}
    {% endfor %}
{% raw %}{{ a }}{% if %}{% endraw %} ; a{# {{ b }} #}c ; { { } } %} #} ; {% set é = 1 %}{{ é }}
"""

FAILING_TEMPLATES = r"""
{% if 1 %} ; {% endif %} ; {% for x in n %}{% endfor %} ; {% break %} ; {% set a, b = [1] %}
{% set d.x = 1 %}
{% for x in 'a' %}{% macro m() %}{% break %}{% endmacro %}{% endfor %}
{% for x in 'a' %}{{ loop([]) }}{% endfor %}
{% macro m() %}{% endmacro %}{{ m(1) }} ; {% macro m(a) %}{% endmacro %}{{ m(1, a=1) }} ; {% do 1 %}
{% include 'a' %}
{% for x in [] %}{{ x | nothing }}{% endfor %} ; {% call 1 %}{% endcall %} ; {# a ; {% raw %}a ; {{ a ; {% %}
"""

OPERANDS = cases("u ; n ; true ; 0 ; -3 ; 2.5 ; '' ; 'é<' ; ('<' | safe) ; [] ; numbers ; (1, 'a') ; {} ; d")


@pytest.mark.parametrize(
    ("sources", "fail"),
    [
        (map(printed, cases(EXPRESSIONS)), False),
        (map(printed, cases(FAILING_EXPRESSIONS)), True),
        (cases(TEMPLATES), False),
        (cases(FAILING_TEMPLATES), True),
    ],
    ids=["expressions", "failing expressions", "templates", "failing templates"],
)
def test_the_language(sources, fail):
    sources = list(sources)
    expected = [reference(source) for source in sources]
    assert [source for source, text in zip(sources, expected, strict=True) if (text is None) != fail] == []
    assert not (wrong := differences(sources, expected)), "\n".join(wrong)


def test_every_operator_on_every_pair_of_types():
    operators = cases("+ ; - ; * ; / ; // ; % ; ~ ; == ; < ; >= ; in")
    assert_agree(printed(f"[{a} {op} {b}]") for a, op, b in itertools.product(OPERANDS, operators, OPERANDS))


def test_every_filter_and_test_on_every_type():
    filters = """abs capitalize center count default dictsort escape first float indent int items|list join
        last list lower map('string')|list max min reject|list reverse|list round safe select|list sort string
        sum title tojson trim truncate unique|list upper wordcount batch(2)|list format replace('1',2)"""
    tests = """boolean callable defined escaped even false float integer iterable lower mapping none number
        odd sequence string true undefined upper"""
    uses = [f"| {name}" for name in filters.split()] + [f"is {name}" for name in tests.split()]
    assert_agree(printed(f"[({operand}) {use}]") for operand in OPERANDS for use in uses)


def test_white_space_around_tags():
    rng = random.Random(1)

    def text():
        return "".join(rng.choices(["a", " ", "\t", "\n", "\r\n", "\r", "\xa0"], k=rng.randrange(4)))

    def tag(inside, edges="%%"):
        closing_signs = ["", "", "-"] + ["+"] * (edges != "{}")
        return (
            f"{{{edges[0]}{rng.choice(['', '', '-', '+'])} {inside} {rng.choice(closing_signs)}{edges[1]}}}"
        )

    pieces = [
        lambda: tag("'x\r\n'", "{}"),
        lambda: tag("note", "##"),
        lambda: tag("if 1") + text() + tag("endif"),
        lambda: tag("raw").replace("+%", "%") + text() + tag("endraw"),
    ]
    assert_agree(text() + "".join(rng.choice(pieces)() + text() for _ in range(3)) for _ in range(600))


def test_precedence_in_random_expressions():
    rng = random.Random(2)
    atoms = cases("1 ; 2 ; 3 ; 0 ; numbers[1] ; true ; numbers | length ; u | d(5) ; -1 ; (n is none)")
    operators = cases("+ ; - ; * ; // ; % ; ~ ; == ; < ; != ; and ; or ; and not ; if 0 else ; if n or")

    def expression(depth):
        if depth == 0:
            return rng.choice(atoms)
        joined = f"{expression(depth - 1)} {rng.choice(operators)} {expression(rng.randrange(depth))}"
        return f"({joined})" if rng.random() < 0.2 else joined

    assert_agree(printed(expression(3)) for _ in range(600))


def test_damaged_templates_end_in_text_or_an_error():
    rng = random.Random(3)
    sources = cases(TEMPLATES) + [printed(case) for case in cases(EXPRESSIONS)]

    def damaged():
        first, second = rng.choices(sources, k=2)
        cut, start = rng.randrange(len(first)), rng.randrange(len(second))
        return first[:cut] + second[start : start + rng.randrange(6)] + first[cut + rng.randrange(4) :]

    answers = run_jobs({"source": damaged(), "variables": VARIABLES} for _ in range(5000))
    assert len(answers) == 5000
    assert 500 < sum("text" in answer for answer in answers) < 4500


def test_errors_name_the_line_and_the_cause():
    assert render("a\n{{ 1 +\n}}")["error"] == "line 3: expected an expression, not }}"
    assert render("\n\n{{ a.b.c }}", a={})["error"] == "chat template, line 3: 'b' is undefined"
    assert "'append' is not allowed" in render("{{ [].append(1) }}")["error"]
    assert render("{{ raise_exception('No ' ~ 1) }}")["error"] == "No 1"


def test_strftime_now_prints_the_given_local_time(monkeypatch):
    monkeypatch.setenv("TZ", "EAST-2")
    job = {"source": "{{ strftime_now('%-d %b %Y, %A %H:%M.%f%Z%') }}", "now": 86400}
    assert run_jobs([job])[0]["text"] == "2 Jan 1970, Friday 02:00.000000%"


GROW = "{% set o = namespace(x=START) %}{% for i in range(9999) %}{% set o.x = NEXT %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion deeper"),
        ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion deeper"),
        ("{% set o = namespace() %}{% set o.x = o %}{{ o }}", "recursion deeper"),
        (GROW.replace("START", "[]").replace("NEXT", "[o.x]") + "{{ o.x | tojson }}", "recursion deeper"),
        (GROW.replace("START", "[]").replace("NEXT", "[o.x]") + "{{ o.x == o.x }}", "recursion deeper"),
        (
            GROW.replace("START", "([], [])").replace("NEXT", "[o.x[0]], [o.x[1], 1]")
            + "{{ o.x[0] < o.x[1] }}",
            "recursion deeper",
        ),
        (printed("1" + " + 1" * 9999), "recursion deeper"),
        (printed("(" * 9999), "nested deeper"),
        (printed("not " * 9999), "nested deeper"),
        ("{% if 1 %}" * 9999, "nested deeper"),
        (GROW.replace("START", "'a'").replace("NEXT", "o.x + o.x"), "MiB of memory"),
        (printed("[1] * 10 ** 12"), "MiB of memory"),
        (printed("'ab' * 2 ** 62"), "MiB of text"),
        (printed("'%999999999999d' % 1"), "MiB of text"),
        ("{% set s = 'a' * 10 ** 6 %}{% for i in range(99) %}{{ s }}{% endfor %}", "MiB of text"),
        ("{% set s = 'a' * 10 ** 6 %}{% for i in range(9999) if s != s %}{% endfor %}", "steps"),
        (printed("2 ** 63"), "64 bits"),
        (printed("9223372036854775808"), "64 bits"),
        (" " * (2**20 + 1), "limit of 1024 KiB"),
    ],
    ids=lambda value: value[:24],
)
def test_limits(source, limit):
    assert limit in render(source)["error"]


@pytest.mark.parametrize(
    "use",
    [
        "percent % 1",
        "braces.format(1)",
        "'{:{}}'.format(1, zeros)",
        "strftime_now(zones)",
        "[] | sort(attribute=zeros)",
    ],
)
def test_reading_a_long_argument_is_paid_for(use):
    source = """{% set zeros = '0' * 10 ** 5 %}{% set percent = '%' ~ zeros ~ 'd' %}
        {% set braces = '{' ~ zeros ~ '}' %}{% set zones = '%z' * 10 ** 5 %}
        {% for i in range(2000) %}{{ USE }}{% endfor %}"""
    assert "steps" in render(source.replace("USE", use)).get("error", "")


@pytest.mark.parametrize("grown", ["o.x + line", "line + o.x", "'<' ~ o.x ~ line ~ '>'"])
def test_growing_a_string_in_a_namespace_is_not_quadratic(grown):
    """Copying it on each pass would take 20 times the limit on memory."""
    source = GROW.replace("START", "''").replace("NEXT", grown) + "{{ o.x.count('a') }}"
    assert render(source, line="a" * 200)["text"] == str(200 * 9999)


def test_a_loop_gives_back_the_memory_of_each_pass():
    source = """{% for i in range(600) %}{% set o = namespace() %}
        {%- for j in 'a' %}{% set o.x = line ~ j %}{% endfor %}{{ o.x[-1] }}{% endfor %}"""
    assert render(source, line="b" * 10**6)["text"] == "a" * 600


def test_the_limit_on_steps_grows_with_the_input():
    rescan = "{% for a in items %}{% for b in items %}{% endfor %}{% endfor %}done"
    assert render(rescan, items=[*range(2500)])["text"] == "done"
    refused = render("{% set items = range(count) %}" + rescan, count=2500)
    assert "more than 10020320 steps" in refused["error"]


def test_an_integer_beyond_64_bits_prints_as_it_was_sent():
    source, values = "{{ n }} {{ n | tojson }} {{ n[0] }} {{ n[0] > 0 }}", [2**64 - 1, -(10**400), 2.0**64]
    assert render(source, n=values)["text"] == _compile_jinja_template(source).render(n=values)
