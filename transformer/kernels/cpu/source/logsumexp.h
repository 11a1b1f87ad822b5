// Each token's logsumexp(logits), and the gradients of their weighted sum, computed one block of logits at a time.
#pragma once

#include <cmath>
#include <vector>

#include "matrices.h"

inline void add(const float* __restrict terms, float* __restrict sums, int64_t length) {
  for (int64_t i = 0; i < length; i++) sums[i] += terms[i];
}

// Replaces a row of logits by weight · softmax(logits + bias), and returns the logsumexp. `bias` may be null.
inline float to_softmax(float* row, const float* bias, float weight, int64_t vocab, int64_t stride) {
  if (bias) add(bias, row, vocab);
  std::fill(row + vocab, row + stride, -INFINITY);
  Floats maxima = -INFINITY + Floats{}, totals = {};
  for (int64_t i = 0; i < stride; i += LANES) maxima = maximum(maxima, load<Floats>(row + i));
  const float highest = lane_maximum(maxima);
  for (int64_t i = 0; i < stride; i += LANES) {
    const Floats exponentials = exponential(load<Floats>(row + i) - highest);
    store(row + i, exponentials);
    totals += exponentials;
  }
  const float total = lane_sum(totals), scale = weight / total;
  for (int64_t i = 0; i < stride; i += LANES) store(row + i, load<Floats>(row + i) * scale);
  return highest + std::log(total);
}

// A token whose weight is 0 is skipped, and gets zeros.
struct LogSumExp {
  GemmFunction gemm;
  int64_t tokens, vocab, width;
  const float *x, *kernel, *bias, *weights;  // `bias` may be null.
  float *logsumexp, *grad_x, *grad_kernel, *grad_bias;  // `grad_kernel` is null for a frozen kernel.
  float* logits;  // Scratch space of (block, stride), where `stride` is the vocabulary padded to whole vectors.
  int64_t block, stride;

  void run(int threads) const {
    std::fill_n(logsumexp, tokens, 0);
    std::fill_n(grad_x, tokens * width, 0);
    if (bias) std::fill_n(grad_bias, vocab, 0);
    std::vector<int64_t> live;
    for (int64_t token = 0; token < tokens; token++)
      if (weights[token] != 0) live.push_back(token);
    if (grad_kernel && live.empty()) std::fill_n(grad_kernel, vocab * width, 0);
    const int64_t count = live.size(), blocks = (count + block - 1) / block;
    for (int64_t index = 0; index < blocks; index++) {
      const int64_t first = count * index / blocks, stop = count * (index + 1) / blocks;
      add_block(&live[first], stop - first, index > 0, threads);
    }
  }

  void add_block(const int64_t* live, int64_t count, bool accumulate, int threads) const {
    std::vector<float> gathered(count * width);
    for (int64_t i = 0; i < count; i++) std::copy_n(x + live[i] * width, width, &gathered[i * width]);
    const Lines rows{gathered.data(), count, width, width, false}, table{kernel, vocab, width, width, false};
    gemm(rows, table, {logits, stride}, threads);
    parallel_for(parts_for(threads, count, vocab), count, [&](int, int64_t first, int64_t stop) {
      for (int64_t i = first; i < stop; i++)
        logsumexp[live[i]] = to_softmax(logits + i * stride, bias, weights[live[i]], vocab, stride);
    });
    const Lines grad_logits{logits, count, vocab, stride, false};
    if (grad_kernel) gemm(grad_logits.transposed(), rows.transposed(), {grad_kernel, width, accumulate}, threads);
    gemm(grad_logits, table.transposed(), {gathered.data(), width}, threads);
    for (int64_t i = 0; i < count; i++) {
      std::copy_n(&gathered[i * width], width, grad_x + live[i] * width);
      if (bias) add(logits + i * stride, grad_bias, vocab);
    }
  }
};
