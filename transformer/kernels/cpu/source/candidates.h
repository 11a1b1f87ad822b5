// The output layer for a search. It stores no logits: each row keeps its best few, and a running normaliser.
#pragma once

#include <cmath>

#include "product.h"

constexpr int32_t NO_TOKEN = -1;
// 8-bit logits may be a little out of order, so this many more are kept. All are then scored again in float32.
constexpr int SPARE_CANDIDATES = 7;
// A logit this far below the best adds nothing to a float32 sum.
constexpr float NEGLIGIBLE = 20;

// A logit and its token as one number, which is larger for the better choice. Ties go to the lowest id.
using Rank = int64_t;

// Turns a float's bits into an integer of the same order, and back.
inline int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
inline Rank rank_of(float logit, int32_t token) {
  return Rank{ordered(bits_as<int32_t>(logit + 0.f))} << 32 | (INT32_MAX - token);
}
inline float logit_of(Rank rank) { return bits_as<float>(ordered(rank >> 32)); }
inline int32_t token_of(Rank rank) { return INT32_MAX - int32_t(rank); }

constexpr int RANKS = sizeof(Longs) / sizeof(Rank);  // In a vector. A list has room for whole vectors.

// Into a list that is best first, whose last drops out. It has no branch for the processor to mispredict.
inline void insert(Rank rank, Rank* list, int64_t length) {
  const Longs ranks = rank + Longs{};
  Longs before = ranks;
  for (int64_t place = 0; place < length; place += RANKS) {
    const Longs held = load<Longs>(list + place), above = moved_up(before, held);
    store(list + place, larger(held, above < ranks ? above : ranks));
    before = held;
  }
}

// Σ exp(logit), as total · exp(highest).
struct Mass {
  float highest = -INFINITY, total = 0;

  void add(float logit, float times = 1) {
    if (logit > highest) total *= std::exp(highest - logit), highest = logit;
    if (logit != -INFINITY) total += times * std::exp(logit - highest);
  }
  float logarithm() const { return highest + std::log(std::max(total, 0.f)); }
};

// What one row has seen of some panels.
struct Leaders {
  Floats exponentials = {};  // Of logit - highest.
  float highest = -INFINITY, to_beat = -INFINITY;
  Rank* best;

  void see(const Outputs& logits, int32_t first_token, int64_t kept) {
    Floats tops = logits[0], all = logits[0];
    for (int v = 1; v < PANEL_VECTORS; v++) tops = larger(tops, logits[v]), all += logits[v];
    if (lanes_above(tops, to_beat)) admit(logits, first_token, kept);
    if (!lanes_above(tops, highest - NEGLIGIBLE) && !lanes_above(all, INFINITY)) return;  // The second finds NaN.
    Floats sum = exponentials;
    for (const Floats& each : logits) sum += exponential(each - highest);
    exponentials = sum;
  }

  void admit(const Outputs& logits, int32_t first_token, int64_t kept) {
    uint64_t above = 0;
    for (int v = 0; v < PANEL_VECTORS; v++) above |= uint64_t{lanes_above(logits[v], to_beat)} << v * LANES;
    for (; above; above &= above - 1) {
      const float logit = ((const float*)logits)[__builtin_ctzll(above)];
      if (logit == logit) insert(rank_of(logit, first_token + __builtin_ctzll(above)), best, kept);
    }
    to_beat = logit_of(best[kept - 1]);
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

// Row by row, a list of tokens that may hold NO_TOKEN.
struct TokenLists {
  const int32_t* tokens;
  int64_t length;

  const int32_t* of(int64_t row) const { return tokens + row * length; }
};

// Prediction.candidates, in kernels/prediction.py, is its specification.
struct OutputLayer {
  Weights weights;  // Of table - mean.
  const float *table, *mean;
  const float* bias;  // With -inf in the last panel's unused places.
  int64_t vocab, width;

  const float* x;
  const bool* live;
  int64_t rows, count;
  TokenLists banned, named;

  int32_t* tokens;  // `count` for each row.
  float* logits;    // Theirs, and then those of the named tokens.
  float* normalisers;  // For each row: over all the tokens, and over those that are neither banned nor named.

  template <class Word>
  void run(int threads) const {
    std::fill_n(tokens, rows * count, 0);
    std::fill_n(logits, rows * (count + named.length), -INFINITY);
    std::fill_n(normalisers, 2 * rows, 0);
    const auto& input = Rows<Word>::of(x, live, rows, width, weights);
    const size_t places = input.rows.size(), kept = count + (input.IS_FLOAT ? 0 : SPARE_CANDIDATES);
    const std::vector<uint64_t> listed = listed_tokens(input.rows);
    const int parts = parts_for(threads, weights.panels, input.panel_cycles());
    std::vector<Leaders> leaders(parts * places);
    const size_t vectors = (kept + RANKS - 1) / RANKS;
    std::vector<Longs> lists(leaders.size() * vectors, rank_of(-INFINITY, 0) + Longs{});
    for (size_t each = 0; each < leaders.size(); each++) leaders[each].best = (Rank*)&lists[each * vectors];
    in_parts(parts, weights.panels, [&](int part, int64_t first, int64_t stop) {
      input.multiply(first, stop, [&](size_t place, int64_t panel, Outputs& found) {
        for (int v = 0; v < PANEL_VECTORS; v++) found[v] += load<Floats>(bias + panel * PANEL + v * LANES);
        for (uint64_t bits = listed[panel * places + place]; bits; bits &= bits - 1)
          ((float*)found)[__builtin_ctzll(bits)] = -INFINITY;
        leaders[part * places + place].see(found, panel * PANEL, kept);
      });
    });
    for (size_t place = 0; place < places; place++) {
      const int64_t row = input.rows[place].number;
      const Mass unlisted = choose(row, &leaders[place], parts, places, kept);
      add_listed(row, unlisted);
    }
  }

 private:
  float exact_logit(int64_t row, int32_t token) const {
    return dot(x + row * width, table + token * width, width) + bias[token];
  }

  bool is_token(int32_t token) const { return token >= 0 && token < vocab; }

  // For each panel and live row, a bit for each token that is banned or named.
  template <class Row>
  std::vector<uint64_t> listed_tokens(const std::vector<Row>& live_rows) const {
    std::vector<uint64_t> bits(weights.panels * live_rows.size());
    for (size_t place = 0; place < live_rows.size(); place++)
      for (const TokenLists& lists : {banned, named})
        for (int64_t i = 0; i < lists.length; i++)
          if (const int32_t token = lists.of(live_rows[place].number)[i]; is_token(token))
            bits[token / PANEL * live_rows.size() + place] |= uint64_t{1} << token % PANEL;
    return bits;
  }

  // Writes the row's best tokens. Returns the mass of all that aren't listed.
  Mass choose(int64_t row, const Leaders* leaders, int parts, size_t stride, size_t kept) const {
    Mass rough;
    Rank* best = leaders->best;
    for (int part = 0; part < parts; part++) {
      const Leaders& each = leaders[part * stride];
      const float total = lane_sum(each.exponentials);
      rough.add(std::isnan(total) ? NAN : each.highest, total);
      for (size_t place = 0; part && place < kept; place++) insert(each.best[place], best, kept);
    }
    // The exact logits take the places of the rough ones.
    Mass mass;
    size_t found = 0;
    for (; found < kept && logit_of(best[found]) > -INFINITY; found++) {
      const int32_t token = token_of(best[found]);
      const float logit = exact_logit(row, token);
      rough.add(logit_of(best[found]), -1);
      mass.add(logit);
      best[found] = rank_of(logit, token);
    }
    mass.add(rough.logarithm() + dot(x + row * width, mean, width));
    std::sort(best, best + found, std::greater{});
    for (size_t place = 0; place < std::min<size_t>(count, found); place++) {
      tokens[row * count + place] = token_of(best[place]);
      logits[row * (count + named.length) + place] = logit_of(best[place]);
    }
    // The search must meet the NaN, and not take the row for one whose tokens are all banned.
    if (std::isnan(mass.total)) std::fill_n(logits + row * (count + named.length), count, NAN);
    return mass;
  }

  void add_listed(int64_t row, Mass mass) const {
    normalisers[2 * row + 1] = mass.logarithm();
    std::vector<int32_t> counted;
    std::copy_if(banned.of(row), banned.of(row + 1), std::back_inserter(counted), [&](int32_t t) { return is_token(t); });
    std::sort(counted.begin(), counted.end());
    counted.erase(std::unique(counted.begin(), counted.end()), counted.end());
    for (int32_t token : counted) mass.add(exact_logit(row, token));
    for (int64_t i = 0; i < named.length; i++) {
      const int32_t token = named.of(row)[i];
      if (!is_token(token) || std::binary_search(counted.begin(), counted.end(), token)) continue;
      const float logit = logits[row * (count + named.length) + count + i] = exact_logit(row, token);
      if (std::find(named.of(row), named.of(row) + i, token) == named.of(row) + i) mass.add(logit);
    }
    normalisers[2 * row] = mass.logarithm();
  }
};
