// One pass over a layer: for each group of pairs, dot products with vectors, then weighted sums while the
// group is in cache.
#pragma once

#include "layer.h"
#include "parallel.h"

constexpr int kGroupSize = 4;  // pairs that are read together

// Returns the number of partitions of the pairs, a power of two. Each has its own accumulator, which bounds
// the rounding error of the running sums.
inline int get_partition_count(int pair_count) {
    int partition_count = 1;
    while (partition_count < 64 && pair_count / partition_count >= 256) partition_count *= 2;
    return partition_count;
}

template <int W, typename Element>
struct PairGroup {
    using L = Lanes<W>;
    const Layer& layer;
    const int first;
    const char* rows[2][kGroupSize];
    Float4 valid_mask;  // 1 for a pair that exists, 0 for padding

    INLINE PairGroup(const Layer& layer, int first) : layer(layer), first(first) {
        for (int i = 0; i < kGroupSize; ++i) {
            valid_mask[i] = first + i < layer.pair_count;
            for (int side = 0; side < 2; ++side) rows[side][i] = layer.get_row(side, first + i);
        }
    }

    // Calls visit(position, pair, values[part][half]) along the rows, and finish(position) after each block.
    // It prefetches the next group's sides in [kPrefetchBegin, kPrefetchEnd). That was up to 1.5x faster for
    // uncached rows of width 768, but slower for fp32 rows that exceed a page or are traversed twice.
    template <RowForm kForm, int kPrefetchBegin, int kPrefetchEnd, typename Visit, typename Finish>
    INLINE void traverse(const Visit& visit, const Finish& finish) const {
        constexpr int kPrefetchBytes = kGroupSize * 2 * W * Element::kBytes;
        const bool is_beneficial =
            Element::kBytes == 2 || (kPrefetchEnd - kPrefetchBegin == 2 && layer.width <= 1024);
        const bool should_prefetch = is_beneficial && layer.is_contiguous(Element::kBytes);
        const char* next_rows[2] = {layer.get_row(0, first + kGroupSize),
                                    layer.get_row(1, first + kGroupSize)};
        layer.for_each_block<W, Element>(0, layer.packed_width, [&](const auto& block) INLINED {
            for (int side = kPrefetchBegin; should_prefetch && side < kPrefetchEnd;
                 next_rows[side++] += kPrefetchBytes)
                for (int line = 0; line < kPrefetchBytes; line += 64)
                    __builtin_prefetch(next_rows[side] + line);
            UNROLL for (int i = 0; i < kGroupSize; ++i) {
                Floats<W> values[2][2];
                block.template read<kForm>(rows[0][i], rows[1][i], values);
                visit(block.position, i, values);
            }
            finish(block.position);
        });
    }

    // Computes the rows' dot products with a packed vector or, with kSquares, their squared norms.
    template <RowForm kForm, int kPrefetchedSides, bool kSquares = false>
    INLINE void multiply(const float* vector, Float4 (&products)[2]) const {
        constexpr int kParts = get_part_count(kForm);
        Floats<W> sums[2][kGroupSize] = {};  // per part, or per half block if there is one part
        const auto visit = [&](ptrdiff_t position, int i, const Floats<W>(&values)[2][2]) INLINED {
            for (int part = 0; part < kParts; ++part)
                for (int half = 0; half < 2; ++half) {
                    const Floats<W> other =
                        kSquares ? values[part][half] : L::load(vector + position + half * W);
                    sums[kParts == 2 ? part : half][i] += values[part][half] * other;
                }
        };
        traverse<kForm, 0, kPrefetchedSides>(visit, [](ptrdiff_t) INLINED {});
        for (int part = 0; part < 2; ++part) products[part] = L::sum_each(sums[part]) * valid_mask;
        if (kParts == 1) products[0] += products[1];
    }

    // Adds the weighted rows to a packed vector.
    template <RowForm kForm, int kPrefetchedSides>
    INLINE void accumulate(const Float4 (&weights)[2], float* vector) const {
        const Float4 factors[2] = {weights[0] * valid_mask, weights[1] * valid_mask};
        Floats<W> sums[2][2] = {};
        const auto visit = [&](ptrdiff_t, int i, const Floats<W>(&values)[2][2]) INLINED {
            for (int part = 0; part < get_part_count(kForm); ++part)
                for (int half = 0; half < 2; ++half)
                    sums[part][half] += values[part][half] * factors[part][i];
        };
        traverse<kForm, 2 - kPrefetchedSides, 2>(visit, [&](ptrdiff_t position) INLINED {
            for (int half = 0; get_part_count(kForm) == 2 && half < 2; ++half)
                sums[0][half] += std::exchange(sums[1][half], Floats<W>{});
            flush_sums(sums[0], vector + position);
        });
    }

    // Adds the differences to a packed vector, and returns the sum of squares of both sides.
    INLINE float accumulate_differences(float* vector) const {
        Floats<W> sums[2] = {}, squares[2][kGroupSize] = {};
        const auto visit = [&](ptrdiff_t, int i, const Floats<W>(&sides)[2][2]) INLINED {
            for (int half = 0; half < 2; ++half) {
                sums[half] += (sides[0][half] - sides[1][half]) * valid_mask[i];
                for (int side = 0; side < 2; ++side)
                    squares[side][i] += sides[side][half] * sides[side][half];
            }
        };
        traverse<RowForm::kSides, 0, 2>(
            visit, [&](ptrdiff_t position) INLINED { flush_sums(sums, vector + position); });
        return Lanes<4>::sum((L::sum_each(squares[0]) + L::sum_each(squares[1])) * valid_mask);
    }

    // Writes the differences as consecutive packed vectors.
    INLINE void store_differences(float* destination) const {
        const ptrdiff_t width = layer.packed_width;
        const auto visit = [&](ptrdiff_t position, int i, const Floats<W>(&values)[2][2]) INLINED {
            for (int half = 0; half < 2; ++half)
                L::store(destination + i * width + position + half * W, values[0][half] * valid_mask[i]);
        };
        traverse<RowForm::kDifferences, 0, 2>(visit, [](ptrdiff_t) INLINED {});
    }

    static INLINE void flush_sums(Floats<W> (&sums)[2], float* destination) {
        for (int half = 0; half < 2; ++half) {
            L::store(destination + half * W, L::load(destination + half * W) + sums[half]);
            sums[half] = Floats<W>{};
        }
    }
};

// Sums `size` floats over a layer's pairs, once or repeatedly. The partitions are merged by a pairwise tree,
// and each task is a subtree, which minimizes the traffic between cores.
class RowReducer {
public:
    RowReducer(const Layer& layer, size_t size, int thread_count)
        : layer_(layer),
          size_(size),
          thread_count_(thread_count),
          partition_count_(get_partition_count(layer.pair_count)),
          sums_(partition_count_ * size) {
        while (task_count_ < partition_count_ &&
               (task_count_ < thread_count || layer.pair_count / task_count_ >= 4096))
            task_count_ *= 2;
    }

    // Calls visit(group, sums) for each group of pairs. The returned total is valid until the next call.
    template <typename StaticElement = void, typename Visit>
    const float* reduce(const Visit& visit) {
        const int partitions_per_task = partition_count_ / task_count_;
        const auto reduce_task = [&](int task) {
            for (int i = 0; i < partitions_per_task; ++i)
                reduce_partition<StaticElement>(
                    task * partitions_per_task + (reverse_ ? partitions_per_task - 1 - i : i), visit);
            merge_partitions(task * partitions_per_task, partitions_per_task, 1);
        };
        parallel_for(task_count_, thread_count_, reduce_task, reverse_);
        merge_partitions(0, partition_count_, partitions_per_task);
        reverse_ = !reverse_;  // the next pass starts with the rows that are still in cache
        return sums_.data();
    }

private:
    template <typename StaticElement, typename Visit>
    void reduce_partition(int64_t partition, const Visit& visit) {
        const int64_t group_count = (layer_.pair_count + kGroupSize - 1) / kGroupSize;
        const int begin = group_count * partition / partition_count_,
                  end = group_count * (partition + 1) / partition_count_;
        float* sums = sums_.data() + partition * size_;
        std::fill_n(sums, size_, 0.0f);
        layer_.dispatch<StaticElement>([&](auto lanes, auto element) INLINED {
            for (int group = begin; group < end; ++group)
                visit(PairGroup<decltype(lanes)::kCount, decltype(element)>(layer_, group * kGroupSize),
                      sums);
        });
    }

    // Merges `count` partitions into the first. Those less than `distance` apart are already merged.
    void merge_partitions(int first, int count, int distance) {
        for (; distance < count; distance *= 2)
            for (int partition = first; partition < first + count; partition += 2 * distance) {
                float* destination = sums_.data() + partition * size_;
                for (size_t i = 0; i < size_; ++i) destination[i] += destination[distance * size_ + i];
            }
    }

    const Layer& layer_;
    const size_t size_;
    const int thread_count_, partition_count_;
    int task_count_ = 1;
    Buffer sums_;
    bool reverse_ = false;
};

// Writes the mean difference, and returns the sum of squares of both sides.
float compute_mean_difference(const Layer& layer, int thread_count, float* mean);
