// A symmetric matrix that is packed once and multiplied by a few vectors at every step.
#pragma once

#include <cmath>

#include "parallel.h"
#include "simd.h"

// Returns the number of tasks per product. A smaller task would cost less than scheduling it.
inline int get_matrix_partition_count(int row_count) {
    int partition_count = 1;
    while (partition_count < 32 && int64_t(row_count) * row_count > int64_t(partition_count) << 19)
        partition_count *= 2;
    return partition_count;
}

// The first `active_count` rows and columns of each part of a matrix whose parts have `size` rows.
struct MatrixView {
    const float* values;
    ptrdiff_t stride;
    int size, active_count;

    INLINE int get_source_index(int index) const {
        return index < active_count ? index : index - active_count + size;
    }
    INLINE const float* get_address(int row, int column) const {
        return values + get_source_index(row) * stride + get_source_index(column);
    }
};

// With one or two vectors the product is memory-bound, so only the lower triangle is stored, in strips of
// four rows. Each entry contributes to both its row and its column.
class PackedTriangle {
public:
    static constexpr int kMaxVectors = 2;

    PackedTriangle(const MatrixView& source, int row_count, int vector_count, int lanes, int thread_count)
        : row_count_(row_count),
          vector_count_(vector_count),
          lanes_(lanes),
          thread_count_(thread_count),
          partition_count_(get_matrix_partition_count(row_count)),
          packed_(partition_count_, Buffer(0)),
          products_(size_t(partition_count_) * vector_count * row_count) {
        parallel_for(partition_count_, thread_count, [&](int partition) {
            packed_[partition] =
                Buffer(size_t(get_first_row(partition + 1) - get_first_row(partition)) *
                       (get_first_row(partition) + get_first_row(partition + 1) + 2 * kAlignment) / 2);
            dispatch_simd(lanes,
                          [&](auto lanes) INLINED { pack<decltype(lanes)::kCount>(source, partition); });
        });
    }

    float* multiply(const float* a) {
        const size_t size = vector_count_ * row_count_;
        parallel_for(partition_count_, thread_count_, [&](int partition) {
            dispatch_simd(lanes_, [&](auto lanes) INLINED {
                multiply_partition<decltype(lanes)::kCount>(partition, a,
                                                            products_.data() + partition * size);
            });
        });
        float* total = products_.data();
        for (int partition = 1; partition < partition_count_; ++partition)
            for (size_t i = 0; i < size; ++i) total[i] += total[partition * size + i];
        return total;
    }

private:
    static constexpr int kStripRows = 4;

    // Returns the first row of `partition`. All partitions have about the same number of entries.
    int get_first_row(int partition) const {
        return round_up(row_count_ * std::sqrt(double(partition) / partition_count_), kStripRows);
    }

    template <int W>
    INLINE void pack(const MatrixView& source, int partition) {
        float* destination = packed_[partition].data();
        for (int first = get_first_row(partition), end = get_first_row(partition + 1); first < end;
             first += kStripRows)
            for (int column = 0; column < first + kStripRows; column += W)
                for (int row = first; row < first + kStripRows; ++row, destination += W) {
                    Lanes<W>::store(destination, Lanes<W>::load(source.get_address(row, column)));
                    for (int lane = std::max(row - column, 0); lane < W; ++lane)
                        destination[lane] = column + lane == row ? destination[lane] / 2
                                                                 : 0;  // the diagonal is counted twice
                }
    }

    // The second vector finds the strip in the L1 cache.
    template <int W>
    INLINE void multiply_partition(int partition, const float* a, float* z) const {
        std::fill_n(z, vector_count_ * row_count_, 0.0f);
        const float* packed = packed_[partition].data();
        for (int first = get_first_row(partition), end = get_first_row(partition + 1); first < end;
             first += kStripRows) {
            for (int s = 0; s < vector_count_; ++s)
                multiply_strip<W>(packed, first, a + s * row_count_, z + s * row_count_);
            packed += kStripRows * round_up(first + kStripRows, W);
        }
    }

    template <int W>
    static INLINE void multiply_strip(const float* packed, int first, const float* a, float* z) {
        using L = Lanes<W>;
        Floats<W> sums[kStripRows] = {};
        const float weights[kStripRows] = {a[first], a[first + 1], a[first + 2], a[first + 3]};
        for (int column = 0; column < first + kStripRows; column += W, packed += kStripRows * W) {
            const Floats<W> input = L::load(a + column);
            Floats<W> output = L::load(z + column);
            for (int row = 0; row < kStripRows; ++row) {
                const Floats<W> entries = L::load(packed + row * W);
                sums[row] += entries * input;
                output += entries * weights[row];
            }
            L::store(z + column, output);
        }
        Lanes<4>::store(z + first, Lanes<4>::load(z + first) + L::sum_each(sums));
    }

    const int row_count_, vector_count_, lanes_, thread_count_, partition_count_;
    std::vector<Buffer> packed_;
    Buffer products_;
};

// With more vectors the product is compute-bound, so the full matrix is stored, in panels of 16 columns.
class PackedPanels {
public:
    PackedPanels(const MatrixView& source, int row_count, int vector_count, int lanes, int thread_count)
        : row_count_(row_count),
          vector_count_(vector_count),
          lanes_(lanes),
          thread_count_(get_matrix_partition_count(row_count) > 1 ? thread_count : 1),
          packed_(size_t(row_count) * row_count),
          products_(vector_count * row_count) {
        for (int row = 0; row < row_count; ++row)
            for (int column = 0; column < row_count; column += kAlignment)
                std::copy_n(source.get_address(row, column), kAlignment,
                            packed_.data() + size_t(column) * row_count + row * kAlignment);
    }

    float* multiply(const float* a) {
        parallel_for(row_count_ / kAlignment, thread_count_, [&](size_t panel) {
            dispatch_simd(lanes_, [&](auto lanes) INLINED {
                constexpr int kVectorsPerTile =
                    decltype(lanes)::kCount == 4 ? 3 : 6;  // limited by the number of registers
                const float* packed = packed_.data() + panel * kAlignment * row_count_;
                float* z = products_.data() + panel * kAlignment;
                for (int s = 0; s < vector_count_; s += kVectorsPerTile)
                    multiply_panel<decltype(lanes)::kCount, kVectorsPerTile>(
                        packed, row_count_, vector_count_ - s, a + s * row_count_, z + s * row_count_);
            });
        });
        return products_.data();
    }

private:
    template <int W, int S>
    static INLINE void multiply_panel(const float* panel, int row_count, int vector_count, const float* a,
                                      float* z) {
        using L = Lanes<W>;
        constexpr int kRegistersPerRow = kAlignment / W;
        if constexpr (S > 1)
            if (vector_count < S) return multiply_panel<W, S - 1>(panel, row_count, vector_count, a, z);
        Floats<W> sums[S][kRegistersPerRow] = {};
        for (int row = 0; row < row_count; ++row, panel += kAlignment)
            for (int s = 0; s < S; ++s)
                for (int part = 0; part < kRegistersPerRow; ++part)
                    sums[s][part] += L::load(panel + part * W) * a[s * row_count + row];
        for (int s = 0; s < S; ++s)
            for (int part = 0; part < kRegistersPerRow; ++part)
                L::store(z + s * row_count + part * W, sums[s][part]);
    }

    const int row_count_, vector_count_, lanes_, thread_count_;
    Buffer packed_, products_;
};
