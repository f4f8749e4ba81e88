// Code common to logistic descent on a Gram matrix and on the rows. A split's `labels` are [2, size].
#pragma once

#include "api.h"
#include "simd.h"

inline float get_learning_rate(const SteerDescentConfig& descent, int step) {
    return descent.learning_rate / (1 + descent.decay * step);
}

// Returns the derivative of the loss with respect to a row's logit: zero for a row that is held out.
template <int W>
INLINE Floats<W> compute_logit_gradient(const Floats<W>& label, const Floats<W>& logit) {
    return -label * Lanes<W>::sigmoid(-label * logit);
}

// Converts coefficients on the first `active_count` differences (`alpha`) and midpoints (`beta`) into
// coefficients on the centered training rows. `row_weight` is 1 / the number of training rows.
template <int W>
INLINE void center_coefficients(const float* labels, int size, int active_count, float row_weight,
                                float* alpha, float* beta) {
    using L = Lanes<W>;
    Floats<W> total = {};
    for (int i = 0; i < active_count; i += W) total += L::load(beta + i);
    const float mean = L::sum(total) * row_weight;
    for (int i = 0; i < active_count; i += W) {
        const Floats<W> positive_mask = L::abs(L::load(labels + i)),
                        negative_mask = L::abs(L::load(labels + size + i));
        L::store(alpha + i, L::load(alpha + i) - (positive_mask - negative_mask) * (mean / 2));
        L::store(beta + i, L::load(beta + i) - (positive_mask + negative_mask) * mean);
    }
}
