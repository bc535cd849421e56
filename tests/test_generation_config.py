"""What generation_config.json says is a default of every request, or stops the start by name."""

import json

import pytest
from api_support import CPU, complete, edit_json, make_scripted_model
from checkpoints import make_checkpoint, write_json
from support import serve
from test_loading import refusal

DRAW = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True, "seed": 1}


def with_defaults(folder, **defaults):
    write_json(folder / "generation_config.json", defaults)
    return folder


def drawn(folder, *flags, **fields):
    with serve(folder, *CPU, *flags) as server:
        return complete(server, [1, 2, 3], **DRAW | fields)["token_ids"]


@pytest.mark.parametrize(
    ("defaults", "fields"),
    [
        ({"do_sample": False, "temperature": 0.9}, {"temperature": 0}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"frequency_penalty": -2}, {"frequency_penalty": -2}),
    ],
)
def test_a_default_acts_as_the_field_does(tmp_path, defaults, fields):
    plain, wanted = drawn(make_checkpoint(tmp_path)), drawn(tmp_path, **fields)
    assert drawn(with_defaults(tmp_path, **defaults)) == wanted != plain
    assert drawn(tmp_path, temperature=1, presence_penalty=0, frequency_penalty=0) == plain
    assert drawn(tmp_path, "--generation-config", "vllm") == plain


def test_do_sample_can_be_overridden_either_way(tmp_path):
    flag = "--override-generation-config"
    plain, greedy = drawn(make_checkpoint(tmp_path)), drawn(tmp_path, temperature=0)
    assert drawn(tmp_path, flag + ".do_sample", "false") == greedy
    with_defaults(tmp_path, do_sample=False)
    assert drawn(tmp_path, flag + ".do_sample", "true") == drawn(tmp_path, flag + ".temperature", 1) == plain


def test_config_json_gives_the_defaults_where_there_is_no_other_file(tmp_path):
    plain, greedy = drawn(make_checkpoint(tmp_path)), drawn(tmp_path, temperature=0)
    edit_json(tmp_path / "config.json", top_k=1)
    assert drawn(tmp_path) == plain
    (tmp_path / "generation_config.json").unlink()
    assert drawn(tmp_path) == greedy


def test_suppressed_tokens_are_never_drawn(tmp_path):
    make_checkpoint(tmp_path)
    banned = {"suppress_tokens": [*range(3, 200), 10**6], "bad_words_ids": [[i] for i in range(190, 259)]}
    wanted = drawn(tmp_path, allowed_token_ids=[0, 1, 2])
    assert drawn(with_defaults(tmp_path, **banned)) == wanted
    assert drawn(tmp_path, logit_bias={"7": 100}) == [7] * 24


def test_stop_strings_and_skip_special_tokens(tmp_path):
    with_defaults(make_scripted_model(tmp_path), stop_strings=["zx"], skip_special_tokens=False)
    with serve(tmp_path, *CPU) as server:
        choice = complete(server, "x")
        assert (choice["text"], choice["finish_reason"]) == ("y", "stop")
        assert complete(server, "x", stop="xy")["text"] == "yz"
        assert complete(server, "q", max_tokens=2, ignore_eos=True)["text"] == "?<|endoftext|>"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("min_new_tokens", 5),
        ("begin_suppress_tokens", [1]),
        ("bad_words_ids", [[1, 2]]),
        ("suppress_tokens", ["a"]),
        ("stop_strings", [""]),
        ("presence_penalty", 3),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    plain = drawn(make_checkpoint(tmp_path))
    line = refusal(with_defaults(tmp_path, **{key: value}))
    assert f"{key} is {json.dumps(value, separators=',:')}" in line and "--generation-config vllm" in line
    assert drawn(tmp_path, "--generation-config", "vllm") == plain


def test_neutral_values_pass(tmp_path):
    plain = drawn(make_checkpoint(tmp_path))
    neutral = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "begin_suppress_tokens": []}
    assert drawn(with_defaults(tmp_path, **neutral, token_healing=False)) == plain
