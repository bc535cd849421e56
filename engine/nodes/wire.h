// The connection between the first node and another, once both have shown the key. It carries the messages of
// all that node's workers, and a heartbeat by which each end knows that the other lives. All are encrypted.
#pragma once

#include <stdint.h>

#include "engine/link/channel.h"
#include "engine/nodes/cipher.h"

// The longest that a wire's owner sleeps between pumps.
enum { POLL_MILLISECONDS = 250 };

typedef enum {
    FRAME_HEARTBEAT,
    FRAME_HELLO,    // to the first node: the sender's name, settings, rank and NodeFacts
    FRAME_MESSAGE,  // to or from a worker. The first is its Assignment, which starts it
    FRAME_KILL,     // the worker, and forget it
    FRAME_EXIT,     // of the worker, with its wait status
    FRAME_FROZEN,   // or no longer, likewise
    FRAME_STOPPING, // the first node is finishing its requests
    FRAME_BYE,      // with the cause, unless all is well
} FrameKind;

typedef struct {
    FrameKind kind;
    uint32_t worker; // never used twice
    Str body;
} Frame;

typedef struct {
    Channel channel;
    Session session;
    double heard_at, sent_at;
    bool is_corrupt;    // a frame did not decrypt, so no more are taken
    Buffer sent, taken; // the last frame of each direction
} Wire;

// Takes over the socket.
Wire wire_open(int socket, const Session *session);
// Says goodbye, gives that a second to arrive, and frees it. The cause may be empty.
void wire_close(Wire *wire, const char *cause);

void wire_send(Wire *wire, Frame frame);
// Sends and receives what it can. It also sends the heartbeat.
void wire_pump(Wire *wire);
// The next frame that is no heartbeat, if one has come. Its body is valid until the next call.
bool wire_take(Wire *wire, Frame *frame);
// NULL while the other end lives; else what is known of its death.
const char *wire_failure(const Wire *wire);
