// The backward pass of RowAttention. It recomputes each query's weights, so no attention matrix is stored.
#pragma once

#include "attention.h"

struct AttentionGradients {
  RowAttention attention;
  const float* grad_out;
  float *grad_queries, *grad_keys, *grad_values;
  // Each group of rows sums its own gradient of the bias, so that no sum's order depends on the threads.
  int64_t row_groups;
  float* grad_bias;  // (row groups, queries, keys, heads padded to a multiple of 8), if there is a bias.

  void run(int threads) const {
    const int64_t rows = attention.rows, width = attention.heads.width();
    const int64_t pairs = attention.query_count * attention.key_count;
    const int64_t bias_size = attention.bias ? pairs * 8 * attention.heads.groups() : 0;
    const int parts = parts_for(threads, row_groups, 32 * attention.query_count * width);
    parallel_for(parts, row_groups, [&](int, int64_t first, int64_t stop) {
      VisibleKeys seen(attention.heads);
      PerHead grad_scores;
      for (int64_t row_group = first; row_group < stop; row_group++) {
        std::fill_n(grad_bias + row_group * bias_size, bias_size, 0);
        for (int64_t row = rows * row_group / row_groups; row < rows * (row_group + 1) / row_groups; row++) {
          for (float* sums : {grad_keys, grad_values})
            std::fill_n(sums + row * attention.key_count * width, attention.key_count * width, 0);
          for (int64_t query = row * attention.query_count; query < (row + 1) * attention.query_count; query++)
            add_query(query, seen, grad_scores, grad_bias + row_group * bias_size);
        }
      }
    });
  }

  void add_query(int64_t query, VisibleKeys& seen, PerHead& grad_scores, float* grad_bias_part) const {
    const int64_t offset = query * attention.heads.width(), start = attention.row_start(query);
    attention.softmax(query, true, seen);
    seen.dots<float>(grad_out + offset, attention.values + start, nullptr, grad_scores);
    softmax_backward(seen, grad_scores.data(), attention.bias ? grad_bias_part + attention.bias_start(query) : nullptr);
    seen.weighted_sum(grad_scores, attention.keys + start, grad_queries + offset);
    add_to_entries(seen, grad_scores, attention.queries + offset, grad_keys + start);
    add_to_entries(seen, seen.weights, grad_out + offset, grad_values + start);
  }

  // Turns the gradient of the weights into that of the unscaled scores, and adds to that of any bias.
  static void softmax_backward(const VisibleKeys& seen, float* gradients, float* grad_bias) {
    for (int64_t group = 0; group < seen.stride; group += 8) {
      Eight mean = {};
      for (size_t i = 0, at = group; i < seen.entries.size(); i++, at += seen.stride)
        mean += load_eight(&seen.weights[at]) * load_eight(gradients + at);
      for (size_t i = 0, at = group; i < seen.entries.size(); i++, at += seen.stride) {
        const Eight grad_score = load_eight(&seen.weights[at]) * (load_eight(gradients + at) - mean);
        store(gradients + at, grad_score * seen.heads.scale);
        if (!grad_bias) continue;
        float* sums = grad_bias + seen.entries[i] * seen.stride + group;
        store(sums, load_eight(sums) + grad_score);
      }
    }
  }

  // The transpose of `weighted_sum`: for each head, adds coefficient · `vector` to each entry.
  static void add_to_entries(const VisibleKeys& seen, const PerHead& coefficients, const float* vector, float* stored) {
    const int64_t depth = seen.heads.depth;
    for (int64_t head = 0; head < seen.heads.count; head++) {
      int64_t offset = head * depth;
      for (; offset + 32 <= (head + 1) * depth; offset += 32)
        add_vectors<Floats, 32 / LANES>(seen, coefficients.data() + head, vector + offset, stored + offset);
      for (; offset < (head + 1) * depth; offset += 8)
        add_vectors<Eight, 1>(seen, coefficients.data() + head, vector + offset, stored + offset);
    }
  }

  template <class Vector, int COUNT>
  static void add_vectors(const VisibleKeys& seen, const float* coefficients, const float* vector, float* stored) {
    const int64_t width = seen.heads.width(), stride = seen.stride, lanes = sizeof(Vector) / 4;
    Vector parts[COUNT];
    for (int v = 0; v < COUNT; v++) parts[v] = load<Vector>(vector + v * lanes);
    for (const int64_t entry : seen.entries) {
      float* sums = stored + entry * width;
      const float coefficient = *std::exchange(coefficients, coefficients + stride);
      for (int v = 0; v < COUNT; v++) store(sums + v * lanes, load<Vector>(sums + v * lanes) + coefficient * parts[v]);
    }
  }
};
