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
  int64_t groups() const { return (count + 7) / 8; }
};

// A number for each head, for each entry. Eight heads are a vector, so a softmax needs no sums across lanes.
using ByHead = std::vector<float>;

// The entries that a query sees. An entry is one position's keys, or its values, for all the heads.
class Sight {
 public:
  explicit Sight(Heads heads) : heads(heads), stride(8 * heads.groups()) {}

  const Heads heads;
  const int64_t stride;  // Of a ByHead.
  std::vector<int64_t> entries;
  ByHead weights;

  // Sets `weights`. `bias` is null, or like a ByHead of all the entries. Any `values` are fetched, ready for `mix`.
  template <class Number>
  void weigh(const float* query, const Number* keys, const Number* values, const float* bias) {
    dots(query, keys, values, weights);
    for (int64_t group = 0; group < stride; group += 8) {
      float* scores = weights.data() + group;
      Eight highest = -INFINITY + Eight{}, total = {};
      for (size_t i = 0; i < entries.size(); i++) {
        Eight score = load_eight(scores + i * stride) * heads.scale;
        if (bias) score += load_eight(bias + entries[i] * stride + group);
        store(scores + i * stride, score);
        highest = larger(highest, score);
      }
      for (size_t i = 0; i < entries.size(); i++) {
        const Eight exponentials = exponential(load_eight(scores + i * stride) - highest);
        store(scores + i * stride, exponentials);
        total += exponentials;
      }
      const Eight inverse = 1 / total;
      for (size_t i = 0; i < entries.size(); i++) store(scores + i * stride, load_eight(scores + i * stride) * inverse);
    }
  }

  // For each entry and head, the product of the head's part of `vector` and of the entry.
  template <class Number>
  void dots(const float* vector, const Number* stored, const Number* fetched, ByHead& found) const {
    found.resize(entries.size() * stride);
    for (size_t i = 0; i < entries.size(); i++) {
      const int64_t start = entries[i] * heads.width();
      for (int64_t first = 0; first < heads.count; first += 8) {
        Eight sums[8] = {};
#pragma GCC unroll 8
        for (int head = 0; head < 8; head++) {
          if (first + head >= heads.count) break;
          const int64_t place = (first + head) * heads.depth;
          if (fetched)
            for (int64_t d = 0; d < heads.depth; d += 64 / sizeof(Number)) __builtin_prefetch(fetched + start + place + d, 0, 2);
          sums[head] = products(vector + place, stored + start + place);
        }
        store(found.data() + i * stride + first, sums_of(sums));
      }
    }
  }

  // For each head, the sum of its part of each entry times that entry's share.
  template <class Number>
  void mix(const ByHead& shares, const Number* stored, float* out) const {
    for (int64_t head = 0; head < heads.count; head++) {
      int64_t place = head * heads.depth;
      const int64_t stop = place + heads.depth;
      for (; place + 64 <= stop; place += 64) mix_vectors<8>(shares.data() + head, stored + place, out + place);
      for (; place + 32 <= stop; place += 32) mix_vectors<4>(shares.data() + head, stored + place, out + place);
      for (; place < stop; place += 8) mix_vectors<1>(shares.data() + head, stored + place, out + place);
    }
  }

 private:
  // Their lanes sum to one head's dot product.
  template <class Number>
  Eight products(const float* a, const Number* b) const {
    Eight sum = {};
    int64_t d = 0;
    for (; d + 32 <= heads.depth; d += 32)
#pragma GCC unroll 4
      for (int64_t v = d; v < d + 32; v += 8) sum += load_eight(a + v) * load_eight(b + v);
    for (; d < heads.depth; d += 8) sum += load_eight(a + d) * load_eight(b + d);
    return sum;
  }

  template <int VECTORS, class Number>
  void mix_vectors(const float* shares, const Number* stored, float* out) const {
    Eight sums[VECTORS] = {};
    for (size_t i = 0; i < entries.size(); i++) {
      const Number* entry = stored + entries[i] * heads.width();
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) sums[v] += shares[i * stride] * load_eight(entry + 8 * v);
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
  const float* bias;      // (pages, entries, heads in whole groups), or null.
  float* out;

  template <class Number>
  void run(const Number* keys, const Number* values, int threads) const {
    std::vector<int32_t> first_page(slots, -1), next_page(pages);
    for (int32_t page = pages - 1; page >= 0; page--)
      if (owner[page] >= 0 && owner[page] < slots) next_page[page] = std::exchange(first_page[owner[page]], page);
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
        sight.weigh(queries + row * heads.width(), keys, row % beams ? nullptr : values, bias);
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
  const float* bias;            // (queries, keys, heads in whole groups), or null.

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

  int64_t bias_start(int64_t query) const { return query % query_count * key_count * 8 * heads.groups(); }

  void weigh(int64_t query, bool is_live, Sight& sight) const {
    sight.entries.clear();
    for (int64_t key = 0; is_live && key < key_count; key++)
      if (visible[query * key_count + key]) sight.entries.push_back(key);
    const float* own_bias = bias ? bias + bias_start(query) : nullptr;
    sight.weigh<float>(queries + query * heads.width(), keys + row_start(query), nullptr, own_bias);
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
