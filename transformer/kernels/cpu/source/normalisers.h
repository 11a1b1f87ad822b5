// Each token's logsumexp(logits), and the gradients of their weighted sum, taken while a block's logits are at hand.
#pragma once

#include <cmath>
#include <vector>

#include "matrices.h"

// A token of no weight costs nothing, and gets zeros.
struct Normalisers {
  Multiply multiply;
  int64_t tokens, vocab, width;
  const float *x, *kernel, *bias, *weights;  // `bias` may be null.
  float *normalisers, *by_x, *by_kernel, *by_bias;  // `by_kernel` is null for a frozen kernel.
  float* logits;  // Room for (block, places), where `places` is the vocabulary and more, in whole vectors.
  int64_t block, places;

  void run(int threads) const {
    std::fill_n(normalisers, tokens, 0);
    std::fill_n(by_x, tokens * width, 0);
    if (bias) std::fill_n(by_bias, vocab, 0);
    std::vector<int64_t> live;
    for (int64_t token = 0; token < tokens; token++)
      if (weights[token] != 0) live.push_back(token);
    if (by_kernel && live.empty()) std::fill_n(by_kernel, vocab * width, 0);
    const int64_t count = live.size(), blocks = (count + block - 1) / block;
    for (int64_t index = 0; index < blocks; index++) {
      const int64_t first = count * index / blocks, stop = count * (index + 1) / blocks;
      add_block(&live[first], stop - first, index > 0, threads);
    }
  }

  void add_block(const int64_t* live, int64_t count, bool follows_another, int threads) const {
    std::vector<float> gathered(count * width);
    for (int64_t i = 0; i < count; i++) std::copy_n(x + live[i] * width, width, &gathered[i * width]);
    const Lines rows{gathered.data(), count, width, width, false}, table{kernel, vocab, width, width, false};
    multiply(rows, table, {logits, places}, threads);
    in_parts(parts_for(threads, count, vocab), count, [&](int, int64_t first, int64_t stop) {
      for (int64_t i = first; i < stop; i++) normalisers[live[i]] = to_gradient(logits + i * places, weights[live[i]]);
    });
    const Lines by_logits{logits, count, vocab, places, false};
    if (by_kernel) multiply(by_logits.transposed(), rows.transposed(), {by_kernel, width, follows_another}, threads);
    multiply(by_logits, table.transposed(), {gathered.data(), width}, threads);
    for (int64_t i = 0; i < count; i++) {
      std::copy_n(&gathered[i * width], width, by_x + live[i] * width);
      if (bias) add(logits + i * places, by_bias);
    }
  }

  // Replaces a token's logits by weight · softmax, and returns their logsumexp.
  float to_gradient(float* row, float weight) const {
    if (bias) add(bias, row);
    std::fill(row + vocab, row + places, -INFINITY);
    Floats highests = -INFINITY + Floats{}, totals = {};
    for (int64_t i = 0; i < places; i += LANES) highests = larger(highests, load<Floats>(row + i));
    const float highest = lane_maximum(highests);
    for (int64_t i = 0; i < places; i += LANES) {
      const Floats exponentials = exponential(load<Floats>(row + i) - highest);
      store(row + i, exponentials);
      totals += exponentials;
    }
    const float total = lane_sum(totals), share = weight / total;
    for (int64_t i = 0; i < places; i += LANES) store(row + i, load<Floats>(row + i) * share);
    return highest + std::log(total);
  }

  void add(const float* __restrict terms, float* __restrict sums) const {
    for (int64_t i = 0; i < vocab; i++) sums[i] += terms[i];
  }
};
