// The Gram matrix. The rows are computed and transposed one slab of columns at a time, and only the lower
// triangle is multiplied.
#include "row_reduction.h"

namespace {

constexpr int kSlabWidth = 512;                // 256 was 9% slower on 1,024 rows
constexpr int kTileRows = 4, kTilePanels = 3;  // 12 accumulators fill the registers

// A *panel* is W rows in column-major order.
class GramBuilder {
public:
    GramBuilder(const Layer& layer, int part_count, int training_pair_count, float* matrix, float* offsets)
        : layer_(layer),
          size_(pad_row_count(layer.pair_count)),
          stride_(part_count * size_),
          panel_count_(
              round_up(part_count == 2 ? size_ + training_pair_count : layer.pair_count, layer.lanes) /
              layer.lanes),
          panel_size_(size_t(std::min(kSlabWidth, layer.packed_width)) * layer.lanes),
          packed_(panel_count_ * panel_size_),
          matrix_(matrix),
          offsets_(offsets) {}

    void build(int thread_count) {
        const int strip_count = (panel_count_ + kTilePanels - 1) / kTilePanels;
        parallel_for(stride_ / kAlignment, thread_count, [&](int64_t block) {
            std::fill_n(matrix_ + block * kAlignment * stride_, kAlignment * stride_, 0.0f);
        });
        for (int begin = 0; begin < layer_.packed_width; begin += kSlabWidth) {
            const int end = std::min(begin + kSlabWidth, layer_.packed_width);
            parallel_for(panel_count_, thread_count, [&](int panel) {
                layer_.dispatch([&](auto lanes, auto element) INLINED {
                    constexpr int W = decltype(lanes)::kCount;
                    if (panel * W < size_) pack_panel<W, decltype(element), 0>(panel, begin, end);
                    else pack_panel<W, decltype(element), 1>(panel, begin, end);
                });
            });
            parallel_for(strip_count, thread_count, [&](int strip) {
                dispatch_simd(layer_.lanes, [&](auto lanes) INLINED {
                    multiply_strip<decltype(lanes)::kCount>(strip * kTilePanels, end - begin);
                });
            });
        }
        parallel_for(panel_count_, thread_count, [&](int panel) {
            dispatch_simd(layer_.lanes,
                          [&](auto lanes) INLINED { mirror_panel<decltype(lanes)::kCount>(panel); });
        });
    }

private:
    // Packs the columns [begin, end) of `panel`, and accumulates its rows' products with the mean difference.
    template <int W, typename Element, int kPart>
    INLINE void pack_panel(int panel, int begin, int end) {
        const int first = panel * W - kPart * size_;
        const char* rows[2][W];
        Floats<W> valid_mask, offsets[2] = {};
        for (int i = 0; i < W; ++i) {
            for (int side = 0; side < 2; ++side) rows[side][i] = layer_.get_row(side, first + i);
            valid_mask[i] = first + i < layer_.pair_count;
        }
        const float* mean = layer_.get_origin();
        float* destination = packed_.data() + panel * panel_size_;
        layer_.for_each_block<W, Element>(begin, end, [&](const auto& block) INLINED {
            UNROLL for (int half = 0; half < 2; ++half) {
                Floats<W> block_matrix[W];
                UNROLL for (int i = 0; i < W; ++i) {
                    Floats<W> values[2][2];
                    block.template read<RowForm::kBothParts>(rows[0][i], rows[1][i], values);
                    block_matrix[i] = values[kPart][half];
                }
                Lanes<W>::transpose(block_matrix);
                UNROLL for (int i = 0; i < W; ++i, destination += W) {
                    Lanes<W>::store(destination, block_matrix[i] * valid_mask);
                    offsets[i % 2] += block_matrix[i] * mean[block.position + half * W + i];
                }
            }
        });
        float* total = offsets_ + panel * W;
        Lanes<W>::store(total, Lanes<W>::load(total) + (offsets[0] + offsets[1]) * valid_mask);
    }

    // Adds the slab's contribution to the matrix columns of kTilePanels panels, starting at `first_panel`.
    template <int W>
    INLINE void multiply_strip(int first_panel, int column_count) {
        const float* right_panels = packed_.data() + first_panel * panel_size_;
        for (int row = first_panel * W; row < panel_count_ * W; row += kTileRows) {
            const float* left_panel = packed_.data() + row / W * panel_size_ + row % W;
            float* destination = matrix_ + row * stride_ + first_panel * W;
            if (row / W == first_panel)
                multiply_tile<W, 1>(left_panel, right_panels, column_count, destination);
            else if (row / W == first_panel + 1)
                multiply_tile<W, 2>(left_panel, right_panels, column_count, destination);
            else multiply_tile<W, kTilePanels>(left_panel, right_panels, column_count, destination);
        }
    }

    template <int W, int kPanels>
    INLINE void multiply_tile(const float* left_panel, const float* right_panels, int column_count,
                              float* destination) const {
        using L = Lanes<W>;
        Floats<W> sums[kTileRows][kPanels] = {};
        for (int i = 0; i < kTileRows; ++i)
            for (int j = 0; j < kPanels; ++j)
                __builtin_prefetch(destination + size_t(i) * stride_ + j * W, 1);
#pragma GCC unroll 2
        for (ptrdiff_t offset = 0; offset < column_count * W; offset += W) {
            Floats<W> right[kPanels];
            for (int j = 0; j < kPanels; ++j) right[j] = L::load(right_panels + j * panel_size_ + offset);
            for (int i = 0; i < kTileRows; ++i)
                for (int j = 0; j < kPanels; ++j) sums[i][j] += right[j] * left_panel[offset + i];
        }
        UNROLL for (int i = 0; i < kTileRows; ++i, destination += stride_) {
            UNROLL for (int j = 0; j < kPanels; ++j)
                L::store(destination + j * W, L::load(destination + j * W) + sums[i][j]);
        }
    }

    // Copies the lower triangle into the rows of `panel`, to the right of the diagonal.
    template <int W>
    INLINE void mirror_panel(size_t panel) {
        for (size_t other = panel + 1; other < size_t(panel_count_); ++other) {
            Floats<W> block_matrix[W];
            for (int i = 0; i < W; ++i)
                block_matrix[i] = Lanes<W>::load(matrix_ + (other * W + i) * stride_ + panel * W);
            Lanes<W>::transpose(block_matrix);
            for (int i = 0; i < W; ++i)
                Lanes<W>::store(matrix_ + (panel * W + i) * stride_ + other * W, block_matrix[i]);
        }
    }

    const Layer& layer_;
    const int size_;
    const size_t stride_;
    const int panel_count_;
    const size_t panel_size_;
    Buffer packed_;
    float *const matrix_, *const offsets_;
};

}  // namespace

int steer_gram(const SteerRows* rows, int32_t part_count, int32_t training_pair_count, float* squares,
               float* matrix, float* offsets) {
    const int64_t size = part_count * pad_row_count(rows->pair_count);
    return schedule_problems(rows->layer_count, size / 64, rows->thread_count,
                             [&](int64_t index, int thread_count) {
                                 Layer layer(*rows, index);
                                 float* mean = rows->origin + 2 * index * layer.width;
                                 squares[index] = compute_mean_difference(layer, thread_count, mean);
                                 layer.load_origin();
                                 GramBuilder(layer, part_count, training_pair_count,
                                             matrix + index * size * size, offsets + index * size)
                                     .build(thread_count);
                             });
}
