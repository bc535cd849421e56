#include "kernels/scratch/experts.h"

#include "base/layout.h"

ExpertsWork experts_work_lay_out(void *memory, size_t rows, int width, const Routing *routing) {
    ExpertsWork work = {0};
    Layout layout = {memory, &work.bytes};
    size_t experts = routing->count + 1, choices = rows * (routing->chosen + 1);
    work.logits = layout_take(layout, rows * (routing->count + 8), sizeof(float));
    work.scales = layout_take(layout, rows, sizeof(float));
    work.choices = layout_take(layout, choices, sizeof(Choice));
    work.lists = layout_take(layout, experts * rows, sizeof(int32_t));
    work.parts = layout_take(layout, experts + CEIL_DIV(choices, FEWEST_LISTED), sizeof(ListPart));
    work.results = layout_take(layout, choices * width, sizeof(Bf16));
    return work;
}
