"""Calls chat completions, Responses and Messages through their SDKs, and brings the replies to one form."""

import contextlib
import json
import tempfile
from pathlib import Path

import anthropic
from api_support import CPU, call, client_of, make_speaker
from support import serve

# Reasons, calls as Hermes does, and takes a system message only at the start.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ raise_exception('too late') if m.role == 'system' and not loop.first }}"
    "<|im_start|>{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}\n"
    "{{ '<think>' + m.reasoning + '</think>' if m.reasoning }}{{ m.content }}"
    "{% for c in m.tool_calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ reasoning_effort }}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# If told to, refuses with a message that shows what the template was given.
TELLTALE = (
    "{% if tell %}{{ raise_exception({'messages': messages, 'tools': tools,"
    " 'thinks': enable_thinking | default(none), 'effort': reasoning_effort | default(none)}"
    "[tell] | tojson) }}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@contextlib.contextmanager
def agent_server(text, *flags, **speaker):
    """Its model says the text. It has a client of each SDK, which checks every reply against its types."""
    with tempfile.TemporaryDirectory() as folder:
        model = make_speaker(Path(folder), text, **speaker)
        with serve(model, *CPU, "--chat-template", TELLTALE + TEMPLATE, *flags) as server:
            options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
            with (
                client_of(server) as server.openai,
                anthropic.Anthropic(base_url=server.url, **options) as server.anthropic,
            ):
                yield server


def post(server, route, **body):
    response = call(server, "POST", route, json.dumps(body))
    return response.status, json.loads(response.content)


def shown(server, route, what, **body):
    """The `messages`, `tools`, `thinks` or `effort` that the template gets for this body."""
    _, reply = post(server, route, chat_template_kwargs={"tell": what}, **body)
    message = reply["error"]["message"]
    assert "cannot be rendered" in message, message
    return json.JSONDecoder().raw_decode(message.split("cannot be rendered: ", 1)[1])[0]


def named_events(content):
    """The data of a stream in which each event is named after its type."""
    *events, rest = content.decode().split("\n\n")
    pairs = [event.split("\n") for event in events]
    data = [json.loads(line.removeprefix("data: ")) for _, line in pairs]
    assert not rest and [name for name, _ in pairs] == [f"event: {event['type']}" for event in data]
    return data


def stream_response(server, **fields):
    """The final response of a stream, whose every event must agree with it."""
    with server.openai.responses.stream(model="", **fields) as stream:
        events = list(stream)
        final = events[-1].response
        assert events[-1].type == f"response.{final.status}"
        if final.status == "completed":
            assert stream.get_final_response().output_text == final.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added" and own[-1].type == "response.output_item.done"
        assert {event.item_id for event in own[1:-1]} == {own[0].item.id, own[-1].item.id} == {item.id}
        deltas = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert deltas == text_of(own[-1].item) == text_of(item)
    return final


def text_of(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.arguments if item.type == "function_call" else item.input


def stream_message(server, **fields):
    """The message that the SDK rebuilds. An input that is not whole is wrapped, as in a whole reply."""
    written = {}
    with server.anthropic.messages.stream(model="", **fields) as stream:
        for event in stream:
            if event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                written[event.index] = written.get(event.index, "") + event.delta.partial_json
        message = stream.get_final_message()
    for index, block in enumerate(message.content):
        if block.type == "tool_use" and "INVALID_JSON" in (value := as_input(written.get(index, ""))):
            block.input = value
    return message


def as_input(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {"INVALID_JSON": arguments}


def parts_of_response(response):
    kinds = {"reasoning": "reasoning", "message": "text"}
    return [
        (kinds[item.type], text_of(item))
        if item.type in kinds
        else ("call", (item.name, as_input(item.arguments)))
        for item in response.output
    ]


def parts_of_message(message):
    def part(block):
        if block.type == "tool_use":
            return "call", (block.name, block.input)
        return ("text", block.text) if block.type == "text" else ("reasoning", block.thinking)

    return [*map(part, message.content)]
