"""Two nodes that talk through a relay on loopback, which can read and change what they send."""

import contextlib
import socket
import struct
import threading

import pytest
from api_support import CPU, refusal
from checkpoints import make_checkpoint
from nodes import error_of, group_in, stop
from ranks import AWKWARD, wait_until
from streams import ROUTE

TO_FIRST, FROM_FIRST = "to node 0", "from node 0"
HANDSHAKE = {FROM_FIRST: [48, 32], TO_FIRST: [64]}  # the sizes of its messages


class Relay:
    """Passes on whole messages, each as `edits` has it for its direction."""

    def __init__(self, listener, first_port):
        self.seen, self.edits = {TO_FIRST: b"", FROM_FIRST: b""}, {}
        joining, first = listener.accept()[0], socket.create_connection(("127.0.0.1", first_port))
        for way in (TO_FIRST, joining, first), (FROM_FIRST, first, joining):
            threading.Thread(target=self.carry, args=way, daemon=True).start()

    def carry(self, direction, source, target):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            for size in HANDSHAKE[direction]:
                target.sendall(source.recv(size, socket.MSG_WAITALL))
            while length := source.recv(8, socket.MSG_WAITALL):
                message = length + source.recv(int.from_bytes(length, "little"), socket.MSG_WAITALL)
                self.seen[direction] += message
                target.sendall(self.edits.pop(direction, bytes)(message))
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), **AWKWARD)


@pytest.fixture
def relayed(model, tmp_path):
    with group_in(tmp_path) as group, socket.create_server(("127.0.0.1", 0)) as listener:
        first, first_port = group.node(0, model, *CPU, "-pp", 2), group.port
        wait_until(lambda: "waiting up to" in first.log)
        group.port = listener.getsockname()[1]
        second = group.node(1, model, *CPU, "-pp", 2)
        listener.settimeout(60)
        relay = Relay(listener, first_port)
        first.wait_until_ready(60)
        yield first, second, relay


def test_the_network_sees_no_token_ids(relayed):
    first, second, relay = relayed
    prompt, drawn = [201, 77, 143, 9], 187
    reply = first.post(ROUTE, prompt=prompt, max_tokens=3, allowed_token_ids=[drawn], return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == [drawn] * 3
    stop(first, second)
    assert relay.seen[FROM_FIRST] and struct.pack("<4i", *prompt) not in relay.seen[FROM_FIRST]
    assert relay.seen[TO_FIRST] and struct.pack("<Qi", 4, drawn) not in relay.seen[TO_FIRST]


def flip_a_bit(message):
    return message[:12] + bytes([message[12] ^ 1]) + message[13:]


def repeat(message):
    return message * 2


def drop(_):
    return b""


def empty(_):
    return bytes(8)


@pytest.mark.parametrize(
    ("direction", "edit"),
    [
        (TO_FIRST, flip_a_bit),
        (FROM_FIRST, flip_a_bit),
        (TO_FIRST, empty),
        (FROM_FIRST, repeat),
        (TO_FIRST, drop),
    ],
)
def test_a_changed_message_gives_no_answer(relayed, direction, edit):
    first, second, relay = relayed
    relay.edits[direction] = edit
    assert "was changed on the way" in refusal(first, ROUTE, 500, prompt=[1], max_tokens=50)["message"]
    assert all("was changed on the way" in error_of(node) for node in (first, second))
