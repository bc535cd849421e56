// Stands in for CUDA's header of this name.
#pragma once

#include "kernels/formats/bf16.h"

inline Bf16 __float2bfloat16(float value) {
    return bf16_from_float(value);
}

inline Bf16 __bfloat16_as_ushort(Bf16 value) {
    return value;
}
