#include "kernels/scratch/delta_net.h"

#include "base/carver.h"

DeltaWork delta_work_lay_out(void *memory, size_t tokens, const DeltaNet *net) {
    DeltaWork work = {0};
    Carver carver = {memory, &work.bytes};
    size_t heads = tokens * net->key_heads;
    work.parts = carve(carver, heads * (2 + net->group) * DELTA_SIZE, sizeof(uint16_t));
    work.t_and_p = carve(carver, heads * net->group * 2 * DELTA_CHUNK_TOKENS, sizeof(uint16_t));
    work.decays = carve(carver, heads * net->group * 2, sizeof(float));
    return work;
}
