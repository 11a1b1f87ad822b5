// The backward pass of RowAttention. It weighs each query's keys again, so nothing of a row's square is kept.
#pragma once

#include "attention.h"

struct AttentionGradients {
  RowAttention attention;
  const float* by_out;
  float *by_queries, *by_keys, *by_values;
  // A batch is some rows, with a gradient of the bias to themselves. So no sum's order depends on the threads.
  int64_t batches;
  float* by_bias;  // (batches, queries, keys, heads in whole groups), if there is a bias.

  void run(int threads) const {
    const int64_t rows = attention.rows, width = attention.heads.width();
    const int64_t bias_size = attention.bias ? attention.query_count * attention.key_count * 8 * attention.heads.groups() : 0;
    const int parts = parts_for(threads, batches, 32 * attention.query_count * width);
    in_parts(parts, batches, [&](int, int64_t first, int64_t stop) {
      Sight sight(attention.heads);
      ByHead by_scores;
      for (int64_t batch = first; batch < stop; batch++) {
        std::fill_n(by_bias + batch * bias_size, bias_size, 0);
        for (int64_t row = rows * batch / batches; row < rows * (batch + 1) / batches; row++) {
          for (float* sums : {by_keys, by_values})
            std::fill_n(sums + row * attention.key_count * width, attention.key_count * width, 0);
          for (int64_t query = row * attention.query_count; query < (row + 1) * attention.query_count; query++)
            add_query(query, sight, by_scores, by_bias + batch * bias_size);
        }
      }
    });
  }

  void add_query(int64_t query, Sight& sight, ByHead& by_scores, float* by_own_bias) const {
    const int64_t place = query * attention.heads.width(), start = attention.row_start(query);
    attention.weigh(query, true, sight);
    sight.dots<float>(by_out + place, attention.values + start, nullptr, by_scores);
    through_softmax(sight, by_scores.data(), attention.bias ? by_own_bias + attention.bias_start(query) : nullptr);
    sight.mix(by_scores, attention.keys + start, by_queries + place);
    spread(sight, by_scores, attention.queries + place, by_keys + start);
    spread(sight, sight.weights, by_out + place, by_values + start);
  }

  // Turns the gradient of the weights into that of the unscaled scores, and adds to that of any bias.
  static void through_softmax(const Sight& sight, float* gradients, float* by_bias) {
    for (int64_t group = 0; group < sight.stride; group += 8) {
      Eight mean = {};
      for (size_t i = 0, at = group; i < sight.entries.size(); i++, at += sight.stride)
        mean += load_eight(&sight.weights[at]) * load_eight(gradients + at);
      for (size_t i = 0, at = group; i < sight.entries.size(); i++, at += sight.stride) {
        const Eight by_score = load_eight(&sight.weights[at]) * (load_eight(gradients + at) - mean);
        store(gradients + at, by_score * sight.heads.scale);
        if (!by_bias) continue;
        float* sums = by_bias + sight.entries[i] * sight.stride + group;
        store(sums, load_eight(sums) + by_score);
      }
    }
  }

  // The reverse of `mix`: each head's part of each entry gains its share of that part of `vector`.
  static void spread(const Sight& sight, const ByHead& shares, const float* vector, float* stored) {
    const int64_t depth = sight.heads.depth;
    for (int64_t head = 0; head < sight.heads.count; head++) {
      int64_t place = head * depth;
      for (; place + 32 <= (head + 1) * depth; place += 32)
        spread_vectors<Floats, 32 / LANES>(sight, shares.data() + head, vector + place, stored + place);
      for (; place < (head + 1) * depth; place += 8)
        spread_vectors<Eight, 1>(sight, shares.data() + head, vector + place, stored + place);
    }
  }

  template <class Vector, int COUNT>
  static void spread_vectors(const Sight& sight, const float* shares, const float* vector, float* stored) {
    const int64_t width = sight.heads.width(), stride = sight.stride, lanes = sizeof(Vector) / 4;
    Vector parts[COUNT];
    for (int v = 0; v < COUNT; v++) parts[v] = load<Vector>(vector + v * lanes);
    for (const int64_t entry : sight.entries) {
      float* sums = stored + entry * width;
      const float share = *std::exchange(shares, shares + stride);
      for (int v = 0; v < COUNT; v++) store(sums + v * lanes, load<Vector>(sums + v * lanes) + share * parts[v]);
    }
  }
};
