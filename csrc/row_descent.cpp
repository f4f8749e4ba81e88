// Logistic descent for many pairs, with one pass over the rows per step. The weights are stored twice: as a
// vector, which the steps use, and as coefficients on the rows, which are the result.
#include "logistic.h"
#include "row_reduction.h"

namespace {

constexpr int kMaxSplits = 8;  // per problem: their weights and gradients must fit in cache with the rows

// With `logit_scale`, the rows are read relative to the origin, and the remainder of each split's mean is
// subtracted from its logits and its gradient.
template <RowForm kForm>
class RowDescent {
public:
    RowDescent(const Layer& layer, int thread_count, int split_count, const float* labels,
               const float* logit_scale, float* coefficients)
        : layer_(layer),
          split_count_(split_count),
          size_(pad_row_count(layer.pair_count)),
          width_(layer.packed_width),
          stride_(width_ + kAlignment),
          labels_(labels),
          logit_scale_(logit_scale),
          coefficients_(coefficients),
          weights_(split_count * stride_),
          means_(split_count * stride_),
          reducer_(layer, split_count * stride_, thread_count) {
        for (int s = 0; s < split_count; ++s) {
            const float* first = labels + 2 * s * size_;
            row_weights_[s] = 1.0f / (2 * size_ - std::count(first, first + 2 * size_, 0.0f));
        }
    }

    void run(const SteerDescentConfig& descent) {
        if constexpr (kCentered) compute_means();
        for (int step = 0; step < descent.step_count; ++step) {
            const float learning_rate = get_learning_rate(descent, step);
            const float* gradients = compute_gradients(learning_rate, descent.l2);
            dispatch_simd(layer_.lanes, [&](auto lanes) INLINED {
                for (int s = 0; s < split_count_; ++s)
                    update_weights<decltype(lanes)::kCount>(s, gradients + s * stride_, learning_rate,
                                                            descent.l2);
            });
        }
        for (int s = 0; kCentered && s < split_count_; ++s) {
            float* alpha = coefficients_ + 2 * s * size_;
            center_coefficients<4>(labels_ + 2 * s * size_, size_, size_, row_weights_[s], alpha,
                                   alpha + size_);
        }
    }

private:
    using Lanes4 = Lanes<4>;
    static constexpr bool kCentered = kForm == RowForm::kCenteredSides;

    INLINE Float4 load_labels(int split, int side, int first) const {
        return Lanes4::load(labels_ + (2 * split + side) * size_ + first);
    }

    void compute_means() {
        const float* means = reducer_.reduce([&](const auto& group, float* sums) INLINED {
            for (int s = 0; s < split_count_; ++s) {
                Float4 row_weights[2];
                for (int side = 0; side < 2; ++side)
                    row_weights[side] = Lanes4::abs(load_labels(s, side, group.first)) * row_weights_[s];
                group.template accumulate<kForm, 2>(row_weights, sums + s * stride_);
            }
        });
        std::copy_n(means, split_count_ * stride_, means_.data());
    }

    // Returns each split's gradient, followed by the sum of its logit gradients. Also updates the
    // coefficients.
    const float* compute_gradients(float learning_rate, float l2) {
        return reducer_.reduce([&](const auto& group, float* sums) INLINED {
            for (int s = 0; s < split_count_; ++s, sums += stride_) {
                Float4 logit_gradients[2];
                group.template multiply<kForm, 1>(weights_.data() + s * stride_, logit_gradients);
                for (int side = 0; side < 2; ++side) {
                    const Float4 logits = kCentered
                                              ? (logit_gradients[side] - mean_logits_[s]) * logit_scale_[s]
                                              : logit_gradients[side];
                    logit_gradients[side] =
                        compute_logit_gradient<4>(load_labels(s, side, group.first), logits) *
                        row_weights_[s];
                }
                group.template accumulate<kForm, 1>(logit_gradients, sums);
                sums[width_] += Lanes4::sum(logit_gradients[0] + logit_gradients[1]);

                float *alpha = coefficients_ + 2 * s * size_ + group.first, *beta = alpha + size_;
                Lanes4::store(alpha, Lanes4::load(alpha) -
                                         learning_rate * ((logit_gradients[0] - logit_gradients[1]) / 2 +
                                                          l2 * Lanes4::load(alpha)));
                Lanes4::store(beta,
                              Lanes4::load(beta) - learning_rate * (logit_gradients[0] + logit_gradients[1] +
                                                                    l2 * Lanes4::load(beta)));
            }
        });
    }

    template <int W>
    INLINE void update_weights(int split, const float* gradient, float learning_rate, float l2) {
        using L = Lanes<W>;
        float* weights = weights_.data() + split * stride_;
        const float *mean = means_.data() + split * stride_, logit_gradients = gradient[width_];
        Floats<W> logit = {};
        for (size_t i = 0; i < width_; i += W) {
            const Floats<W> centered = L::load(gradient + i) - L::load(mean + i) * logit_gradients,
                            previous = L::load(weights + i);
            L::store(weights + i, previous - learning_rate * (centered + l2 * previous));
            logit += L::load(weights + i) * L::load(mean + i);
        }
        mean_logits_[split] = L::sum(logit);
    }

    const Layer& layer_;
    const int split_count_;
    const size_t size_, width_, stride_;
    const float *labels_, *logit_scale_;
    float* coefficients_;
    Buffer weights_, means_;
    RowReducer reducer_;
    float row_weights_[kMaxSplits], mean_logits_[kMaxSplits] = {};
};

}  // namespace

int steer_descend_rows(const SteerRows* rows, const SteerDescentConfig* descent, float* coefficients) {
    const int64_t block_count = (descent->split_count + kMaxSplits - 1) / kMaxSplits,
                  entry_count = 2 * pad_row_count(rows->pair_count);
    return schedule_problems(
        rows->layer_count * block_count, get_partition_count(rows->pair_count), rows->thread_count,
        [&](int64_t problem, int thread_count) {
            const int64_t index = problem / block_count, first = problem % block_count * kMaxSplits;
            const int split_count = std::min<int64_t>(kMaxSplits, descent->split_count - first);
            const Layer layer(*rows, index);
            const float* labels = descent->labels + first * entry_count;
            const int64_t split_index = index * descent->split_count + first;
            float* result = coefficients + split_index * entry_count;
            if (descent->logit_scale)
                RowDescent<RowForm::kCenteredSides>(layer, thread_count, split_count, labels,
                                                    descent->logit_scale + split_index, result)
                    .run(*descent);
            else
                RowDescent<RowForm::kSides>(layer, thread_count, split_count, labels, nullptr, result)
                    .run(*descent);
        });
}
