"""Token masks for regexes, choices and composed shapes, and the cache that keeps them."""

import itertools
import json
import random
import re
import subprocess

import pytest
from constraints import published_masker, small_masker


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with small_masker(tmp_path_factory.mktemp("tokenizer")) as masker:
        yield masker


def expect(masker, shape, whole=(), prefix=(), banned=()):
    groups = {"whole": whole, "prefix": prefix, "banned": banned}
    expected = {text: verdict for verdict, texts in groups.items() for text in texts}
    assert masker.verdicts(shape, list(expected)) == expected


def random_regex(rng, depth, repeated=False):
    if depth == 0:
        anchors = [] if repeated else ["^", "$"]
        return rng.choice([*"aab中.", "[ab]", "[^a]", r"\d", r"\S", r"[\u4e00-\u4eff1]", "(?i:A)", *anchors])
    form = rng.choice(
        ["{}{}", "{}{}", "(?:{}|{})", "repeat", "repeat", *([] if repeated else ["(?={}){}", "(?!{}){}"])]
    )
    if form == "repeat":
        count = rng.choice(["*", "+", "?", "{2}", "{1,3}", "{2,}", "{,2}", "+?"])
        return f"({random_regex(rng, depth - 1, True)}){count}"
    return form.format(*(random_regex(rng, rng.randrange(depth), repeated) for _ in range(2)))


def test_random_regexes_match_as_in_python(small):
    rng = random.Random(0)
    texts = ["".join(letters) for size in range(5) for letters in itertools.product("ab1中", repeat=size)]
    for seed in range(150):
        pattern = random_regex(rng, 4)
        longest = rng.choice([3, 4, 99])
        schema = {"type": "string", "pattern": pattern, "minLength": rng.choice([0, 2]), "maxLength": longest}

        def fits(text, schema=schema):
            return schema["minLength"] <= len(text) <= schema["maxLength"] and re.search(
                schema["pattern"], text
            )

        for shape, matches, write, read in [
            ({"regex": pattern}, re.compile(pattern).fullmatch, str, str),
            ({"json_schema": schema}, fits, json.dumps, json.loads),
        ]:
            reply = small.ask(shape, texts=list(map(write, texts)))
            verdicts = zip(texts, reply.get("verdicts", ["banned"] * len(texts)), strict=True)
            assert [text for text, verdict in verdicts if verdict == "whole"] == list(
                filter(matches, texts)
            ), shape
            if "error" in reply:
                assert re.search("matches no text|no value satisfies", reply["error"]), shape
                continue
            for text in small.outputs(shape, walks=3, steps=12, seed=seed, exhaustive=True):
                assert matches(read(text)), (shape, text)


def test_regex_syntax(small):
    expect(small, {"regex": r"(?P<x>\x41\u{1F642})(?<y>\ud83d\ude42)\."}, ["A🙂🙂."], ["A🙂"], ["A🙂🙂a"])
    expect(small, {"regex": r"\p{Lu}\P{L}[\w-]{a}"}, ["Ж1-{a}"], [], ["ж", "AA"])
    expect(small, {"regex": r"\p{Han}\P{Greek}[+-\d]+"}, ["中a+-1"], [], ["、", "中α", "中a,"])
    expect(small, {"regex": "(?is)é."}, ["É\n"], [], ["e"])
    expect(small, {"regex": ""}, [""], [], ["a"])


def test_the_properties_of_zods_emoji(small):
    if subprocess.call(["pkg-config", "--atleast-version=10.40", "libpcre2-8"]):
        pytest.skip("this PCRE2 knows only scripts")
    pattern = r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"
    expect(small, {"regex": pattern}, ["🙂", "👍🏽"], [""], ["a", "中"])


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("(a", "not closed"),
        ("a)", "closes no group"),
        ("[a", "ends within"),
        ("*a", "nothing to repeat"),
        ("[z-a]", "out of order"),
        ("(?<=a)b", "lookbehind"),
        (r"\bword", r"\b is not supported"),
        (r"\p{Elvish}", "names no category"),
        (r"\p{Han}" * 20, "limit of 40000000"),
        ("a^b", "matches no text"),
        ("(" * 65 + ")" * 65, "limit of 64"),
        ("a" * 20000, "limit is 16384"),
        ("a{100001}", "limit of 100000"),
        ("(a{300}b){300}", "limit of 50000 states"),
    ],
    ids=lambda value: value[:20],
)
def test_regex_refusals(small, pattern, words):
    assert words in small.ask({"regex": pattern}).get("error", "")


def test_choice(small):
    options = ["yes", "yes, but", "", "a.*", "是🙂", "<|im_start|>"]
    shape = {"choice": [{"text": option} for option in options]}
    assert set(small.outputs(shape, walks=100, exhaustive=True)) == set(options)
    expect(small, shape, options[:-1], ["ye", "是"], ["no", "ab", "<|im_start|>"])  # text is never special


def test_characters_split_across_tokens(small):
    walks = small.run({"regex": "[中丮🙂é]{3}"}, walks=100, steps=13, exhaustive=True)["walks"]
    for walk in walks:
        assert walk["ended"] and re.fullmatch("[中丮🙂é]{3}", bytes.fromhex(walk["hex"]).decode())
    assert any(token > 258 for walk in walks for token in walk["tokens"])


def test_a_vocabulary_that_lacks_bytes_leads_to_no_dead_end(tmp_path):
    with small_masker(tmp_path, missing=b"\xf0") as masker:
        texts = masker.outputs({"json_schema": {"const": "🙂"}}, exhaustive=True)
        assert {text.lower() for text in texts} == {r'"\ud83d\ude42"'}
        assert set(masker.outputs({"regex": "a🙂|b"}, exhaustive=True)) == {"b"}
        assert "no text" in masker.ask({"text": "🙂"})["error"]


def call(name, schema):
    return {"sequence": [{"text": f'"{name}", "arguments": '}, {"json_schema": schema}]}


def tool_calls(opening, closing):
    tree = {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
    functions = {"choice": [call("get", {"type": "integer"}), call("get_tree", tree)]}
    one = {"sequence": [{"markup": opening + '{"name": '}, functions, {"markup": "}" + closing}]}
    return {"sequence": [one, {"repeat": [{"text": "\n"}, one]}]}


def after_reasoning(end, answer):
    return {"sequence": [{"until": end}, {"regex": "\n{0,2}"}, answer]}


def check_reasoning_and_calls(masker, end, opening, closing):
    get, tree = '{"name": "get", "arguments": 1}', '{"name": "get_tree", "arguments": [[]]}'
    calls = [opening + text + closing for text in (get, tree, get.replace("1", "[]"))]
    expect(
        masker,
        after_reasoning(end, tool_calls(opening, closing)),
        [f'Hm, {{"a" </thin <🙂\n{end}\n\n{calls[0]}', f"{end}{calls[1]}\n{calls[0]}"],
        ["Still thinking", end, end + calls[0] + "\n"],
        [end + "Hello", end + end, end + calls[2], end + calls[0] + calls[0]],
    )


def test_reasoning_then_tool_calls(small):
    check_reasoning_and_calls(small, "</think>", "<tool_call>", "</tool_call>")
    check_reasoning_and_calls(small, "<|endoftext|>", "<|im_start|>", "")
    texts = small.outputs(after_reasoning("</think>", tool_calls("", "")), walks=20, steps=3000)
    assert len(texts) > 10
    for text in texts:
        assert re.match(r'\n*{"name": "get(_tree)?", "arguments": ', text.split("</think>", 1)[1])
    small.run(after_reasoning("</think>", tool_calls("<|im_start|>", "")), walks=5, steps=60, exhaustive=True)


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [
        ("Qwen3", "<tool_call>\n", "\n</tool_call>"),
        ("DeepSeek-V3", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    ],
    ids=["Qwen3", "DeepSeek-V3"],
)
def test_published_markup(shared, tmp_path, family, opening, closing):
    with published_masker(shared, family, tmp_path) as masker:
        check_reasoning_and_calls(masker, "</think>", opening, closing)


def test_special_tokens_are_no_text(small):
    expect(small, {"regex": "(?s).*"}, ["<|im_start"], [], ["<|im_start|>"])
    assert "<|im_end|>" in small.ask({"markup": "a<|im_end|>b"})["error"]


def test_equal_masks_have_one_id(small):
    first, second = (small.run({"regex": pattern}, texts=["777"])["mask_ids"] for pattern in ["7+", "7*"])
    assert first[0] != second[0] and len({*first[1:], *second}) == 1


def test_one_constraint_forgets_what_it_learnt_and_keeps_its_matchers(small):
    """Each token leads to a new state."""
    before = small.run({"text": ""})["heap_bytes"]
    shape = {
        "json_schema": {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 4000, "maxItems": 4000}
    }
    reply = small.run(shape, walks=2, steps=10**5)
    assert [len(json.loads(bytes.fromhex(walk["hex"]))) for walk in reply["walks"]] == [4000, 4000]
    assert reply["heap_bytes"] - before < 40 << 20


def test_idle_constraints_are_evicted(small):
    def heap_after(schemas):
        return max(small.run({"json_schema": schema})["heap_bytes"] for schema in schemas)

    # Each has a table of 8 MB.
    large = {"type": "string", "pattern": "^a{19}", "minLength": 100_000}
    assert heap_after(large | {"title": str(i)} for i in range(24)) < 160 << 20
    heap_after({"const": i} for i in range(300))
    assert heap_after([{"const": "last"}]) < 30 << 20
