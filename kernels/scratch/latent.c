#include "kernels/scratch/latent.h"

#include "base/carver.h"

MlaWork latent_work_lay_out(void *memory, const WorkLimits *sizes) {
    enum { EXPANDED_A_TOKEN = 2 }; // positions, at least
    MlaWork work = {0};
    Carver carver = {memory, &work.bytes};
    size_t tokens = sizes->tokens, split_heads = LATENT_SPLIT_HEADS + (size_t)sizes->spans * sizes->heads;
    work.compressed = carve(carver, tokens * sizes->query_rank, sizeof(Bf16));
    work.heads = carve(carver, tokens * sizes->heads * (sizes->latent_rank + sizes->head_size), sizeof(Bf16));
    work.means = carve(carver, split_heads * sizes->latent_rank, sizeof(Bf16));
    work.log_weights = carve(carver, split_heads, sizeof(float));
    size_t position = (size_t)sizes->heads * 2 * EXPANDED_SIZE + LATENT_ROW - LATENT_RANK;
    work.expanded = carve(carver, EXPANDED_A_TOKEN * tokens * position, sizeof(Bf16));
    return work;
}
