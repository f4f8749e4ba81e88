// The primitives that make one pass over the rows.
#include "row_reduction.h"

namespace {

// Calls work(form), where `form` is the compile-time RowForm with `part_count` parts.
template <typename Work>
void dispatch_row_form(int part_count, const Work& work) {
    if (part_count == 1) work(std::integral_constant<RowForm, RowForm::kDifferences>{});
    else work(std::integral_constant<RowForm, RowForm::kBothParts>{});
}

// Calls solve(layer, layer_index, thread_count) for every layer.
template <typename Solve>
int for_each_layer(const SteerRows& rows, const Solve& solve) {
    return schedule_problems(
        rows.layer_count, get_partition_count(rows.pair_count), rows.thread_count,
        [&](int64_t index, int thread_count) { solve(Layer(rows, index), index, thread_count); });
}

Buffer pack_vectors(const Layer& layer, int count, const float* vectors) {
    Buffer result(size_t(count) * layer.packed_width);
    for (size_t i = 0; i < size_t(count); ++i)
        layer.pack_vector(vectors + i * layer.width, result.data() + i * layer.packed_width);
    return result;
}

void unpack_vectors(const Layer& layer, int count, const float* sums, float* vectors) {
    for (size_t i = 0; i < size_t(count); ++i)
        layer.unpack_vector(sums + i * layer.packed_width, vectors + i * layer.width);
}

}  // namespace

float compute_mean_difference(const Layer& layer, int thread_count, float* mean) {
    RowReducer reducer(layer, layer.packed_width + kAlignment, thread_count);
    const float* sums = reducer.reduce([&](const auto& group, float* sums) INLINED {
        sums[layer.packed_width] += group.accumulate_differences(sums);
    });
    layer.unpack_vector(sums, mean);
    const float pair_count = layer.pair_count;
    for (int column = 0; column < layer.width; ++column) mean[column] /= pair_count;
    return sums[layer.packed_width];
}

int steer_mean(const SteerRows* rows, float* mean, float* squares) {
    return for_each_layer(*rows, [&](const Layer& layer, int64_t index, int thread_count) {
        squares[index] = compute_mean_difference(layer, thread_count, mean + index * layer.width);
    });
}

int steer_project(const SteerRows* rows, int32_t part_count, int32_t split_count, const float* vectors,
                  float* products) {
    const size_t size = pad_row_count(rows->pair_count);
    return for_each_layer(*rows, [&](const Layer& layer, int64_t index, int thread_count) {
        const Buffer packed = pack_vectors(layer, split_count, vectors + index * split_count * layer.width);
        dispatch_row_form(part_count, [&](auto form) {
            RowReducer(layer, 0, thread_count).reduce([&](const auto& group, float*) INLINED {
                for (size_t s = 0; s < size_t(split_count); ++s) {
                    Float4 results[2];
                    group.template multiply<decltype(form)::value, 2>(packed.data() + s * layer.packed_width,
                                                                      results);
                    float* first = products + (index * split_count + s) * part_count * size + group.first;
                    for (int part = 0; part < part_count; ++part)
                        Lanes<4>::store(first + part * size, results[part]);
                }
            });
        });
    });
}

int steer_norms(const SteerRows* rows, int32_t part_count, float* squares) {
    const size_t size = pad_row_count(rows->pair_count);
    return for_each_layer(*rows, [&](const Layer& layer, int64_t index, int thread_count) {
        RowReducer(layer, 0, thread_count).reduce([&](const auto& group, float*) INLINED {
            Float4 results[2];
            group.template multiply<RowForm::kBothParts, 2, true>(nullptr, results);
            for (int part = 0; part < part_count; ++part)
                Lanes<4>::store(squares + (index * part_count + part) * size + group.first, results[part]);
        });
    });
}

int steer_combine(const SteerRows* rows, int32_t part_count, int32_t split_count, const float* coefficients,
                  float* vectors) {
    const size_t size = pad_row_count(rows->pair_count);
    return for_each_layer(*rows, [&](const Layer& layer, int64_t index, int thread_count) {
        RowReducer reducer(layer, size_t(split_count) * layer.packed_width, thread_count);
        dispatch_row_form(part_count, [&](auto form) {
            const float* sums = reducer.reduce([&](const auto& group, float* sums) INLINED {
                for (size_t s = 0; s < size_t(split_count); ++s) {
                    const float* first =
                        coefficients + (index * split_count + s) * part_count * size + group.first;
                    const Float4 weights[2] = {Lanes<4>::load(first),
                                               Lanes<4>::load(first + (part_count - 1) * size)};
                    group.template accumulate<decltype(form)::value, 2>(weights,
                                                                        sums + s * layer.packed_width);
                }
            });
            unpack_vectors(layer, split_count, sums, vectors + index * split_count * layer.width);
        });
    });
}

int steer_scatter(const SteerRows* rows, int32_t split_count, const float* mask, const float* vectors,
                  float* products, float* images) {
    const size_t size = pad_row_count(rows->pair_count);
    return for_each_layer(*rows, [&](const Layer& layer, int64_t index, int thread_count) {
        const int64_t first = index * split_count;
        const Buffer packed = pack_vectors(layer, split_count, vectors + first * layer.width);
        RowReducer reducer(layer, size_t(split_count) * layer.packed_width, thread_count);
        const float* sums = reducer.reduce([&](const auto& group, float* sums) INLINED {
            for (size_t s = 0; s < size_t(split_count); ++s) {
                Float4 results[2];
                group.template multiply<RowForm::kDifferences, 1>(packed.data() + s * layer.packed_width,
                                                                  results);
                results[0] *= Lanes<4>::load(mask + s * size + group.first);
                Lanes<4>::store(products + (first + s) * size + group.first, results[0]);
                group.template accumulate<RowForm::kDifferences, 1>(results, sums + s * layer.packed_width);
            }
        });
        unpack_vectors(layer, split_count, sums, images + first * layer.width);
    });
}
