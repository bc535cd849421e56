#include "engine/nodes/wire.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <sys/socket.h>

#include "base/clock.h"

enum { HEARTBEAT_SECONDS = 1, SILENCE_SECONDS = 15, GOODBYE_SECONDS = 1 };

Wire wire_open(int socket, const Session *session) {
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return (Wire){{.socket = socket}, *session, clock_seconds(), .sent_at = clock_seconds()};
}

void wire_close(Wire *wire, const char *cause) {
    wire_send(wire, (Frame){FRAME_BYE, .body = str_from(cause)});
    // Closing with bytes unread would reset the connection, so it waits for the other end to say the same.
    double deadline = clock_seconds() + GOODBYE_SECONDS;
    for (Frame frame = {0}; frame.kind != FRAME_BYE && channel_await_message(&wire->channel, deadline);)
        wire_take(wire, &frame);
    channel_close(&wire->channel);
    buffer_free(&wire->sent);
    buffer_free(&wire->taken);
    sodium_memzero(&wire->session, sizeof wire->session);
}

void wire_send(Wire *wire, Frame frame) {
    uint32_t head[] = {frame.kind, frame.worker};
    buffer_truncate(&wire->sent, 0);
    buffer_append(&wire->sent, (Str){(const char *)head, sizeof head});
    buffer_append(&wire->sent, frame.body);
    cipher_encrypt(&wire->session.sending, &wire->sent);
    if (!wire->channel.ended) channel_send(&wire->channel, buffer_str(&wire->sent));
    wire->sent_at = clock_seconds();
}

void wire_pump(Wire *wire) {
    channel_pump(&wire->channel);
    if (clock_seconds() > wire->sent_at + HEARTBEAT_SECONDS)
        wire_send(wire, (Frame){.kind = FRAME_HEARTBEAT});
}

bool wire_take(Wire *wire, Frame *frame) {
    while (channel_has_message(&wire->channel)) {
        Str encrypted = channel_take(&wire->channel);
        wire->is_corrupt |= !cipher_decrypt(&wire->session.receiving, encrypted, &wire->taken);
        if (wire->is_corrupt) continue;
        Str message = buffer_str(&wire->taken);
        uint32_t head[2];
        INVARIANT(message.size >= sizeof head);
        memcpy(head, message.data, sizeof head);
        *frame = (Frame){head[0], head[1], str_after(message, sizeof head)};
        wire->heard_at = clock_seconds();
        if (frame->kind != FRAME_HEARTBEAT) return true;
    }
    return false;
}

const char *wire_failure(const Wire *wire) {
    _Static_assert(SILENCE_SECONDS == 15, "the message gives it");
    if (wire->is_corrupt) return "a message from it was changed on the way";
    if (wire->channel.ended) return "its connection has closed";
    return clock_seconds() > wire->heard_at + SILENCE_SECONDS ? "it has been silent for 15 s" : NULL;
}
