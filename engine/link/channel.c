// Two buffers around a socket that is never allowed to block.
#include "engine/link/channel.h"

#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"

enum { READ_SIZE = 256 * 1024 };

void part_put(Buffer *out, const void *data, size_t size) {
    uint64_t length = size;
    buffer_append(out, (Str){(const char *)&length, sizeof length});
    buffer_append(out, (Str){data, size});
}

static bool part_is_whole(Str bytes, uint64_t *length) {
    if (bytes.size < sizeof *length) return false;
    memcpy(length, bytes.data, sizeof *length);
    return *length <= bytes.size - sizeof *length;
}

Str part_take(Str *rest) {
    uint64_t length;
    INVARIANT(part_is_whole(*rest, &length));
    Str part = str_slice(*rest, sizeof length, sizeof length + length);
    *rest = str_slice(*rest, sizeof length + length, rest->size);
    return part;
}

int channel_open_pair(Channel *channel, Error *error) {
    int ends[2] = {-1, -1};
    bool made = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
    if (!made) error_set(error, "cannot make a socket for a worker: %s", strerror(errno));
    *channel = (Channel){ends[0], .ended = !made};
    return ends[1];
}

void channel_close(Channel *channel) {
    if (channel->socket >= 0) close(channel->socket);
    buffer_free(&channel->incoming);
    buffer_free(&channel->outgoing);
}

// How many bytes a send or recv moved.
static size_t moved(Channel *channel, ssize_t result) {
    if (result > 0) return result;
    if (result == 0 || errno != EAGAIN) channel->ended = true;
    return 0;
}

static void send_some(Channel *channel) {
    Buffer *outgoing = &channel->outgoing;
    if (outgoing->size == 0) return;
    channel->sent += moved(channel, send(channel->socket, outgoing->data + channel->sent,
                                         outgoing->size - channel->sent, MSG_DONTWAIT | MSG_NOSIGNAL));
    if (channel->sent < outgoing->size) return;
    buffer_truncate(outgoing, 0);
    channel->sent = 0;
}

static void receive_all(Channel *channel) {
    Buffer *incoming = &channel->incoming;
    if (channel->taken > 0) buffer_consume(incoming, channel->taken);
    channel->taken = 0;
    size_t count;
    do {
        char *room = buffer_extend(incoming, READ_SIZE);
        count = moved(channel, recv(channel->socket, room, READ_SIZE, MSG_DONTWAIT));
        buffer_truncate(incoming, incoming->size - READ_SIZE + count);
    } while (count > 0);
}

void channel_send(Channel *channel, Str message) {
    part_put(&channel->outgoing, message.data, message.size);
    send_some(channel);
}

void channel_pump(Channel *channel) {
    send_some(channel);
    receive_all(channel);
}

static Str unread(const Channel *channel) {
    return str_slice(buffer_str(&channel->incoming), channel->taken, channel->incoming.size);
}

bool channel_has_message(const Channel *channel) {
    uint64_t length;
    return part_is_whole(unread(channel), &length);
}

Str channel_peek(const Channel *channel) {
    Str rest = unread(channel);
    return part_take(&rest);
}

Str channel_take(Channel *channel) {
    Str message = channel_peek(channel);
    channel->taken += sizeof(uint64_t) + message.size;
    return message;
}

struct pollfd channel_interest(const Channel *channel) {
    return (struct pollfd){channel->ended ? -1 : channel->socket,
                           channel->outgoing.size > 0 ? POLLIN | POLLOUT : POLLIN, 0};
}

static void wait_at_most(Channel *channel, int milliseconds) {
    struct pollfd interest = channel_interest(channel);
    poll(&interest, 1, milliseconds);
    channel_pump(channel);
}

void channel_wait(Channel *channel) {
    wait_at_most(channel, -1);
}

bool channel_await_message(Channel *channel, double deadline) {
    while (!channel_has_message(channel) && !channel->ended && clock_seconds() < deadline)
        wait_at_most(channel, poll_milliseconds(deadline - clock_seconds()));
    return channel_has_message(channel);
}

int poll_milliseconds(double seconds) {
    enum { LONGEST_SECONDS = 3600 };
    return (int)ceil(1000 * fmin(fmax(seconds, 0), LONGEST_SECONDS));
}

void channel_flush(Channel *channel) {
    while (channel->outgoing.size > 0 && !channel->ended) channel_wait(channel);
}
