// How many cores and how much memory this process may use, in a container too.
#pragma once

#include <stddef.h>

int machine_cores(void);
void machine_memory(size_t *available, size_t *total);
// Keeps this thread and its later ones to the allowed CPUs of a NUMA node, if those are at least `fewest`.
void machine_stay_on_node(int node, int fewest);
