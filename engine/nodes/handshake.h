// The rendezvous port. Each end of a connection shows that it holds the key, without sending it, and the two
// agree on a session's keys. Until then only a few bytes of fixed size are read, and no stranger can keep a
// node out.
#pragma once

#include "engine/link/options.h"
#include "engine/nodes/cipher.h"

typedef struct Listener Listener;

// Listens on the first node's address, and on no other. NULL on error.
Listener *listener_open(const NodeOptions *options, Error *error);
void listener_close(Listener *listener);
// As in "10.0.0.1 port 29501".
const char *listener_address(const Listener *listener);
// Waits up to so many seconds. Returns the socket of one that has shown the key, or -1.
int listener_accept(Listener *listener, double seconds, Session *session);

// Tries until the first node answers or the options' seconds are over. Returns the socket, or -1.
int connect_to_first_node(const NodeOptions *options, Session *session, Error *error);

// The network interface that has the socket's own address; empty if none has.
void socket_interface(int socket, char name[16]);
