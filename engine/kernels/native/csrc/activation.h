// The activations of an MLP's gate.
#pragma once

#include "vector.h"

// SiLU and GELU are the gate times a sigmoid. GELU's tanh form is that of a cubic.
INLINE vec activated(vec gate, activation kind) {
    switch (kind) {
    case SILU: return gate / (1.0f + vec_exp(-gate));
    case GELU_TANH: return gate / (1.0f + vec_exp(-gate * (1.5957691216f + 0.0713548163f * gate * gate)));
    case SWIGLU_OAI: {
        const vec clamped = vec_min(vec_all(7), gate);
        return clamped / (1.0f + vec_exp(-1.702f * clamped));
    }
    case RELU2: return vec_max((vec){0}, gate) * vec_max((vec){0}, gate);
    }
    __builtin_trap();
}
