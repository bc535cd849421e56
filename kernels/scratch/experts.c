#include "kernels/scratch/experts.h"

#include "base/carver.h"

ExpertsWork experts_work_lay_out(void *memory, size_t rows, int width, const Routing *routing) {
    ExpertsWork work = {0};
    Carver carver = {memory, &work.bytes};
    size_t experts = routing->count + 1, choices = rows * (routing->chosen + 1);
    work.logits = carve(carver, rows * (routing->count + 8), sizeof(float));
    work.scales = carve(carver, rows, sizeof(float));
    work.choices = carve(carver, choices, sizeof(Choice));
    work.lists = carve(carver, experts * rows, sizeof(int32_t));
    work.parts = carve(carver, experts + CEIL_DIV(choices, FEWEST_LISTED), sizeof(ListPart));
    work.results = carve(carver, choices * width, sizeof(Bf16));
    return work;
}
