"""What replies hold: text, stops, usage, sampling and log-probabilities."""

import json
import math
import random

import numpy as np
import openai
import pytest
from api_support import (
    CPU,
    HELLO,
    HELLO_PROMPT,
    REPLY,
    REPLY_IDS,
    call,
    client_of,
    complete,
    edit_json,
    error_of,
    make_scripted_model,
    stream,
)
from checkpoints import CHAT_TEMPLATE, END_OF_TEXT, END_OF_TURN, START_OF_TURN, make_checkpoint
from support import serve

HELLO_TOKENS = 24
# The client marks its completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model = make_scripted_model(tmp_path_factory.mktemp("scripted"))
    flags = ("--served-model-name", "tiny", 'a "b"', "--block-size", 16)
    with serve(model, *CPU, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    with serve(make_checkpoint(tmp_path_factory.mktemp("random")), *CPU) as server:
        yield server


@pytest.fixture(scope="module")
def client(scripted):
    with client_of(scripted) as client:
        yield client


def pieces(server, prompt, **fields):
    return [
        chunk["choices"][0]["text"] for chunk in stream(server, "/v1/completions", prompt=prompt, **fields)
    ]


def test_chat(client):
    reply = client.chat.completions.create(model="tiny", messages=HELLO)
    assert reply.id.startswith("chatcmpl-") and reply.model == "tiny"
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", REPLY, "stop")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (HELLO_TOKENS, len(REPLY_IDS))
    assert usage.total_tokens == HELLO_TOKENS + len(REPLY_IDS)


def test_a_chat_stream_has_a_role_then_a_chunk_a_token_then_usage(client):
    role, *chunks, last = client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert role.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    texts = ["H", "i", ",", " ", "w", "", "ö", "r", "l", "d", "", "", "€", "!", ""]
    assert [chunk.choices[0].delta.to_dict() for chunk in chunks] == [{"content": text} for text in texts]
    assert [chunk.choices[0].finish_reason for chunk in [role, *chunks]] == [None] * len(texts) + ["stop"]
    assert last.choices == [] and last.usage.completion_tokens == len(texts)
    assert len({chunk.id for chunk in [role, *chunks, last]}) == 1


def test_the_clients_stream_helper_rebuilds_the_reply(client):
    with client.chat.completions.stream(model="tiny", messages=HELLO, n=2) as events:
        choices = events.get_final_completion().choices
    assert [(choice.message.role, choice.message.content) for choice in choices] == [("assistant", REPLY)] * 2


def test_continuous_usage(scripted):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = stream(scripted, "/v1/chat/completions", messages=HELLO, max_tokens=2, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [("x", ["yz"]), ([120], ["yz"]), (["x", "ay"], ["yz", "zx"]), ([[120], [97, 121]], ["yz", "zx"])],
)
def test_the_four_forms_of_prompt(client, prompt, texts):
    reply = client.completions.create(model="tiny", prompt=prompt, max_tokens=2, n=2)
    assert reply.id.startswith("cmpl-")
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(sorted(texts * 2)))
    assert {choice.finish_reason for choice in reply.choices} == {"length"}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2 * len(texts) - 1, 4 * len(texts))


def test_lengths(scripted):
    assert len(complete(scripted, "x")["text"]) == 16
    assert len(complete(scripted, "x" * 2045)["text"]) == 3
    long_chat = [{"role": "user", "content": "-" * 2000}]
    usage = scripted.post("/v1/chat/completions", messages=long_chat, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == 2048
    reply = scripted.post("/v1/chat/completions", messages=HELLO, max_tokens=1, max_completion_tokens=2.0)
    assert reply["choices"][0]["message"]["content"] == "Hi"


def test_awkward_bytes_become_valid_json_text(scripted):
    assert complete(scripted, "0")["text"] == "".join(pieces(scripted, "0")) == '\0"\\\ufffd1'
    assert pieces(scripted, "d", max_tokens=2) == ["", "\ufffd"]


@pytest.mark.parametrize(
    ("prompt", "stop", "text", "reason"),
    [
        ("\n", "wörl", "Hi, ", "wörl"),
        ("\n", ["€!", ", W"], "Hi, wörld", "€!"),
        ("\n", ["ld", "rld"], "Hi, wö", "rld"),
        ("\n", "H", "", "H"),
        ("\n", "€!?", REPLY, None),
        ("0", "\0", "", "\0"),
        ("a", ["aab", "aaaa"], "", "aaaa"),
    ],
)
def test_no_piece_of_a_stop_string_is_sent(scripted, prompt, stop, text, reason):
    choice = complete(scripted, prompt, stop=stop)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", reason)
    assert "".join(pieces(scripted, prompt, stop=stop)) == text
    kept = "".join(pieces(scripted, prompt, stop=stop, include_stop_str_in_output=True))
    assert kept == text + (reason or "")


def test_only_what_may_begin_a_stop_string_is_held_back(scripted):
    assert pieces(scripted, "a", stop="aab", max_tokens=5) == ["", "", "a", "a", "aaa"]
    assert pieces(scripted, "z", stop="xyx", max_tokens=4) == ["", "", "xyz", "x"]


def test_a_stop_string_ends_the_count_of_tokens(scripted):
    usage = scripted.post("/v1/completions", prompt="z", stop="yz", max_tokens=2000)["usage"]
    assert usage["completion_tokens"] == 3


@pytest.mark.parametrize("seed", range(20))
def test_any_stop_string_cuts_the_text_where_it_first_occurs(babbler, seed):
    fields = {"seed": seed, "max_tokens": 60, "ignore_eos": True}
    whole = complete(babbler, "Once", **fields)["text"]
    generator = random.Random(seed)
    start = generator.randrange(len(whole))
    stop = whole[start : start + generator.randint(1, 6)]
    fields["stop"] = [stop, whole[:3] + "never"]
    expected = whole[: whole.index(stop)]
    assert (
        complete(babbler, "Once", **fields)["text"] == "".join(pieces(babbler, "Once", **fields)) == expected
    )


def test_a_special_token_may_be_a_stop_string(scripted):
    choice = complete(scripted, "q", ignore_eos=True, stop="<|endoftext|>")
    assert (choice["text"], choice["stop_reason"]) == ("?", "<|endoftext|>")


def test_a_stop_string_of_fallback_bytes_stops_at_once(tmp_path):
    model = make_scripted_model(tmp_path)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    edit_json(
        model / "tokenizer.json",
        pre_tokenizer=None,
        decoder={"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        model={"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    )
    with serve(model, *CPU) as server:
        reply = server.post("/v1/completions", prompt="z", stop="yz", max_tokens=50)
        assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("x", 3)
        assert pieces(server, "\n", stop="€")[-4:] == ["d", "", "", ""]


def test_stop_tokens(scripted):
    def ending(prompt, **fields):
        choice = complete(scripted, prompt, max_tokens=4, **fields)
        return choice["text"], choice["finish_reason"], choice["stop_reason"]

    assert ending("q") == ("?", "stop", None)  # only generation_config.json lists this end token
    assert ending("q", ignore_eos=True) == ("?xy", "length", None)
    assert ending("q", ignore_eos=True, skip_special_tokens=False) == ("?<|endoftext|>xy", "length", None)
    assert ending("q", ignore_eos=True, stop_token_ids=[121]) == ("?x", "stop", 121)
    assert ending("z", stop_token_ids=[121], include_stop_str_in_output=True) == ("xy", "stop", 121)


def test_logit_bias_and_allowed_tokens(client):
    def text(**fields):
        return (
            client.completions.create(model="tiny", prompt="x", max_tokens=3, extra_body=fields)
            .choices[0]
            .text
        )

    assert text(logit_bias={"65": 100}) == text(logit_bias={"65": 1e9}) == "AAA"
    assert text(logit_bias={"65": 40}) == "yzx"
    assert text(logit_bias={"65": 40, "122": -100}) == "yAx"
    assert text(allowed_token_ids=[65]) == "AAA"
    assert text(allowed_token_ids=[121, 122], logit_bias={"65": 100, "121": 40}) == "yzy"


def test_min_tokens_puts_off_every_kind_of_stop(scripted):
    bias = {"logit_bias": {"113": 40}}
    assert complete(scripted, "q", min_tokens=1, **bias)["text"] == "?"
    assert complete(scripted, "q", min_tokens=2, **bias)["text"] == "?q?"
    assert complete(scripted, "x", min_tokens=3, stop="y")["text"] == "yzx"
    straddling = {"min_tokens": 3, "stop": "xy"}  # the fourth token completes it
    assert (
        complete(scripted, "x", **straddling)["text"] == "".join(pieces(scripted, "x", **straddling)) == "yz"
    )
    assert complete(scripted, "p", min_tokens=2, stop_token_ids=[121], **bias)["text"] == "xq?"


def test_truncating_keeps_a_prompts_end(scripted):
    def kept(prompt, most):
        return complete(scripted, prompt, truncate_prompt_tokens=most, max_tokens=8, return_token_ids=True)[
            "prompt_token_ids"
        ]

    assert kept("abc", 2) == kept([97, 98, 99], 2) == kept("bc", 3) == [98, 99]
    assert kept("a" * 100_000 + "b", -1) == [97] * 2039 + [98]


def test_truncating_leaves_room_for_a_reply_of_no_given_length(scripted):
    messages = [{"role": "user", "content": "a" * 5000}]
    reply = scripted.post("/v1/chat/completions", messages=messages, truncate_prompt_tokens=-1)
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (REPLY, 1536)
    assert complete(scripted, "a" * 5000, truncate_prompt_tokens=-1)["text"] == "a" * 16


def test_echo_in_a_chat_repeats_the_reply_so_far(scripted):
    def content(messages, **fields):
        reply = scripted.post("/v1/chat/completions", messages=messages, echo=True, logprobs=True, **fields)
        return reply["choices"][0]["message"]["content"]

    begun = [*HELLO, {"role": "assistant", "content": "Hi, w"}]
    assert content(begun, continue_final_message=True) == content(HELLO) == REPLY


def test_seeds(babbler):
    def draws(prompt="Once", **fields):
        reply = babbler.post(
            "/v1/completions", prompt=prompt, ignore_eos=True, return_token_ids=True, **fields
        )
        return [tuple(choice["token_ids"]) for choice in reply["choices"]]

    big = 2**62  # a double cannot tell it from its neighbours
    first, second = draws(seed=big, n=2)
    assert first != second and [first, second] == draws(seed=big) + draws(seed=big + 1)
    assert draws(["Once", "Once"], seed=big) == [first, first]
    assert draws(seed=-5) == draws(seed=-5)
    assert len({*draws(), *draws(), *draws(seed=-1), *draws(seed=-1), *draws(["Once", "Once"], n=2)}) == 8


def test_each_sampling_field_reaches_the_engine(babbler):
    def draw(**fields):
        return complete(babbler, "Once", max_tokens=100, ignore_eos=True, return_token_ids=True, **fields)

    greedy = draw(temperature=0)
    assert draw(top_k=1) == draw(top_p=1e-6) == draw(min_p=1) == greedy != draw(top_k=-1)
    for penalty in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        assert len(set(draw(temperature=0, **{penalty: 2})["token_ids"])) > len(set(greedy["token_ids"]))


def test_chat_logprobs(client):
    fields = {"model": "tiny", "messages": HELLO, "logprobs": True, "top_logprobs": 2}
    entries = client.chat.completions.create(**fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == REPLY.encode() + b"<|im_end|>"
    assert [entry.token for entry in entries[4:7]] == ["w", "bytes:\\xc3", "bytes:\\xb6"]
    best, rival = entries[0].top_logprobs
    assert (best.token, best.logprob, rival.token) == ("H", 0, "\0")
    assert rival.logprob == pytest.approx(-4 * math.sqrt(320), rel=0.01)
    chunks = list(client.chat.completions.create(**fields, stream=True))[1:]
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_echo_scores_a_prompt_with_no_new_text(scripted):
    choice = complete(scripted, "wör<|im_end|>x", echo=True, logprobs=1, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == ("wör<|im_end|>x", "length")
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == ["w", "bytes:\\xc3", "bytes:\\xb6", "r", "<|im_end|>", "x"]
    assert logprobs["text_offset"] == [0, 1, 2, 2, 3, 13]
    surprise = logprobs["token_logprobs"][4]
    assert logprobs["token_logprobs"] == [None, 0, 0, 0, surprise, 0] and surprise < -70
    assert logprobs["top_logprobs"][0] is None
    assert logprobs["top_logprobs"][4] == {"l": 0, "<|im_end|>": surprise}
    assert complete(scripted, "w", echo=True, logprobs=0, max_tokens=0)["logprobs"]["token_logprobs"] == [
        None
    ]


def test_echo_without_scores(scripted):
    assert complete(scripted, [START_OF_TURN, 120], echo=True, max_tokens=0)["text"] == "<|im_start|>x"
    assert pieces(scripted, "x", echo=True, max_tokens=0) == ["x"]
    assert pieces(scripted, "zx", echo=True, stop="zx") == ["zxy", "", ""]


def test_scoring_a_greedy_text_as_lm_eval_does(babbler):
    fields = {"temperature": 0, "seed": 1234, "logprobs": 1, "ignore_eos": True}
    made = complete(babbler, [5, 6], return_token_ids=True, **fields)
    assert made["prompt_token_ids"] == [5, 6]
    scored = complete(babbler, [[5, 6, *made["token_ids"]]], echo=True, max_tokens=1, **fields)["logprobs"]
    assert scored["token_logprobs"][2:-1] == made["logprobs"]["token_logprobs"]
    assert scored["token_logprobs"][2:] == [max(top.values()) for top in scored["top_logprobs"][2:]]


def test_streamed_scores_equal_whole_ones(babbler):
    fields = {"echo": True, "logprobs": 20, "seed": 3, "ignore_eos": True, "return_tokens_as_token_ids": True}
    whole = complete(babbler, "Once", **fields)["logprobs"]
    parts = [
        chunk["choices"][0]["logprobs"]
        for chunk in stream(babbler, "/v1/completions", prompt="Once", **fields)
    ]
    assert (
        len(parts) == 16 and {key: [item for part in parts for item in part[key]] for key in whole} == whole
    )
    assert whole["tokens"][0] == "token_id:79" and all(len(top) >= 20 for top in whole["top_logprobs"][1:])


@pytest.mark.parametrize("sharpness", [0.35, 0.6, 1000])
def test_scores_of_every_size_keep_their_digits(tmp_path, sharpness):
    with serve(make_scripted_model(tmp_path, sharpness=sharpness), *CPU) as server:
        choice = complete(server, "x", max_tokens=1, logprobs=2, temperature=0)
    best, rival = choice["logprobs"]["top_logprobs"][0].values()
    lead = sharpness * math.sqrt(320)  # of the best logit over the 258 others
    assert max(-lead, -9999) == pytest.approx(rival - best, rel=0.01)
    assert math.exp(best) + 258 * math.exp(rival) == pytest.approx(1, abs=1e-6)
    assert all(float(f"{np.float32(value):.9g}") == value for value in (best, rival))


def test_token_ids_of_a_chat(scripted):
    prompt = scripted.post("/tokenize", prompt=HELLO_PROMPT)["tokens"]
    whole = scripted.post("/v1/chat/completions", messages=HELLO, return_token_ids=True)
    assert (whole["prompt_token_ids"], whole["choices"][0]["token_ids"]) == (prompt, REPLY_IDS)
    role, *chunks = stream(scripted, "/v1/chat/completions", messages=HELLO, return_token_ids=True)
    assert role["prompt_token_ids"] == prompt
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[token] for token in REPLY_IDS]


def test_cached_tokens_are_reported(scripted):
    def usage(server):
        return server.post("/v1/completions", prompt="cached" * 7, max_tokens=1)["usage"]

    assert [usage(scripted)["prompt_tokens_details"]["cached_tokens"] for _ in range(2)] == [0, 32]


def test_only_equal_salts_share_the_cache(scripted):
    def cached(salt):
        usage = scripted.post("/v1/completions", prompt="salted" * 7, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 32]


def test_models_health_and_version(client, scripted):
    cards = client.models.list().data
    assert [card.id for card in cards] == ["tiny", 'a "b"']
    assert (cards[0].max_model_len, cards[0].vocab_size) == (2048, 259)
    assert scripted.post("/v1/completions", model='a "b"', prompt="x")["model"] == "tiny"
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        client.completions.create(model="other", prompt="x")
    assert call(scripted, "GET", "/health").status == call(scripted, "GET", "/ping?probe=1").status == 200
    assert call(scripted, "POST", "/ping").status == 200
    assert json.loads(call(scripted, "GET", "/version").content)["version"].count(".") == 2


def test_tokenize_and_detokenize(scripted):
    text, tokens = "é\0<|im_end|><|endoftext|>", [0xC3, 0xA9, 0, END_OF_TURN, END_OF_TEXT]
    assert scripted.post("/tokenize", prompt=text) == {"count": 5, "max_model_len": 2048, "tokens": tokens}
    assert scripted.post("/detokenize", tokens=tokens) == {"prompt": text}
    assert scripted.post("/tokenize", prompt="")["tokens"] == []
    assert scripted.post("/detokenize", tokens=[]) == {"prompt": ""}
    assert scripted.post("/tokenize", messages=HELLO)["count"] == HELLO_TOKENS


@pytest.mark.parametrize("own, given", [(CHAT_TEMPLATE, None), (CHAT_TEMPLATE, "{{ 1 }}"), (None, None)])
def test_tokenizer_info_has_what_lm_eval_reads(tmp_path, own, given):
    model = make_checkpoint(tmp_path)
    edit_json(model / "tokenizer_config.json", chat_template=own, pad_token={"content": "<|endoftext|>"})
    flags = ("--chat-template", given) if given else ()
    with serve(model, *CPU, "--enable-tokenizer-info-endpoint", *flags) as server:
        assert json.loads(call(server, "GET", "/tokenizer_info").content) == {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "chat_template": given or own,
        }


def test_tokenizer_info_is_shown_only_on_request(scripted):
    error = error_of(call(scripted, "GET", "/tokenizer_info"), 404)
    assert "--enable-tokenizer-info-endpoint" in error["message"]
