// SIMD vectors of W floats, as compiler vector extensions. They compile to SSE, NEON, AVX2 or AVX-512.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

// A kernel and its lambdas are inlined into one entry point per instruction set, and so compiled for that
// set. GCC's `flatten` inlines recursively, but not through `always_inline`. Clang's is not recursive.
#ifdef __clang__
#define INLINED __attribute__((always_inline))
#else
#define INLINED
#endif
#define INLINE inline INLINED
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx512f,avx2,fma,f16c")))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int kAlignment = 16;  // floats per AVX-512 vector; padded sizes are multiples of this

constexpr int round_up(int count, int multiple) { return (count + multiple - 1) / multiple * multiple; }
constexpr int pad_row_count(int pair_count) { return round_up(pair_count, kAlignment); }

struct alignas(64) CacheLine {
    float values[kAlignment];
};

// A zero-initialized array of floats, aligned to a cache line.
class Buffer {
public:
    explicit Buffer(size_t count) : lines_((count + kAlignment - 1) / kAlignment) {}
    float* data() { return reinterpret_cast<float*>(lines_.data()); }
    const float* data() const { return reinterpret_cast<const float*>(lines_.data()); }

private:
    std::vector<CacheLine> lines_;
};

template <typename T, int W>
struct VectorOf {
    typedef T type __attribute__((vector_size(sizeof(T) * W)));
};

template <typename T, int W>
using Vector = typename VectorOf<T, W>::type;
template <int W>
using Floats = Vector<float, W>;
using Float4 = Floats<4>;

template <int W>
struct Lanes {
    using Floats = Vector<float, W>;
    using Ints = Vector<int32_t, W>;
    static constexpr int kCount = W;

    static INLINE Floats load(const float* source) {
        Floats x;
        std::memcpy(&x, source, sizeof x);
        return x;
    }

    static INLINE void store(float* destination, const Floats& x) { std::memcpy(destination, &x, sizeof x); }

    static INLINE Float4 fold_to_4(const Floats& x) {
        Float4 quads[W / 4];
        std::memcpy(quads, &x, sizeof x);
        for (int i = 1; i < W / 4; ++i) quads[0] += quads[i];
        return quads[0];
    }

    static INLINE float sum(const Floats& x) {
        const Float4 q = fold_to_4(x);
        return (q[0] + q[2]) + (q[1] + q[3]);
    }

    // Returns the horizontal sum of each of four vectors, by a transposition.
    static INLINE Float4 sum_each(const Floats (&x)[4]) {
        const Float4 a = fold_to_4(x[0]), b = fold_to_4(x[1]), c = fold_to_4(x[2]), d = fold_to_4(x[3]);
        const Float4 ab = Float4{a[0], b[0], a[1], b[1]} + Float4{a[2], b[2], a[3], b[3]};
        const Float4 cd = Float4{c[0], d[0], c[1], d[1]} + Float4{c[2], d[2], c[3], d[3]};
        return Float4{ab[0], ab[1], cd[0], cd[1]} + Float4{ab[2], ab[3], cd[2], cd[3]};
    }

    // Transposes a W x W matrix by swapping its off-diagonal blocks of size W / 2, W / 4, ..., 1.
    template <int kBlock = W / 2>
    static INLINE void transpose(Floats (&x)[W]) {
        UNROLL for (int i = 0; i < W; ++i) if (!(i & kBlock))
            swap_blocks<kBlock>(x[i], x[i + kBlock], std::make_integer_sequence<int, W>{});
        if constexpr (kBlock > 1) transpose<kBlock / 2>(x);
    }

    template <int kBlock, int... I>
    static INLINE void swap_blocks(Floats& x, Floats& y, std::integer_sequence<int, I...>) {
        const Floats upper = shuffle<(I & kBlock ? W + I - kBlock : I)...>(x, y);
        y = shuffle<(I & kBlock ? W + I : I + kBlock)...>(x, y);
        x = upper;
    }

    template <int... I>
    static INLINE Floats shuffle(const Floats& x, const Floats& y) {
#ifdef __clang__
        return __builtin_shufflevector(x, y, I...);
#else
        return __builtin_shuffle(x, y, Ints{I...});
#endif
    }

    static INLINE Floats select(const Ints& mask, const Floats& if_true, const Floats& if_false) {
        return (Floats)((mask & (Ints)if_true) | (~mask & (Ints)if_false));
    }

    static INLINE Floats abs(const Floats& x) { return (Floats)((Ints)x & INT32_MAX); }

    // Accurate to two roundings. Clamping `z` to [-50, 50] avoids slow subnormals, also in later products.
    static INLINE Floats exp(const Floats& z) {
        const Floats limit = Floats{} + 50.0f;
        const Floats x = select(z > limit, limit, select(z < -limit, -limit, z));
        // exp(x) = 2^n exp(r). Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
        const Floats shifted = x * 1.44269504f + 12582912.0f;
        const Floats n = shifted - 12582912.0f;
        const Floats r = x - n * 0.693145752f - n * 1.42860677e-6f;
        Floats series = r * (1.0f / 5040) + 1.0f / 720;
        for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
        return (Floats)((Ints)series + ((Ints)shifted << 23));
    }

    static INLINE Floats sigmoid(const Floats& z) { return 1.0f / (1.0f + exp(-z)); }
};

// Returns the widest SIMD width that the processor supports, up to `lanes` floats.
inline int select_lane_count([[maybe_unused]] int lanes) {
#ifdef __x86_64__
    if (lanes >= 16 && __builtin_cpu_supports("avx512f")) return 16;
    if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}

template <typename Kernel>
__attribute__((flatten, noinline)) void run_4_lanes(const Kernel& kernel) {
    kernel(Lanes<4>{});
}

#ifdef __x86_64__
template <typename Kernel>
AVX2 __attribute__((flatten)) void run_8_lanes(const Kernel& kernel) {
    kernel(Lanes<8>{});
}

template <typename Kernel>
AVX512 __attribute__((flatten)) void run_16_lanes(const Kernel& kernel) {
    kernel(Lanes<16>{});
}
#endif

// Calls kernel(Lanes<lanes>{}), compiled for the instruction set of that width.
template <typename Kernel>
void dispatch_simd([[maybe_unused]] int lanes, const Kernel& kernel) {
#ifdef __x86_64__
    if (lanes == 16) return run_16_lanes(kernel);
    if (lanes == 8) return run_8_lanes(kernel);
#endif
    run_4_lanes(kernel);
}
