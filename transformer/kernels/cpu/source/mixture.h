// The best tokens by the sum of several softmaxes. A row stays in the cache for all the passes that it needs.
#pragma once

#include "candidates.h"
#include "logsumexp.h"

// mixture_top_k, in kernels/cpu/decoding.py, is the specification.
struct Mixture {
  std::vector<const float*> logits, biases;  // One of each for every softmax. A bias may be null.
  const bool* live;
  int64_t rows, vocab, count;
  TokenLists excluded;

  int32_t* tokens;
  float *logsumexp, *rest;

  void run(int threads) const {
    std::fill_n(tokens, rows * count, NO_TOKEN);
    std::fill_n(logsumexp, logits.size() * rows, 0);
    std::fill_n(rest, rows, 0);
    const int64_t stride = (vocab + LANES - 1) / LANES * LANES;
    parallel_for(parts_for(threads, rows, vocab * logits.size()), rows, [&](int, int64_t first, int64_t stop) {
      std::vector<float> sums(stride), terms(stride);
      std::vector<Longs> best((count + RANKS - 1) / RANKS);
      for (int64_t row = first; row < stop; row++) {
        if (!live[row]) continue;
        for (size_t index = 0; index < logits.size(); index++) {
          float* into = index ? terms.data() : sums.data();
          std::copy_n(logits[index] + row * vocab, vocab, into);
          logsumexp[index * rows + row] = to_softmax(into, biases[index], 1, vocab, stride);
          if (index) add(into, sums.data(), vocab);
        }
        std::fill(best.begin(), best.end(), rank_of(NOT_A_CHOICE, 0) + Longs{});
        write_best(row, sums, (Rank*)best.data());
      }
    });
  }

 private:
  static constexpr float NOT_A_CHOICE = -1;

  void write_best(int64_t row, std::vector<float>& sums, Rank* best) const {
    std::fill(sums.begin() + vocab, sums.end(), NOT_A_CHOICE);
    for (const int32_t* token = excluded.of(row); token < excluded.of(row + 1); token++)
      if (*token >= 0 && *token < vocab) sums[*token] = NOT_A_CHOICE;
    Floats totals = {};
    for (size_t first = 0; first < sums.size(); first += LANES) {
      const Floats each = load<Floats>(&sums[first]);
      totals += maximum(each, Floats{});
      for (unsigned above = lanes_above(each, logit_of(best[count - 1])); above; above &= above - 1) {
        const int32_t token = first + __builtin_ctz(above);
        insert(rank_of(std::isnan(sums[token]) ? INFINITY : sums[token], token), best, count);
      }
    }
    rest[row] = lane_sum(totals);
    for (int64_t i = 0; i < count && logit_of(best[i]) >= 0; i++) tokens[row * count + i] = token_of(best[i]);
  }
};
