// The C interface. steer_kernels/backends/library.py mirrors it, and backends/base.py defines the shapes.
// Arrays are contiguous, and outputs must be zero on entry. Each function returns 0, or 1 if an allocation
// failed.
#pragma once

#include <stdint.h>

#define STEER_API extern "C" __attribute__((visibility("default"))) int

enum { STEER_FP32, STEER_BF16, STEER_FP16 };

struct SteerSide {
    const char* values;                 // [layers, pairs, width], each row contiguous
    int64_t layer_stride, pair_stride;  // in bytes
};

struct SteerRows {
    SteerSide sides[2];  // positive, negative
    float* origin;       // [layers, 2, width], or null for zero
    int32_t layer_count, pair_count;
    int32_t width;  // at least 32
    int32_t dtype;
    int32_t thread_count;
    int32_t lanes;  // the maximum SIMD width, in floats
};

struct SteerMatrices {
    const float* values;               // [layers, rows, rows], symmetric, each row contiguous
    int64_t layer_stride, row_stride;  // in floats
    int32_t layer_count, row_count, thread_count, lanes;
};

struct SteerPowerConfig {
    const float* signs;              // [splits, size]
    const uint8_t* skip_first_step;  // [layers, splits]
    int32_t split_count, step_count, center;
};

struct SteerLanczosConfig {
    const float* signs;  // [splits, size]
    const float* start;  // [layers, splits, size]
    int32_t split_count, center;
    int32_t completed_steps, step_count;  // in earlier calls, and in this call
};

struct SteerDescentConfig {
    const float* labels;       // [splits, 2, size]
    const float* logit_scale;  // [layers, splits], or null
    int32_t split_count, step_count;
    double learning_rate, decay, l2;
};

struct SteerLinear {
    const float *inputs, *weight;  // [rows, input_size] and [output_size, input_size]
    int32_t row_count, input_size;
    int32_t output_size;  // at least 12
    int32_t thread_count, lanes;
};

struct SteerNorm {
    const float *inputs, *weight;  // [rows, size] and [size]
    int32_t row_count, size, thread_count, lanes;
    double epsilon;
};

struct SteerAttention {
    const float* queries;        // [rows, key heads, group_size, key_size]
    const float *keys, *values;  // [at least rows, key heads, capacity, key_size or value_size]
    const int64_t* positions;    // [rows]: the last column that each row attends to
    int32_t row_count, key_head_count, group_size, capacity;
    int32_t key_size, value_size;  // multiples of 16
    int32_t window;                // 0 for none
    int32_t thread_count, lanes;
    double scale;
};

// The outputs of these three may be uninitialized.
STEER_API steer_linear(const SteerLinear* linear, float* outputs);
STEER_API steer_rms_norm(const SteerNorm* norm, float* outputs);
STEER_API steer_attend(const SteerAttention* attention, float* outputs);

STEER_API steer_mean(const SteerRows* rows, float* mean, float* squares);
STEER_API steer_norms(const SteerRows* rows, int32_t part_count, float* squares);
STEER_API steer_project(const SteerRows* rows, int32_t part_count, int32_t split_count, const float* vectors,
                        float* products);
STEER_API steer_combine(const SteerRows* rows, int32_t part_count, int32_t split_count,
                        const float* coefficients, float* vectors);
STEER_API steer_scatter(const SteerRows* rows, int32_t split_count, const float* mask, const float* vectors,
                        float* products, float* images);
STEER_API steer_descend_rows(const SteerRows* rows, const SteerDescentConfig* descent, float* coefficients);

// `basis` [layers, splits, completed_steps + step_count + 1, width] holds the vectors of earlier calls.
STEER_API steer_lanczos(const SteerRows* rows, const SteerLanczosConfig* config, float* basis, float* images,
                        float* entries);

// Writes the mean difference into the origin's first part. `matrix` may be uninitialized.
STEER_API steer_gram(const SteerRows* rows, int32_t part_count, int32_t training_pair_count, float* squares,
                     float* matrix, float* offsets);

// `coefficients` holds the initial values on entry.
STEER_API steer_power(const SteerMatrices* matrices, const SteerPowerConfig* power, float* coefficients);
STEER_API steer_descend(const SteerMatrices* matrices, const SteerDescentConfig* descent,
                        float* coefficients);
