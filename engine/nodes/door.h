// The rendezvous port. Each end of a connection shows that it holds the key, without sending it. Until then
// only a few bytes of fixed size are read, and no stranger can keep a node out.
#pragma once

#include "engine/link/options.h"

typedef struct Door Door;

// Listens on the first node's address, and on no other. NULL on error.
Door *door_open(const NodeOptions *options, Error *error);
void door_close(Door *door);
// As in "10.0.0.1 port 29501".
const char *door_address(const Door *door);
// Waits up to so many seconds. Returns the socket of one that has shown the key, or -1.
int door_admit(Door *door, double seconds);

// Tries until the first node answers or the options' seconds are over. Returns the socket, or -1.
int door_enter(const NodeOptions *options, Error *error);

// The network interface that has the socket's own address; empty if none has.
void socket_interface(int socket, char name[16]);
