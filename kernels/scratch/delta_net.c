#include "kernels/scratch/delta_net.h"

#include "base/layout.h"

DeltaWork delta_work_lay_out(void *memory, size_t tokens, const DeltaNet *net) {
    DeltaWork work = {0};
    Layout layout = {memory, &work.bytes};
    size_t heads = tokens * net->key_heads;
    work.parts = layout_take(layout, heads * (2 + net->group) * DELTA_SIZE, sizeof(uint16_t));
    work.mixers = layout_take(layout, heads * net->group * 2 * DELTA_TOKENS, sizeof(uint16_t));
    work.decays = layout_take(layout, heads * net->group * 2, sizeof(float));
    return work;
}
