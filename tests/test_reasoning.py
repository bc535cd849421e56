"""Reasoning is split from the answer, streamed and not."""

import pytest
from api_support import HELLO, TOOL_TEMPLATE, chat, function, speaker

THOUGHT = "<think>\nSay hi, in €.\n</think>\n\nHello!"
SPLIT = {"reasoning": "Say hi, in €.", "content": "Hello!", "finish": "stop"}
PARSER = ("--reasoning-parser", "deepseek_r1")
OPENING_TEMPLATE = TOOL_TEMPLATE + "<think>\n"


@pytest.fixture(scope="module")
def client():
    with speaker(THOUGHT, *PARSER) as client:
        yield client


@pytest.mark.parametrize(
    "name", ["deepseek_r1", "qwen3", "deepseek_v3", "deepseek-r1", "deepseek-v3", "qwen3-thinking"]
)
def test_every_name_splits(name):
    with speaker(THOUGHT, "--reasoning-parser", name) as client:
        assert chat(client) == SPLIT


def test_the_old_switch_needs_no_name():
    with speaker(THOUGHT, "--enable-reasoning") as client:
        assert chat(client) == SPLIT
        assert "reasoning" not in chat(client, extra_body={"reasoning": {"exclude": True}})


def test_without_a_parser_the_tags_stay():
    with speaker(THOUGHT) as client:
        assert chat(client) == {"content": THOUGHT, "finish": "stop"}


@pytest.mark.parametrize(
    ("name", "flags", "splits"),
    [
        ("SmolLM3-3B", (), True),
        ("Qwen3-0.6B", (), True),
        ("QwQ-32B", (), True),
        ("Qwen3-Instruct-2507", (), False),
        ("SmolLM3-3B", ("--reasoning-parser", "none"), False),
    ],
)
def test_the_template_shows_whether_the_model_reasons(shared, name, flags, splits):
    with speaker(THOUGHT, *flags, template=shared / f"chat-templates/{name}.jinja") as client:
        assert chat(client) == (SPLIT if splits else {"content": THOUGHT, "finish": "stop"})


def test_tags_that_are_special_tokens():
    with speaker(THOUGHT, *PARSER, special=["<think>", "</think>", "hi"]) as client:
        assert chat(client) == SPLIT | {"reasoning": "Say , in €."}
        assert chat(client, extra_body={"skip_special_tokens": False}) == SPLIT


def test_reasoning_streams_with_no_content_beside_it(client):
    _, *chunks = client.chat.completions.create(model="", messages=HELLO, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    thoughts = [delta for delta in deltas if "reasoning" in delta]
    assert len(thoughts) > 3 and all(delta.keys() == {"reasoning", "reasoning_content"} for delta in thoughts)


def test_a_reply_that_ends_early_has_only_reasoning(client):
    message = client.chat.completions.create(model="", messages=HELLO, max_tokens=5).choices[0].message
    assert (message.content, message.reasoning) == (None, "Say hi,")


def test_stop_strings_act_only_after_the_reasoning(client):
    for stop in (", in", "\n", "<", "</think>", "\nHello"):
        assert chat(client, stop=stop) == SPLIT
    assert chat(client, stop=["hi", "lo"]) == SPLIT | {"content": "Hel"}
    assert chat(client, stop=", in", extra_body={"separate_reasoning": False})["content"] == "<think>\nSay hi"


def test_a_request_may_hide_the_reasoning_or_leave_it_in(client):
    assert chat(client, extra_body={"include_reasoning": False}) == {"content": "Hello!", "finish": "stop"}
    assert chat(client, extra_body={"separate_reasoning": False})["content"] == THOUGHT
    assert client.completions.create(model="", prompt="a").choices[0].text == THOUGHT


def test_only_the_prompts_end_opens_the_reasoning():
    with speaker("so</think>Hello!", *PARSER) as client:
        assert "reasoning" not in chat(client, [{"role": "user", "content": "<think>"}])
        begun = [*HELLO, {"role": "assistant", "content": "<think>Well, "}]
        assert chat(client, begun, {"continue_final_message": True}) == SPLIT | {"reasoning": "so"}


@pytest.mark.parametrize(
    ("name", "variables", "is_open"),
    [
        ("DeepSeek-R1", {}, True),
        ("DeepSeek-R1-Distill-Qwen-7B", {}, True),
        ("QwQ-32B", {}, True),
        ("DeepSeek-V3.1", {"thinking": True}, True),
        ("DeepSeek-V3.1", {}, False),
        ("Qwen3-0.6B", {}, False),
        ("SmolLM3-3B", {"enable_thinking": False}, False),
    ],
)
def test_published_templates_decide_the_start(shared, name, variables, is_open):
    with speaker("Hello!", *PARSER, template=shared / f"chat-templates/{name}.jinja") as client:
        reply = chat(client, extra_body={"chat_template_kwargs": variables})
    assert reply == {"reasoning" if is_open else "content": "Hello!", "finish": "stop"}


@pytest.mark.parametrize(
    ("template", "opening"), [(TOOL_TEMPLATE, "<think>"), (OPENING_TEMPLATE, "")], ids=["model", "prompt"]
)
@pytest.mark.parametrize("special", [[], ["</think>"]])
def test_constraints_start_after_the_reasoning(template, opening, special):
    text = f"{opening}Free {{text.</think>\n\nHello!"
    with speaker(text, *PARSER, template=template, special=special) as client:
        reply = chat(client, extra_body={"structured_outputs": {"choice": ["yes"]}})
        assert reply == {"reasoning": "Free {text.", "content": "yes", "finish": "stop"}
        tools = [function("f")]
        reply = chat(client, tools=tools, tool_choice="required", logit_bias={"125": 50})
        assert reply == {"reasoning": "Free {text.", "calls": [("f", "{}")], "finish": "tool_calls"}


def test_a_constrained_model_need_not_reason():
    with speaker("Hello!", *PARSER) as client:
        reply = chat(client, extra_body={"structured_outputs": {"regex": "H.*"}})
        assert reply == {"content": "Hello!", "finish": "stop"}
