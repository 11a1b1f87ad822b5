// softmax(QKᵀ) V for one query, over only the keys that it can see. A head's depth is a multiple of 8.
#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "team.h"
#include "vectors.h"

struct Heads {
  int64_t count, depth;
  float scale;  // Of the scores.

  int64_t width() const { return count * depth; }
};

// The entries that a query sees. An entry is one position's keys, or its values, for all the heads.
class Sight {
 public:
  explicit Sight(Heads heads) : heads(heads) {}

  std::vector<int64_t> entries;
  std::vector<float> weights;  // For each head, a row of `padded()`.

  int64_t padded() const { return (entries.size() + 7) / 8 * 8; }

  // Sets `weights`, with bias(head, entry) added to each score. Any `values` are fetched, ready for `mix`.
  template <class Number, class Bias>
  void weigh(const float* query, const Number* keys, const Number* values, Bias bias) {
    dots(query, keys, values, weights);
    for (int64_t head = 0; head < heads.count; head++) {
      float* scores = weights.data() + head * padded();
      for (size_t i = 0; i < entries.size(); i++) scores[i] = scores[i] * heads.scale + bias(head, entries[i]);
      std::fill(scores + entries.size(), scores + padded(), -INFINITY);
    }
    for (int64_t head = 0; head < heads.count; head++) softmax(weights.data() + head * padded());
  }

  // For each head and entry, the product of the head's part of `vector` and of the entry.
  template <class Number>
  void dots(const float* vector, const Number* stored, const Number* fetched, std::vector<float>& found) const {
    found.resize(heads.count * padded());
    for (size_t first = 0; first < entries.size(); first += 8) {
      int64_t starts[8];
      for (size_t i = 0; i < 8; i++) starts[i] = entries[std::min(first + i, entries.size() - 1)] * heads.width();
      for (int64_t head = 0, place = 0; head < heads.count; head++) {
        Eight sums[8] = {};
        for (const int64_t stop = place + heads.depth; place < stop; place += 8) {
          if (fetched && place * sizeof(Number) % 64 == 0)
            for (int64_t start : starts) __builtin_prefetch(fetched + start + place, 0, 2);
#pragma GCC unroll 8
          for (int i = 0; i < 8; i++) sums[i] += load_eight(vector + place) * load_eight(stored + starts[i] + place);
        }
        store(found.data() + head * padded() + first, sums_of(sums));
      }
    }
  }

  // For each head, the sum of its part of each entry times that entry's share.
  template <class Number>
  void mix(const std::vector<float>& shares, const Number* stored, float* out) const {
    for (int64_t head = 0; head < heads.count; head++) {
      const float* own = shares.data() + head * padded();
      int64_t place = head * heads.depth;
      const int64_t stop = place + heads.depth;
      for (; place + 64 <= stop; place += 64) mix_vectors<8>(own, stored + place, out + place);
      for (; place + 32 <= stop; place += 32) mix_vectors<4>(own, stored + place, out + place);
      for (; place < stop; place += 8) mix_vectors<1>(own, stored + place, out + place);
    }
  }

 private:
  Heads heads;

  void softmax(float* scores) const {
    Eight highest = -INFINITY + Eight{}, total = {};
    for (int64_t i = 0; i < padded(); i += 8) highest = larger(highest, load_eight(scores + i));
    const float shift = lane_maximum(highest);
    for (int64_t i = 0; i < padded(); i += 8) {
      const Eight exponentials = exponential(load_eight(scores + i) - shift);
      store(scores + i, exponentials);
      total += exponentials;
    }
    const float inverse = 1 / lane_sum(total);
    for (int64_t i = 0; i < padded(); i += 8) store(scores + i, load_eight(scores + i) * inverse);
  }

  template <int VECTORS, class Number>
  void mix_vectors(const float* shares, const Number* stored, float* out) const {
    Eight sums[VECTORS] = {};
    for (size_t i = 0; i < entries.size(); i++) {
      const Number* entry = stored + entries[i] * heads.width();
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) sums[v] += shares[i] * load_eight(entry + 8 * v);
    }
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; v++) store(out + 8 * v, sums[v]);
  }
};

// Attention over the pages of decoding's cache. A query that isn't live, or sees nothing, gets zeros.
struct PagedAttention {
  Heads heads;
  int64_t slots, beams, pages, entries;
  const float* queries;   // (slots, beams, width)
  const bool* live;       // (slots, beams)
  const int32_t* owner;   // (pages)
  const bool* visible;    // (pages, views, entries)
  int64_t views;          // One for each beam, or one for all.
  const float* bias;      // (heads, pages, entries), or null.
  float* out;

  template <class Number>
  void run(const Number* keys, const Number* values, int threads) const {
    std::vector<int32_t> first_page(slots, -1), next_page(pages);
    for (int32_t page = pages - 1; page >= 0; page--)
      if (owner[page] >= 0 && owner[page] < slots) next_page[page] = std::exchange(first_page[owner[page]], page);
    const auto bias_of = [this](int64_t head, int64_t entry) { return bias ? bias[head * pages * entries + entry] : 0; };
    in_parts(parts_for(threads, slots, 8 * beams * heads.width()), slots, [&](int, int64_t first, int64_t stop) {
      Sight sight(heads);
      for (int64_t row = first * beams; row < stop * beams; row++) {
        sight.entries.clear();
        for (int32_t page = live[row] ? first_page[row / beams] : -1; page >= 0; page = next_page[page]) {
          const bool* seen = visible + (page * views + row % beams % views) * entries;
          for (int64_t entry = 0; entry < entries; entry++)
            if (seen[entry]) sight.entries.push_back(page * entries + entry);
        }
        // The first beam has brought most of what the others see.
        sight.weigh(queries + row * heads.width(), keys, row % beams ? nullptr : values, bias_of);
        sight.mix(sight.weights, values, out + row * heads.width());
      }
    });
  }
};

// Attention over whole rows. Each of their sentences costs the square of its own length, not the row's.
struct RowAttention {
  Heads heads;
  int64_t rows, query_count, key_count;
  const float* queries;         // (rows, queries, width)
  const float *keys, *values;   // (rows, keys, width)
  const bool* visible;          // (rows, queries, keys)
  const float* bias;            // (heads, queries, keys), or null.

  void run(const bool* live, float* out, int threads) const {
    const int64_t count = rows * query_count;
    in_parts(parts_for(threads, count, 8 * heads.width()), count, [&](int, int64_t first, int64_t stop) {
      Sight sight(heads);
      for (int64_t query = first; query < stop; query++) {
        weigh(query, live[query], sight);
        sight.mix(sight.weights, values + row_start(query), out + query * heads.width());
      }
    });
  }

  int64_t row_start(int64_t query) const { return query / query_count * key_count * heads.width(); }

  int64_t bias_place(int64_t head, int64_t query, int64_t key) const {
    return (head * query_count + query % query_count) * key_count + key;
  }

  void weigh(int64_t query, bool is_live, Sight& sight) const {
    sight.entries.clear();
    for (int64_t key = 0; is_live && key < key_count; key++)
      if (visible[query * key_count + key]) sight.entries.push_back(key);
    const int64_t first = bias_place(0, query, 0), stride = query_count * key_count;
    const auto bias_of = [&](int64_t head, int64_t key) { return bias ? bias[first + head * stride + key] : 0; };
    sight.weigh<float>(queries + query * heads.width(), keys + row_start(query), nullptr, bias_of);
  }
};

inline void narrow(float number, float& to) { to = number; }

// To the nearest, with ties to even. A NaN whose lowest bits are set must not carry into another number.
inline void narrow(float number, BFloat16& to) {
  const uint32_t bits = bits_as<uint32_t>(number);
  to.bits = number != number ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Writes runs of `length` numbers at the given entries of a cache. One past its end is dropped.
template <class Number>
void store_entries(const float* runs, const int32_t* entries, int64_t count, int64_t length, int64_t width,
                   Number* cache, int64_t size) {
  for (int64_t run = 0; run < count; run++) {
    const int64_t start = entries[run] * width;
    if (start < 0 || start + length > size) continue;
    for (int64_t i = 0; i < length; i++) narrow(runs[run * length + i], cache[start + i]);
  }
}
