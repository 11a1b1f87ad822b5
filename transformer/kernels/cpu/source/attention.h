// softmax(QKᵀ) V for one query, over only the keys that it can see.
#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "entries.h"
#include "team.h"

// A number for each head, for each entry. Eight heads are a vector, so a softmax needs no sums across lanes.
using PerHead = std::vector<float>;

// The cache entries that one query can see, and its attention weights over them.
class VisibleKeys {
 public:
  explicit VisibleKeys(Heads heads) : heads(heads), stride(8 * heads.groups()) {
    for (int64_t head = 0; head < heads.count; head++) stored_head.push_back(head * heads.stored / heads.count);
  }

  const Heads heads;
  const int64_t stride;  // Floats per entry in a PerHead.
  std::vector<int64_t> entries;
  PerHead weights;

  // Sets `weights`. `bias` is null, or a PerHead of all the entries. `values`, if not null, are prefetched.
  template <class Number>
  void softmax(const float* query, const Number* keys, const Number* values, const float* bias) {
    dots(query, keys, values, weights);
    for (int64_t group = 0; group < stride; group += 8) {
      float* scores = weights.data() + group;
      Eight highest = -INFINITY + Eight{}, total = {};
      for (size_t i = 0; i < entries.size(); i++) {
        Eight score = load_eight(scores + i * stride) * heads.scale;
        if (bias) score += load_eight(bias + entries[i] * stride + group);
        store(scores + i * stride, score);
        highest = maximum(highest, score);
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

  // For each entry and head, computes the dot product of that head's parts of `vector` and of the entry.
  template <class Number>
  void dots(const float* vector, const Number* stored, const Number* prefetch, PerHead& found) const {
    found.resize(entries.size() * stride);
    with_depth([&](auto lanes, auto depth) {
      using Vector = decltype(lanes);
      const int64_t size = entry_size<Number>(heads);
      for (size_t i = 0; i < entries.size(); i++) {
        const Number* entry = stored + entries[i] * size;
        for (int64_t first = 0; first < heads.count; first += 8) {
          Eight sums[8] = {};
#pragma GCC unroll 8
          for (int head = 0; head < 8; head++) {
            if (first + head >= heads.count) break;
            const int64_t start = (first + head) * depth, shared = stored_head[first + head];
            for (int64_t d = 0; prefetch && d < depth; d += 64 / sizeof(Number))
              __builtin_prefetch(prefetch + entries[i] * size + shared * depth + d, 0, 2);
            Vector sum = {};
            for (int64_t d = 0; d < depth; d += sizeof(Vector) / 4)
              sum += load<Vector>(vector + start + d) * load_as_floats<Vector>(entry + shared * depth + d);
            sums[head] = fold_halves(sum);
            if (IS_SCALED<Number>) sums[head] *= scale_of(heads, entry, shared);
          }
          store(found.data() + i * stride + first, sums_of(sums));
        }
      }
    });
  }

  // For each head, sums its part of each entry times that entry's coefficient.
  template <class Number>
  void weighted_sum(const PerHead& coefficients, const Number* stored, float* out) const {
    with_depth([&](auto lanes, auto depth) {
      using Vector = decltype(lanes);
      constexpr int WIDE = sizeof(Vector) / 4, VECTORS = UNROLLED<decltype(depth)> / WIDE;
      const int64_t size = entry_size<Number>(heads);
      for (int64_t offset = 0; offset < heads.width(); offset += VECTORS * WIDE) {
        const int64_t head = offset / depth, shared = stored_head[head], start = shared * depth + offset % depth;
        Vector sums[VECTORS] = {};
        for (size_t i = 0; i < entries.size(); i++) {
          const Number* entry = stored + entries[i] * size;
          float coefficient = coefficients[i * stride + head];
          if (IS_SCALED<Number>) coefficient *= scale_of(heads, entry, shared);
#pragma GCC unroll 8
          for (int v = 0; v < VECTORS; v++) sums[v] += coefficient * load_as_floats<Vector>(entry + start + v * WIDE);
        }
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) store(out + offset + v * WIDE, sums[v]);
      }
    });
  }

 private:
  std::vector<int64_t> stored_head;  // For each query head, the head of an entry that it reads.

  // How much of a head is summed at once: all of it, if its depth is a constant.
  template <class Depth>
  static constexpr int UNROLLED = std::max<int>(Depth{}, 8);

  // The usual depths are constants, so that their loops unroll.
  template <class Work>
  void with_depth(Work work) const {
    if (heads.depth == 64) return work(Floats{}, std::integral_constant<int64_t, 64>{});
    if (heads.depth == 32) return work(Floats{}, std::integral_constant<int64_t, 32>{});
    work(Eight{}, heads.depth);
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
  const float* bias;      // (pages, entries, heads padded to a multiple of 8), or null.
  float* out;

  template <class Number>
  void run(const Number* keys, const Number* values, int threads) const {
    std::vector<int32_t> first_page(slots, -1), next_page(pages);
    for (int32_t page = pages - 1; page >= 0; page--)
      if (owner[page] >= 0 && owner[page] < slots) next_page[page] = std::exchange(first_page[owner[page]], page);
    parallel_for(parts_for(threads, slots, 8 * beams * heads.width()), slots, [&](int, int64_t first, int64_t stop) {
      VisibleKeys seen(heads);
      for (int64_t row = first * beams; row < stop * beams; row++) {
        seen.entries.clear();
        for (int32_t page = live[row] ? first_page[row / beams] : -1; page >= 0; page = next_page[page]) {
          const bool* page_mask = visible + (page * views + row % beams % views) * entries;
          for (int64_t entry = 0; entry < entries; entry++)
            if (page_mask[entry]) seen.entries.push_back(page * entries + entry);
        }
        // Only the first beam prefetches, since the others see mostly the same values.
        seen.softmax(queries + row * heads.width(), keys, row % beams ? nullptr : values, bias);
        seen.weighted_sum(seen.weights, values, out + row * heads.width());
      }
    });
  }
};

// Attention over whole rows. Each sentence in a row costs the square of its own length, not of the row's.
struct RowAttention {
  Heads heads;
  int64_t rows, query_count, key_count;
  const float* queries;         // (rows, queries, width)
  const float *keys, *values;   // (rows, keys, width)
  const bool* visible;          // (rows, queries, keys)
  const float* bias;            // (queries, keys, heads padded to a multiple of 8), or null.

  void run(const bool* live, float* out, int threads) const {
    const int64_t count = rows * query_count;
    parallel_for(parts_for(threads, count, 8 * heads.width()), count, [&](int, int64_t first, int64_t stop) {
      VisibleKeys seen(heads);
      for (int64_t query = first; query < stop; query++) {
        softmax(query, live[query], seen);
        seen.weighted_sum(seen.weights, values + row_start(query), out + query * heads.width());
      }
    });
  }

  int64_t row_start(int64_t query) const { return query / query_count * key_count * heads.width(); }

  int64_t bias_start(int64_t query) const { return query % query_count * key_count * 8 * heads.groups(); }

  void softmax(int64_t query, bool is_live, VisibleKeys& seen) const {
    seen.entries.clear();
    for (int64_t key = 0; is_live && key < key_count; key++)
      if (visible[query * key_count + key]) seen.entries.push_back(key);
    const float* query_bias = bias ? bias + bias_start(query) : nullptr;
    seen.softmax<float>(queries + query * heads.width(), keys + row_start(query), nullptr, query_bias);
  }
};
