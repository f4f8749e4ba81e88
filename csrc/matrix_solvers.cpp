// The power iteration and logistic descent on Gram matrices. A problem is one layer and a block of its
// splits. All its steps run consecutively, so that the matrix stays in cache.
#include "logistic.h"
#include "symmetric_matrix.h"

namespace {

constexpr int kMaxSplits = 24;  // per problem: their coefficients must fit in cache with the matrix

// One split's state in a step: `z` is the matrix times `a`. Both have `active_count` entries per part.
struct SplitState {
    int64_t index;        // in [layers, splits]
    const float* labels;  // `signs` or `labels`, with `size` entries per part
    float *a, *z;
    int size, active_count;
    float row_weight;  // 1 / the number of nonzero labels
};

template <int W>
INLINE void run_power_step(const SplitState& split, bool center) {
    using L = Lanes<W>;
    Floats<W> total = {}, l1_norm = {};
    for (int i = 0; i < split.active_count; i += W) {
        const auto x = L::load(split.z + i) * L::load(split.labels + i);
        total += x;
        l1_norm += L::abs(x);
    }
    const float mean = center ? L::sum(total) * split.row_weight : 0,
                scale = 1 / std::max(L::sum(l1_norm), 1e-37f);
    for (int i = 0; i < split.active_count; i += W) {
        const auto sign = L::load(split.labels + i);
        L::store(split.a + i, (L::load(split.z + i) * L::abs(sign) - sign * mean) * scale);
    }
}

template <int W>
INLINE void run_logistic_step(const SplitState& split, const float* logit_scale, float learning_rate,
                              float l2) {
    using L = Lanes<W>;
    float *alpha = split.a, *beta = split.a + split.active_count;
    const float *z_midpoint = split.z + split.active_count, *positive_labels = split.labels,
                *negative_labels = split.labels + split.size;
    Floats<W> logits = {};
    for (int i = 0; logit_scale && i < split.active_count; i += W) {
        const auto positive = L::abs(L::load(positive_labels + i)),
                   negative = L::abs(L::load(negative_labels + i));
        logits += L::load(z_midpoint + i) * (positive + negative) +
                  L::load(split.z + i) * (positive - negative) / 2;
    }
    const float scale = logit_scale ? logit_scale[split.index] : 1, row_weight = split.row_weight,
                mean = L::sum(logits) * row_weight;
    for (int i = 0; i < split.active_count; i += W) {
        const auto a = L::load(alpha + i), b = L::load(beta + i);
        const auto midpoint = (L::load(z_midpoint + i) - mean) * scale,
                   half_difference = L::load(split.z + i) * (scale / 2);
        const auto positive =
                       compute_logit_gradient<W>(L::load(positive_labels + i), midpoint + half_difference),
                   negative =
                       compute_logit_gradient<W>(L::load(negative_labels + i), midpoint - half_difference);
        L::store(alpha + i, a - learning_rate * ((positive - negative) * (row_weight / 2) + l2 * a));
        L::store(beta + i, b - learning_rate * ((positive + negative) * row_weight + l2 * b));
    }
    if (logit_scale)
        center_coefficients<W>(split.labels, split.size, split.active_count, row_weight, alpha, beta);
}

struct MatrixSolver {
    const SteerMatrices& matrices;
    const float* labels;
    float* coefficients;
    int part_count, split_count, step_count;

    // Calls update(lanes, split, step) after each product.
    template <typename Update>
    int run(const Update& update) const {
        const int64_t block_count = (split_count + kMaxSplits - 1) / kMaxSplits;
        const int partition_count = get_matrix_partition_count(matrices.row_count);
        return schedule_problems(
            matrices.layer_count * block_count, partition_count, matrices.thread_count,
            [&](int64_t problem, int thread_count) {
                const int first = problem % block_count * kMaxSplits,
                          count = std::min(kMaxSplits, split_count - first);
                if (count <= PackedTriangle::kMaxVectors)
                    solve<PackedTriangle>(problem / block_count, first, count, thread_count, update);
                else solve<PackedPanels>(problem / block_count, first, count, thread_count, update);
            });
    }

    template <typename Layout, typename Update>
    void solve(int64_t layer, int first, int count, int thread_count, const Update& update) const {
        // Pairs after the last training pair are skipped.
        const int entry_count = matrices.row_count, size = entry_count / part_count,
                  lanes = select_lane_count(matrices.lanes);
        const float* block_labels = labels + size_t(first) * entry_count;
        int active_count = kAlignment, training_counts[kMaxSplits] = {};
        for (int part = 0; part < count * part_count; ++part)
            for (int i = 0; i < size; ++i)
                if (block_labels[size_t(part) * size + i] != 0) {
                    ++training_counts[part / part_count];
                    active_count = std::max(active_count, pad_row_count(i + 1));
                }

        const int row_count = part_count * active_count;
        const MatrixView source{matrices.values + layer * matrices.layer_stride, matrices.row_stride, size,
                                active_count};
        Layout matrix(source, row_count, count, lanes, thread_count);
        Buffer a(count * row_count);
        const int64_t index = layer * split_count + first;
        float* result = coefficients + index * entry_count;
        for (int part = 0; part < count * part_count; ++part)
            std::copy_n(result + part * size, active_count, a.data() + part * active_count);

        for (int step = 0; step < step_count; ++step) {
            float* z = matrix.multiply(a.data());
            dispatch_simd(lanes, [&](auto lanes) INLINED {
                for (int s = 0; s < count; ++s) {
                    const float* split_labels = block_labels + size_t(s) * entry_count;
                    update(lanes,
                           SplitState{index + s, split_labels, a.data() + s * row_count, z + s * row_count,
                                      size, active_count, 1.0f / training_counts[s]},
                           step);
                }
            });
        }
        for (int part = 0; part < count * part_count; ++part)
            std::copy_n(a.data() + part * active_count, active_count, result + part * size);
    }
};

}  // namespace

int steer_power(const SteerMatrices* matrices, const SteerPowerConfig* power, float* coefficients) {
    const MatrixSolver solver{*matrices, power->signs,       coefficients,
                              1,         power->split_count, power->step_count};
    return solver.run([&](auto lanes, const SplitState& split, int step) INLINED {
        if (step > 0 || !power->skip_first_step[split.index])
            run_power_step<decltype(lanes)::kCount>(split, power->center);
    });
}

int steer_descend(const SteerMatrices* matrices, const SteerDescentConfig* descent, float* coefficients) {
    const MatrixSolver solver{*matrices, descent->labels,      coefficients,
                              2,         descent->split_count, descent->step_count};
    return solver.run([&](auto lanes, const SplitState& split, int step) INLINED {
        run_logistic_step<decltype(lanes)::kCount>(split, descent->logit_scale,
                                                   get_learning_rate(*descent, step), descent->l2);
    });
}
