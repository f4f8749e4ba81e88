// Lanczos steps on layers that fit in cache. The differences are computed once, which halves the bytes that
// each step reads. steer_kernels/fitting/lanczos.py tests for convergence.
#include <cmath>
#include <memory>

#include "row_reduction.h"

namespace {

// A layer's differences in fp32, with packed columns. They are exposed as a Layer of half as many pairs, with
// alternate groups on its two sides, so that eight dot products are pipelined.
class CachedDifferences {
public:
    CachedDifferences(const Layer& source, int thread_count)
        : pair_count_(round_up(source.pair_count, 2 * kGroupSize) / 2),
          width_(source.packed_width),
          storage_(new CacheLine[2 * pair_count_ * width_ / kAlignment]) {
        std::fill_n(get_group(2 * pair_count_ - kGroupSize), kGroupSize * width_, 0.0f);
        RowReducer(source, 0, thread_count).reduce([&](const auto& group, float*) INLINED {
            group.store_differences(get_group(group.first));
        });
        for (int side = 0; side < 2; ++side)
            rows_.sides[side] = {reinterpret_cast<const char*>(get_group(side * kGroupSize)), 0,
                                 int64_t(width_ * sizeof(float))};
        rows_.layer_count = 1;
        rows_.pair_count = pair_count_;
        rows_.width = width_;
        rows_.dtype = STEER_FP32;
        rows_.lanes = source.lanes;
    }

    Layer as_layer() const { return Layer(rows_, 0); }

    // Returns the index, among the source layer's pairs, of the first difference on `side` of `group`.
    template <typename Group>
    static INLINE int get_source_index(const Group& group, int side) {
        return 2 * group.first + side * kGroupSize;
    }

private:
    float* get_group(int first) {
        const size_t side = first / kGroupSize % 2, pair = first / (2 * kGroupSize) * kGroupSize;
        return reinterpret_cast<float*>(storage_.get()) + (side * pair_count_ + pair) * width_;
    }

    const size_t pair_count_, width_;
    const std::unique_ptr<CacheLine[]> storage_;
    SteerRows rows_ = {};
};

template <int W>
INLINE float compute_dot(const float* a, const float* b, size_t width) {
    Floats<W> sums[2] = {};
    for (size_t i = 0; i < width; i += 2 * W)
        for (int half = 0; half < 2; ++half)
            sums[half] += Lanes<W>::load(a + i + half * W) * Lanes<W>::load(b + i + half * W);
    return Lanes<W>::sum(sums[0] + sums[1]);
}

INLINE void subtract_scaled(float* destination, float factor, const float* vector, size_t width) {
    for (size_t i = 0; i < width; ++i) destination[i] -= factor * vector[i];
}

// Scales a nonzero `vector` to unit norm and returns its norm. The squares are fp64 to avoid overflow.
INLINE float normalize_vector(float* vector, size_t width) {
    double squares[8] = {}, total = 0;
    for (size_t i = 0; i < width; i += 8)
        for (int j = 0; j < 8; ++j) squares[j] += double(vector[i + j]) * vector[i + j];
    for (double square : squares) total += square;
    const double norm = std::sqrt(total), factor = norm == 0 ? 0 : 1 / norm;
    for (size_t i = 0; i < width; ++i) vector[i] *= factor;
    return norm;
}

// The Lanczos iteration for one split of one layer.
class LanczosSolver {
public:
    LanczosSolver(const Layer& cached, int thread_count, const float* signs, int size, bool center)
        : lanes_(cached.lanes),
          size_(size),
          width_(cached.width),
          signs_(signs),
          reducer_(cached, width_ + kAlignment, thread_count),
          pair_weight_(center ? 1.0f / (size - std::count(signs, signs + size, 0.0f)) : 0),
          signed_sum_(width_) {
        if (center) combine_rows(signs, signed_sum_.data());
    }

    void initialize(const float* coefficients, float* vector) {
        combine_rows(coefficients, vector);
        normalize_vector(vector, width_);
    }

    // Multiplies the last of the `count` packed vectors in `basis`, and appends the next basis vector.
    void run_step(float* basis, int count, float* image, float* entries) {
        float* next = basis + count * width_;
        const float* sums = reducer_.reduce<Fp32>([&](const auto& group, float* sums) INLINED {
            Float4 products[2];
            group.template multiply<RowForm::kSides, 1>(next - width_, products);
            for (int side = 0; side < 2; ++side) {
                const Float4 signs = Lanes4::load(signs_ + CachedDifferences::get_source_index(group, side));
                products[side] *= Lanes4::abs(signs);
                Lanes4::store(image + CachedDifferences::get_source_index(group, side), products[side]);
                sums[width_] += Lanes4::sum(products[side] * signs);
            }
            group.template accumulate<RowForm::kSides, 1>(products, sums);
        });
        dispatch_simd(lanes_, [&](auto lanes) INLINED {
            const float mean = sums[width_] * pair_weight_;
            std::copy_n(sums, width_, next);
            subtract_scaled(next, mean, signed_sum_.data(), width_);
            subtract_scaled(image, mean, signs_, size_);
            entries[0] = 0;
            for (int pass = 0; pass < 2; ++pass)  // one pass of Gram-Schmidt loses orthogonality
                for (int i = pass ? 0 : std::max(count - 2, 0); i < count; ++i) {
                    const float coefficient =
                        compute_dot<decltype(lanes)::kCount>(next, basis + i * width_, width_);
                    subtract_scaled(next, coefficient, basis + i * width_, width_);
                    if (i == count - 1) entries[0] += coefficient;
                }
            entries[1] = normalize_vector(next, width_);
        });
    }

private:
    using Lanes4 = Lanes<4>;

    void combine_rows(const float* coefficients, float* vector) {
        const float* sums = reducer_.reduce<Fp32>([&](const auto& group, float* sums) INLINED {
            const float* first = coefficients + CachedDifferences::get_source_index(group, 0);
            group.template accumulate<RowForm::kSides, 2>(
                {Lanes4::load(first), Lanes4::load(first + kGroupSize)}, sums);
        });
        std::copy_n(sums, width_, vector);
    }

    const int lanes_;
    const size_t size_, width_;
    const float* signs_;
    RowReducer reducer_;
    const float pair_weight_;
    Buffer signed_sum_;
};

}  // namespace

int steer_lanczos(const SteerRows* rows, const SteerLanczosConfig* config, float* basis, float* images,
                  float* entries) {
    const size_t size = pad_row_count(rows->pair_count), completed_steps = config->completed_steps,
                 step_count = config->step_count, vector_count = completed_steps + step_count + 1;
    return schedule_problems(
        rows->layer_count, get_partition_count(rows->pair_count / 2), rows->thread_count,
        [&](int64_t index, int thread_count) {
            const Layer source(*rows, index);
            const CachedDifferences differences(source, thread_count);
            const Layer cached = differences.as_layer();
            const size_t width = cached.width;
            for (int s = 0; s < config->split_count; ++s) {
                Buffer packed_basis(vector_count * width);
                const size_t problem = index * config->split_count + s;
                float* split_basis = basis + problem * vector_count * source.width;
                LanczosSolver solver(cached, thread_count, config->signs + s * size, size, config->center);
                if (completed_steps == 0)
                    solver.initialize(config->start + problem * size, packed_basis.data());
                else
                    for (size_t i = 0; i <= completed_steps; ++i)
                        source.pack_vector(split_basis + i * source.width, packed_basis.data() + i * width);
                for (size_t step = 0, step_index = problem * step_count; step < step_count;
                     ++step, ++step_index)
                    solver.run_step(packed_basis.data(), completed_steps + step + 1,
                                    images + step_index * size, entries + 2 * step_index);
                for (size_t i = completed_steps; i < vector_count; ++i)
                    source.unpack_vector(packed_basis.data() + i * width, split_basis + i * source.width);
            }
        });
}
