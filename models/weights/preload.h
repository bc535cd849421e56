// Keeps the disk busy while a GPU warms up: a thread reads the weights into the page cache, in their order.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "models/weights/weights.h"

// Zero is stopped.
typedef struct {
    const Weights *weights;
    pthread_t thread;
    atomic_bool is_running;
} Preload;

// The weights have been found, and their checkpoint stays open until preload_stop.
void preload_start(Preload *preload, const Weights *weights);
void preload_stop(Preload *preload);
