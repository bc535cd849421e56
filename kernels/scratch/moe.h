// The workspace of the CUDA kernels for MoE.
#pragma once

#include "kernels/ops.h"

// One of a token's experts. The shared one counts as the last of those held.
typedef struct {
    int32_t expert; // among those held, or -1
    float routing_weight;
} ExpertChoice;

// Some of the tokens in an expert's list, which one tile of the grouped GEMM takes.
typedef struct {
    int32_t expert, first, count;
    bool is_whole_list;
} TokenGroup;

typedef struct {
    size_t bytes;
    float *logits;          // [rows, the router's outputs]
    float *norm_scales;     // [rows]: what finishes a deferred norm
    ExpertChoice *choices;  // [rows, chosen + 1], the shared expert last
    int32_t *lists;         // [experts + 1, rows]: the indices of the choices that name each
    TokenGroup *groups;     // in the order of their experts
    int32_t *routed_groups; // how many of those precede the shared expert's
    Bf16 *results;          // [rows, chosen + 1, hidden_size]
} MoeWork;

// With no memory, it only counts.
MoeWork moe_work_lay_out(void *memory, size_t rows, int hidden_size, const Routing *routing);
