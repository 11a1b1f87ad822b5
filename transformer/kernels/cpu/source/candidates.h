// The output layer for a search. It stores no logits: each row keeps its best few, and a running logsumexp.
#pragma once

#include <cmath>

#include "matmul.h"

constexpr int32_t NO_TOKEN = -1;
// int8 logits may be slightly out of order, so this many extra candidates are kept. All are rescored in float32.
constexpr int SPARE_CANDIDATES = 7;
// A logit this far below the best adds nothing to a float32 sum.
constexpr float NEGLIGIBLE = 20;

// A logit and its token as one number, which is larger for the better choice. Ties go to the lowest id.
using Rank = int64_t;

// Turns a float's bits into an integer of the same order, and back.
inline int32_t flip_negative(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
inline Rank rank_of(float logit, int32_t token) {
  return Rank{flip_negative(bits_as<int32_t>(logit + 0.f))} << 32 | (INT32_MAX - token);
}
inline float logit_of(Rank rank) { return bits_as<float>(flip_negative(rank >> 32)); }
inline int32_t token_of(Rank rank) { return INT32_MAX - int32_t(rank); }

constexpr int RANKS = sizeof(Longs) / sizeof(Rank);  // Ranks per vector. A list is padded to whole vectors.

// Inserts into a list that is sorted best first, and drops its last element. It has no branch to mispredict.
inline void insert(Rank rank, Rank* list, int64_t length) {
  const Longs ranks = rank + Longs{};
  Longs before = ranks;
  for (int64_t index = 0; index < length; index += RANKS) {
    const Longs current = load<Longs>(list + index), above = shift_in(before, current);
    store(list + index, maximum(current, above < ranks ? above : ranks));
    before = current;
  }
}

// Σ exp(logit), as total · exp(highest).
struct RunningLogSumExp {
  float highest = -INFINITY, total = 0;

  void add(float logit, float times = 1) {
    if (logit > highest) total *= std::exp(highest - logit), highest = logit;
    if (logit != -INFINITY) total += times * std::exp(logit - highest);
  }
  float logarithm() const { return highest + std::log(std::max(total, 0.f)); }
};

// One row's best tokens and sum of exponentials, over the panels that one thread has seen.
struct RunningTopK {
  Floats exponentials = {};  // Each lane sums exp(logit - highest).
  float highest = -INFINITY, threshold = -INFINITY;
  Rank* best;

  void update(const Outputs& logits, int32_t first_token, int64_t capacity) {
    Floats tops = logits[0], all = logits[0];
    for (int v = 1; v < PANEL_VECTORS; v++) tops = maximum(tops, logits[v]), all += logits[v];
    if (lanes_above(tops, threshold)) admit(logits, first_token, capacity);
    if (!lanes_above(tops, highest - NEGLIGIBLE) && !lanes_above(all, INFINITY)) return;  // The second test finds NaN.
    Floats sum = exponentials;
    for (const Floats& each : logits) sum += exponential(each - highest);
    exponentials = sum;
  }

  void admit(const Outputs& logits, int32_t first_token, int64_t capacity) {
    uint64_t above = 0;
    for (int v = 0; v < PANEL_VECTORS; v++) above |= uint64_t{lanes_above(logits[v], threshold)} << v * LANES;
    for (; above; above &= above - 1) {
      const float logit = ((const float*)logits)[__builtin_ctzll(above)];
      if (logit == logit) insert(rank_of(logit, first_token + __builtin_ctzll(above)), best, capacity);
    }
    threshold = logit_of(best[capacity - 1]);
    if (logit_of(best[0]) == highest) return;
    exponentials *= exponential(highest - logit_of(best[0]) + Floats{});
    highest = logit_of(best[0]);
  }
};

inline float dot(const float* a, const float* b, int64_t length) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + LANES <= length; i += LANES) sums += load<Floats>(a + i) * load<Floats>(b + i);
  float sum = lane_sum(sums);
  for (; i < length; i++) sum += a[i] * b[i];
  return sum;
}

// A list of tokens for each row, padded with NO_TOKEN.
struct TokenLists {
  const int32_t* tokens;
  int64_t length;

  const int32_t* of(int64_t row) const { return tokens + row * length; }
};

// Prediction.candidates, in kernels/logits.py, is the specification.
struct OutputLayer {
  Weights weights;  // table - mean, packed.
  const float *table, *mean;
  const float* bias;  // Padded with -inf to whole panels.
  int64_t vocab, width;

  const float* x;
  const bool* live;
  int64_t rows, count;
  TokenLists banned, requested;

  int32_t* tokens;  // `count` for each row.
  float* logits;    // The logits of those tokens, and then of the requested ones.
  float* logsumexp;  // For each row: over all the tokens, and over those that are neither banned nor requested.

  template <class Word>
  void run(int threads) const {
    std::fill_n(tokens, rows * count, 0);
    std::fill_n(logits, rows * (count + requested.length), -INFINITY);
    std::fill_n(logsumexp, 2 * rows, 0);
    const auto& input = Rows<Word>::of(x, live, rows, width, weights);
    const size_t live_count = input.rows.size(), capacity = count + (input.IS_FLOAT ? 0 : SPARE_CANDIDATES);
    const std::vector<uint64_t> listed = listed_tokens(input.rows);
    const int parts = parts_for(threads, weights.panels, input.panel_cycles());
    std::vector<RunningTopK> top_k(parts * live_count);
    const size_t vectors = (capacity + RANKS - 1) / RANKS;
    std::vector<Longs> lists(top_k.size() * vectors, rank_of(-INFINITY, 0) + Longs{});
    for (size_t each = 0; each < top_k.size(); each++) top_k[each].best = (Rank*)&lists[each * vectors];
    parallel_for(parts, weights.panels, [&](int part, int64_t first, int64_t stop) {
      input.multiply(first, stop, [&](size_t index, int64_t panel, Outputs& found) {
        for (int v = 0; v < PANEL_VECTORS; v++) found[v] += load<Floats>(bias + panel * PANEL + v * LANES);
        for (uint64_t bits = listed[panel * live_count + index]; bits; bits &= bits - 1)
          ((float*)found)[__builtin_ctzll(bits)] = -INFINITY;
        top_k[part * live_count + index].update(found, panel * PANEL, capacity);
      });
    });
    for (size_t index = 0; index < live_count; index++) {
      const int64_t row = input.rows[index].source_row;
      const RunningLogSumExp unlisted = write_best(row, &top_k[index], parts, live_count, capacity);
      add_listed(row, unlisted);
    }
  }

 private:
  float exact_logit(int64_t row, int32_t token) const {
    return dot(x + row * width, table + token * width, width) + bias[token];
  }

  bool is_token(int32_t token) const { return token >= 0 && token < vocab; }

  // For each panel and live row, a bit for each token that is banned or requested.
  template <class Row>
  std::vector<uint64_t> listed_tokens(const std::vector<Row>& live_rows) const {
    std::vector<uint64_t> bits(weights.panels * live_rows.size());
    for (size_t index = 0; index < live_rows.size(); index++)
      for (const TokenLists& lists : {banned, requested})
        for (int64_t i = 0; i < lists.length; i++)
          if (const int32_t token = lists.of(live_rows[index].source_row)[i]; is_token(token))
            bits[token / PANEL * live_rows.size() + index] |= uint64_t{1} << token % PANEL;
    return bits;
  }

  // Writes the row's best tokens. Returns the logsumexp of all the tokens that aren't listed.
  RunningLogSumExp write_best(int64_t row, const RunningTopK* top_k, int parts, size_t stride, size_t capacity) const {
    RunningLogSumExp approximate;
    Rank* best = top_k->best;
    for (int part = 0; part < parts; part++) {
      const RunningTopK& each = top_k[part * stride];
      const float total = lane_sum(each.exponentials);
      approximate.add(std::isnan(total) ? NAN : each.highest, total);
      for (size_t index = 0; part && index < capacity; index++) insert(each.best[index], best, capacity);
    }
    // The exact logits replace the approximate ones.
    RunningLogSumExp mass;
    size_t found = 0;
    for (; found < capacity && logit_of(best[found]) > -INFINITY; found++) {
      const int32_t token = token_of(best[found]);
      const float logit = exact_logit(row, token);
      approximate.add(logit_of(best[found]), -1);
      mass.add(logit);
      best[found] = rank_of(logit, token);
    }
    mass.add(approximate.logarithm() + dot(x + row * width, mean, width));
    std::sort(best, best + found, std::greater{});
    for (size_t index = 0; index < std::min<size_t>(count, found); index++) {
      tokens[row * count + index] = token_of(best[index]);
      logits[row * (count + requested.length) + index] = logit_of(best[index]);
    }
    // The search must see the NaN, or it would mistake this row for one whose tokens are all banned.
    if (std::isnan(mass.total)) std::fill_n(logits + row * (count + requested.length), count, NAN);
    return mass;
  }

  void add_listed(int64_t row, RunningLogSumExp mass) const {
    logsumexp[2 * row + 1] = mass.logarithm();
    std::vector<int32_t> counted;
    std::copy_if(banned.of(row), banned.of(row + 1), std::back_inserter(counted),
                 [&](int32_t t) { return is_token(t); });
    std::sort(counted.begin(), counted.end());
    counted.erase(std::unique(counted.begin(), counted.end()), counted.end());
    for (int32_t token : counted) mass.add(exact_logit(row, token));
    for (int64_t i = 0; i < requested.length; i++) {
      const int32_t token = requested.of(row)[i];
      if (!is_token(token) || std::binary_search(counted.begin(), counted.end(), token)) continue;
      const float logit = logits[row * (count + requested.length) + count + i] = exact_logit(row, token);
      if (std::find(requested.of(row), requested.of(row) + i, token) == requested.of(row) + i) mass.add(logit);
    }
    logsumexp[2 * row] = mass.logarithm();
  }
};
