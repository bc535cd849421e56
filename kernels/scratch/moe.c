#include "kernels/scratch/moe.h"

#include "base/carver.h"

MoeWork moe_work_lay_out(void *memory, size_t rows, int hidden_size, const Routing *routing) {
    MoeWork work = {0};
    Carver carver = {memory, &work.bytes};
    size_t experts = routing->count + 1, choices = rows * (routing->chosen + 1);
    work.logits = carve(carver, rows * (routing->count + 8), sizeof(float));
    work.norm_scales = carve(carver, rows, sizeof(float));
    work.choices = carve(carver, choices, sizeof(ExpertChoice));
    work.lists = carve(carver, experts * rows, sizeof(int32_t));
    work.groups = carve(carver, experts + CEIL_DIV(choices, NARROW_TILE) + 1, sizeof(TokenGroup));
    work.routed_groups = carve(carver, 1, sizeof(int32_t));
    work.results = carve(carver, choices * hidden_size, sizeof(Bf16));
    return work;
}
