// One layer's rows, read in place and in their own dtype, in blocks of 2W columns.
#pragma once

#include <type_traits>

#include "api.h"
#include "simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

struct Fp32 {
    static constexpr int kBytes = 4;

    template <int W>
    static INLINE void load(const char* source, Floats<W> (&destination)[2]) {
        std::memcpy(&destination[0], source, sizeof destination[0]);
        std::memcpy(&destination[1], source + sizeof destination[0], sizeof destination[1]);
    }
};

// Loads the even columns, then the odd columns: in that order, conversion takes one instruction per vector.
struct Bf16 {
    static constexpr int kBytes = 2;

    template <int W>
    static INLINE void load(const char* source, Floats<W> (&destination)[2]) {
        Vector<uint32_t, W> bits;
        std::memcpy(&bits, source, sizeof bits);
        destination[0] = (Floats<W>)(bits << 16);
        destination[1] = (Floats<W>)(bits & 0xffff0000);
    }
};

struct Fp16 {
    static constexpr int kBytes = 2;

    template <int W>
    static INLINE void load(const char* source, Floats<W> (&destination)[2]) {
        convert_to_fp32(source, destination[0]);
        convert_to_fp32(source + W * kBytes, destination[1]);
    }

    static INLINE void convert_to_fp32(const char* source, Float4& destination) {
        using Ints = Lanes<4>::Ints;
        Vector<uint16_t, 4> halves;
        std::memcpy(&halves, source, sizeof halves);
        const Ints bits = __builtin_convertvector(halves, Ints), absolute = bits & 0x7fff;
        const Ints normal = ((absolute << 13) + ((127 - 15) << 23)) | ((absolute >= 0x7c00) & 0x7f800000);
        const Float4 subnormal = __builtin_convertvector(absolute, Float4) * 0x1p-24f;
        const Float4 magnitude = Lanes<4>::select(absolute < 0x400, subnormal, (Float4)normal);
        destination = Lanes<4>::select(bits > absolute, -magnitude, magnitude);
    }

#ifdef __x86_64__
    static AVX2 void convert_to_fp32(const char* source, Floats<8>& destination) {
        destination = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
    }

    static AVX512 void convert_to_fp32(const char* source, Floats<16>& destination) {
        destination =
            _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
    }
#endif
};

// The rows that a pair is read as. Logistic descent reads its two sides; kCenteredSides subtracts the
// midpoints' origin from both.
enum class RowForm { kSides, kCenteredSides, kDifferences, kBothParts };

constexpr int get_part_count(RowForm form) { return form == RowForm::kDifferences ? 1 : 2; }

// A *packed* vector has its columns in the order in which the rows are loaded. A final partial block is
// loaded from the end of the row, and the columns that overlap the previous block are masked to zero.
class Layer {
public:
    const int pair_count, width, lanes, packed_width;

    Layer(const SteerRows& rows, int64_t index)
        : pair_count(rows.pair_count),
          width(rows.width),
          lanes(select_lane_count(rows.lanes)),
          packed_width(round_up(width, 2 * lanes)),
          rows_(rows),
          index_(index),
          origin_(2 * packed_width) {
        for (int i = 0; i < 2 * lanes; ++i) tail_mask_[get_packed_index(i)] = i >= packed_width - width;
        if (rows.origin) load_origin();
    }

    void load_origin() {
        for (int part = 0; part < 2; ++part)
            pack_vector(rows_.origin + (2 * index_ + part) * width, origin_.data() + part * packed_width);
    }

    const float* get_origin() const { return origin_.data(); }

    void pack_vector(const float* vector, float* packed) const {
        for_each_column([&](int column, int position) { packed[position] = vector[column]; });
    }

    void unpack_vector(const float* packed, float* vector) const {
        for_each_column([&](int column, int position) { vector[column] = packed[position]; });
    }

    // An out-of-range `pair` is clamped to the last pair.
    const char* get_row(int side, int pair) const {
        const SteerSide& rows = rows_.sides[side];
        return rows.values + index_ * rows.layer_stride + std::min(pair, pair_count - 1) * rows.pair_stride;
    }

    // Returns whether consecutive rows are adjacent in memory.
    bool is_contiguous(int64_t element_bytes) const {
        const int64_t length = width * element_bytes;
        return rows_.sides[0].pair_stride == length && rows_.sides[1].pair_stride == length;
    }

    // Calls kernel(lanes, element), compiled for the layer's instruction set and dtype. `StaticElement` fixes
    // the dtype at compile time.
    template <typename StaticElement = void, typename Kernel>
    void dispatch(const Kernel& kernel) const {
        const auto dispatch_element = [&](auto element) {
            dispatch_simd(lanes, [&](auto lanes) INLINED { kernel(lanes, element); });
        };
        if constexpr (!std::is_void_v<StaticElement>) dispatch_element(StaticElement{});
        else if (rows_.dtype == STEER_BF16) dispatch_element(Bf16{});
        else if (rows_.dtype == STEER_FP16) dispatch_element(Fp16{});
        else dispatch_element(Fp32{});
    }

    // Calls visit(block) for the packed positions in [begin, end).
    template <int W, typename Element, typename Visit>
    INLINE void for_each_block(int begin, int end, const Visit& visit) const {
        const int full_width = std::min(end, width / (2 * W) * (2 * W));
        const float *difference_origin = get_origin(), *midpoint_origin = get_origin() + packed_width;
        for (ptrdiff_t position = begin; position < full_width; position += 2 * W)
            visit(Block<W, Element, false>{position, position * Element::kBytes, difference_origin,
                                           midpoint_origin, tail_mask_});
        if (full_width < end)
            visit(Block<W, Element, true>{full_width, (width - 2 * W) * Element::kBytes, difference_origin,
                                          midpoint_origin, tail_mask_});
    }

private:
    template <int W, typename Element, bool kPartial>
    struct Block {
        using L = Lanes<W>;
        ptrdiff_t position, offset;  // in a packed vector, and in bytes along a row
        const float *difference_origin, *midpoint_origin, *tail_mask;

        // Fills rows[part][half of the block].
        template <RowForm kForm>
        INLINE void read(const char* positive, const char* negative, Floats<W> (&rows)[2][2]) const {
            Element::template load<W>(positive + offset, rows[0]);
            Element::template load<W>(negative + offset, rows[1]);
            for (int half = 0; half < 2; ++half) {
                Floats<W>&first = rows[0][half], &second = rows[1][half];
                if (kPartial) first *= L::load(tail_mask + half * W), second *= L::load(tail_mask + half * W);
                const Floats<W> difference = first - second,
                                midpoint_shift = L::load(midpoint_origin + position + half * W);
                if (kForm == RowForm::kCenteredSides) {
                    first -= midpoint_shift;
                    second -= midpoint_shift;
                } else if (kForm != RowForm::kSides) {
                    first = difference - L::load(difference_origin + position + half * W);
                    second = (second - midpoint_shift) + difference * 0.5f;
                }
            }
        }
    };

    int get_packed_index(int column) const {
        return rows_.dtype == STEER_BF16 ? column % 2 * lanes + column / 2 : column;
    }

    template <typename Visit>
    void for_each_column(const Visit& visit) const {
        const int block = 2 * lanes, full_width = width / block * block;
        if (rows_.dtype == STEER_BF16)
            for (int first = 0; first < full_width; first += block)
                for (int i = 0; i < lanes; ++i) {
                    visit(first + 2 * i, first + i);
                    visit(first + 2 * i + 1, first + lanes + i);
                }
        else
            for (int column = 0; column < full_width; ++column) visit(column, column);
        for (int column = full_width; column < width; ++column)
            visit(column, full_width + get_packed_index(column - (width - block)));
    }

    const SteerRows& rows_;
    const int64_t index_;
    Buffer origin_;
    float tail_mask_[2 * kAlignment];
};
