// Whole messages over a stream socket. Only those calls block that say they wait.
#pragma once

#include <poll.h>

#include "base/error.h"
#include "base/str.h"

// Set the socket; zero the rest.
typedef struct {
    int socket;
    bool ended; // the peer has gone; what it sent before can still be taken
    Buffer incoming, outgoing;
    size_t taken, sent; // the bytes of each that are done with
} Channel;

// Opens both ends of a new one, and returns the other end's socket; or -1, and then it has ended.
int channel_open_pair(Channel *channel, Error *error);
void channel_close(Channel *channel);

// Queues the message, and sends what the socket has room for.
void channel_send(Channel *channel, Str message);
// Sends and receives what it can.
void channel_pump(Channel *channel);
bool channel_has_message(const Channel *channel);
// The next message, which must have come. It is valid until the channel is next pumped.
Str channel_take(Channel *channel);
// The same, but it stays the next.
Str channel_peek(const Channel *channel);

// What to poll for until there is something to pump; nothing once it has ended.
struct pollfd channel_interest(const Channel *channel);
// Waits for that, and pumps.
void channel_wait(Channel *channel);
// Waits for a message. False if the channel has ended, or the clock_seconds have reached `deadline`.
bool channel_await_message(Channel *channel, double deadline);
// Waits until all is sent. It reads meanwhile, so the peer may be doing the same.
void channel_flush(Channel *channel);

// A timeout for poll, which may end before so many seconds have passed.
int poll_milliseconds(double seconds);

// A part is a length and that many bytes. The stream is made of them, and so is each message.
void part_put(Buffer *out, const void *data, size_t size);
Str part_take(Str *rest);
