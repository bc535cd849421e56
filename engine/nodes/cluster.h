// The other nodes, as the first sees them. A worker on one of them has a channel like any other, whose
// messages a thread carries over that node's wire. Any thread may make these calls.
#pragma once

#include "comm/rank_map.h"
#include "engine/link/messages.h"

typedef struct Cluster Cluster;

// Waits for the others, as rendezvous_host does. The nodes' facts must outlive it. NULL on error.
Cluster *cluster_open(const NodeOptions *options, NodeFacts *nodes, Error *error);
// The others then exit: with an error, unless `cause` is empty.
void cluster_close(Cluster *cluster, const char *cause);
// Lets them stay until then, if they too have been told to stop.
void cluster_announce_stop(Cluster *cluster);

const char *cluster_name(const Cluster *cluster, int node);
// If so, says why. The first node is never lost, and asking about it needs no cluster.
bool cluster_has_lost(Cluster *cluster, int node, Error *error);

// As process_start. Closing the channel kills the worker, before any later one starts on its node.
bool cluster_start_worker(Cluster *cluster, const Assignment *assignment, Channel *channel, Error *error);
// Of the worker of that rank, among all engines, once its channel has ended. Until then it only tells
// whether that is stopped.
int cluster_wait_status(Cluster *cluster, int rank);
