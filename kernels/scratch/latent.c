#include "kernels/scratch/latent.h"

#include "base/layout.h"

LatentWork latent_work_lay_out(void *memory, const WorkLimits *sizes) {
    enum { EXPANDED_A_TOKEN = 2 }; // positions, at least
    LatentWork work = {0};
    Layout layout = {memory, &work.bytes};
    size_t tokens = sizes->tokens, split_heads = LATENT_SPLIT_HEADS + (size_t)sizes->spans * sizes->heads;
    work.compressed = layout_take(layout, tokens * sizes->query_rank, sizeof(Bf16));
    work.heads =
        layout_take(layout, tokens * sizes->heads * (sizes->latent_rank + sizes->head_size), sizeof(Bf16));
    work.splits = layout_take(layout, sizes->spans, 2 * sizeof(int32_t));
    work.sums = layout_take(layout, split_heads * sizes->latent_rank, sizeof(float));
    work.peaks_and_weights = layout_take(layout, split_heads, 2 * sizeof(float));
    work.expanded =
        layout_take(layout, EXPANDED_A_TOKEN * tokens * sizes->heads * 2 * EXPANDED_SIZE, sizeof(Bf16));
    return work;
}
