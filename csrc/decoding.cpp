// The loops of a decoding step that torch runs far below the processor's limits: a linear layer on a few
// rows, for which BLAS repacks the weights or reads them slowly, the RMS norm, and attention over a cache.
#include <cmath>

#include "api.h"
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int kTileOutputs = 12;
constexpr int kTaskOutputs = 4 * kTileOutputs;
constexpr int kMaxBlockVectors = 3;
constexpr int kNormTaskRows = 64;
constexpr int kMaxDotProductRows = 3;  // their sums for four outputs take 12 registers

// Input rows in SIMD lanes: values[feature][vector_count * lanes], padded with zeros.
struct InputBlock {
    int first_row, row_count, vector_count;
    Buffer values;
};

std::vector<InputBlock> transpose_inputs(const SteerLinear& linear, int lanes) {
    std::vector<InputBlock> blocks;
    for (int row = 0; row < linear.row_count;) {
        const int remaining = round_up(linear.row_count - row, lanes) / lanes;
        const int vector_count = remaining == 4 ? 2 : std::min(remaining, kMaxBlockVectors);
        const int stride = vector_count * lanes, row_count = std::min(stride, linear.row_count - row);
        blocks.push_back({row, row_count, vector_count, Buffer(size_t(linear.input_size) * stride)});
        float* values = blocks.back().values.data();
        const float* inputs = linear.inputs + int64_t(row) * linear.input_size;
        for (int k = 0; k < linear.input_size; ++k)
            for (int i = 0; i < row_count; ++i) values[k * stride + i] = inputs[i * linear.input_size + k];
        row += row_count;
    }
    return blocks;
}

// Computes kTileOutputs outputs from `first` on. Each weight is broadcast in place, so none is copied.
// `prefetch` advances through the weights of this thread's next tile, by `prefetch_step` floats per feature.
template <typename L, int kVectors>
INLINE void multiply_tile(const SteerLinear& linear, const InputBlock& block, int first,
                          const float*& prefetch, int prefetch_step, float* outputs) {
    // At most 12 accumulators, and fewer weight rows than L1 has ways, since they can map to one set.
    constexpr int kOutputs = kVectors == 3 ? 4 : 6, kStride = kVectors * L::kCount;
    const int64_t size = linear.input_size;
    for (int output = first; output < first + kTileOutputs; output += kOutputs) {
        typename L::Floats sums[kOutputs][kVectors] = {};
        const float *weights = linear.weight + output * size, *inputs = block.values.data(), *next = prefetch;
        for (int64_t k = 0; k < size; ++k, inputs += kStride, next += prefetch_step) {
            __builtin_prefetch(next, 0, 2);
            UNROLL for (int j = 0; j < kOutputs; ++j) {
                const float weight = weights[j * size + k];
                UNROLL for (int v = 0; v < kVectors; ++v) sums[j][v] +=
                    L::load(inputs + v * L::kCount) * weight;
            }
        }
        prefetch = next;
        float tile[kOutputs][kStride];
        UNROLL for (int j = 0; j < kOutputs; ++j) UNROLL for (int v = 0; v < kVectors; ++v)
            L::store(&tile[j][v * L::kCount], sums[j][v]);
        for (int i = 0; i < block.row_count; ++i)
            UNROLL for (int j = 0; j < kOutputs; ++j)
                outputs[int64_t(block.first_row + i) * linear.output_size + output + j] = tile[j][i];
    }
}

// Writes the dot products of kRows inputs with four weight rows that are `stride` rows apart.
template <typename L, int kRows>
INLINE void compute_dot_products(const SteerLinear& linear, int64_t output, int64_t stride, float* outputs) {
    const int64_t size = linear.input_size, vector_end = size / L::kCount * L::kCount;
    const float *weights = linear.weight + output * size, *inputs = linear.inputs;
    typename L::Floats sums[kRows][4] = {};
    for (int64_t k = 0; k < vector_end; k += L::kCount)
        UNROLL for (int j = 0; j < 4; ++j) UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] +=
            L::load(weights + j * stride * size + k) * L::load(inputs + i * size + k);
    UNROLL for (int i = 0; i < kRows; ++i) {
        const Float4 totals = L::sum_each(sums[i]);
        UNROLL for (int j = 0; j < 4; ++j) {
            float total = totals[j];
            for (int64_t k = vector_end; k < size; ++k)
                total += weights[j * stride * size + k] * inputs[i * size + k];
            outputs[int64_t(i) * linear.output_size + output + j * stride] = total;
        }
    }
}

// For too few rows to fill the SIMD lanes, where memory bandwidth is the limit. Each thread reads its weights
// as four long sequential streams: on a Zen 3 core that gave 22 GB/s, and four adjacent rows gave 14.
void multiply_few_rows(const SteerLinear& linear, int lanes, float* outputs) {
    const int64_t task_count = std::clamp(linear.output_size / kTaskOutputs, 1, linear.thread_count);
    parallel_for_with_backoff(task_count, linear.thread_count, [&](int64_t task) {
        const int begin = task * linear.output_size / task_count;
        const int end = (task + 1) * linear.output_size / task_count;
        const int stride = (end - begin) / 4;  // the streams overlap if there is a remainder
        dispatch_simd(lanes, [&](auto simd) INLINED {
            using L = decltype(simd);
            for (int output = begin; output < end - 3 * stride; ++output) {
                if (linear.row_count == 1) compute_dot_products<L, 1>(linear, output, stride, outputs);
                if (linear.row_count == 2) compute_dot_products<L, 2>(linear, output, stride, outputs);
                if (linear.row_count == 3) compute_dot_products<L, 3>(linear, output, stride, outputs);
            }
        });
    });
}

// Writes the scaled logits of one query against `count` keys, and returns their maximum.
template <typename L>
INLINE float compute_logits(const float* query, const float* keys, int count, int size, float scale,
                            float* logits) {
    for (int first = 0; first < count; first += 4) {
        typename L::Floats sums[4] = {};
        for (int k = 0; k < size; k += L::kCount)
            UNROLL for (int i = 0; i < 4; ++i) sums[i] +=
                L::load(query + k) * L::load(keys + int64_t(std::min(first + i, count - 1)) * size + k);
        Lanes<4>::store(logits + first, L::sum_each(sums) * scale);
    }
    return *std::max_element(logits, logits + count);
}

// Writes the mean of `count` values, weighted by the softmax of `logits`, which it overwrites.
template <typename L>
INLINE void average_values(float* logits, float maximum, const float* values, int count, int size,
                           float* output) {
    for (int i = 0; i < count; i += L::kCount) L::store(logits + i, L::exp(L::load(logits + i) - maximum));
    for (int k = 0; k < size; k += 4 * L::kCount) {
        typename L::Floats sums[4] = {};
        int columns[4];
        UNROLL for (int v = 0; v < 4; ++v) columns[v] = std::min(k + v * L::kCount, size - L::kCount);
        float total = 0;
        for (int64_t i = 0; i < count; ++i) {
            total += logits[i];
            UNROLL for (int v = 0; v < 4; ++v) sums[v] += L::load(values + i * size + columns[v]) * logits[i];
        }
        UNROLL for (int v = 0; v < 4; ++v) L::store(output + columns[v], sums[v] / total);
    }
}

}  // namespace

STEER_API steer_linear(const SteerLinear* arguments, float* outputs) try {
    const SteerLinear linear = *arguments;
    const int lanes = select_lane_count(linear.lanes);
    if (linear.row_count <= kMaxDotProductRows) {
        multiply_few_rows(linear, lanes, outputs);
        return 0;
    }
    const std::vector<InputBlock> blocks = transpose_inputs(linear, lanes);
    const int pass_count = std::max(round_up(linear.row_count, lanes) / lanes, 2);
    const int prefetch_step = round_up(kTileOutputs, pass_count) / pass_count;
    // The last task also takes the remainder, in a tile that overlaps the one before it.
    const int task_count = std::max(linear.output_size / kTaskOutputs, 1);
    parallel_for(task_count, linear.thread_count, [&](int64_t task) {
        const int end = task + 1 == task_count ? linear.output_size : (task + 1) * kTaskOutputs;
        dispatch_simd(lanes, [&](auto simd) INLINED {
            using L = decltype(simd);
            for (int output = task * kTaskOutputs; output < end; output += kTileOutputs) {
                const int first = std::min(output, end - kTileOutputs);
                const int skipped =
                    output + kTileOutputs < end ? 0 : (linear.thread_count - 1) * kTaskOutputs;
                const float* prefetch =
                    linear.weight + int64_t(first + kTileOutputs + skipped) * linear.input_size;
                for (const InputBlock& block : blocks) {
                    if (block.vector_count == 1)
                        multiply_tile<L, 1>(linear, block, first, prefetch, prefetch_step, outputs);
                    if (block.vector_count == 2)
                        multiply_tile<L, 2>(linear, block, first, prefetch, prefetch_step, outputs);
                    if (block.vector_count == 3)
                        multiply_tile<L, 3>(linear, block, first, prefetch, prefetch_step, outputs);
                }
            }
        });
    });
    return 0;
} catch (const std::bad_alloc&) {
    return 1;
}

STEER_API steer_rms_norm(const SteerNorm* arguments, float* outputs) try {
    const SteerNorm norm = *arguments;
    const int task_count = round_up(norm.row_count, kNormTaskRows) / kNormTaskRows;
    parallel_for(task_count, norm.thread_count, [&](int64_t task) {
        dispatch_simd(select_lane_count(norm.lanes), [&](auto simd) INLINED {
            using L = decltype(simd);
            const int64_t end = std::min<int64_t>((task + 1) * kNormTaskRows, norm.row_count);
            for (int64_t row = task * kNormTaskRows; row < end; ++row) {
                const float* inputs = norm.inputs + row * norm.size;
                typename L::Floats squares = {};
                int k = 0;
                for (; k + L::kCount <= norm.size; k += L::kCount)
                    squares += L::load(inputs + k) * L::load(inputs + k);
                float total = L::sum(squares);
                for (; k < norm.size; ++k) total += inputs[k] * inputs[k];
                const float scale = 1 / std::sqrt(total / norm.size + norm.epsilon);
                for (k = 0; k < norm.size; ++k)
                    outputs[row * norm.size + k] = inputs[k] * scale * norm.weight[k];
            }
        });
    });
    return 0;
} catch (const std::bad_alloc&) {
    return 1;
}

STEER_API steer_attend(const SteerAttention* arguments, float* outputs) {
    const SteerAttention step = *arguments;
    const auto attend = [&](int64_t key_head, int) {
        const int64_t end = step.positions[key_head / step.key_head_count] + 1;
        const int count = step.window ? std::min<int64_t>(end, step.window) : end;
        const int64_t first = key_head * step.capacity + end - count;
        Buffer logits(count);
        dispatch_simd(select_lane_count(step.lanes), [&](auto simd) INLINED {
            using L = decltype(simd);
            for (int64_t head = key_head * step.group_size; head < (key_head + 1) * step.group_size; ++head) {
                const float maximum =
                    compute_logits<L>(step.queries + head * step.key_size, step.keys + first * step.key_size,
                                      count, step.key_size, step.scale, logits.data());
                average_values<L>(logits.data(), maximum, step.values + first * step.value_size, count,
                                  step.value_size, outputs + head * step.value_size);
            }
        });
    };
    return schedule_problems(int64_t(step.row_count) * step.key_head_count, 1, step.thread_count, attend);
}
