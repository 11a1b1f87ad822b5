// An entry is one position's keys, or its values, for all the heads. It holds floats, or else bytes and then a
// scale for each head: attention's time goes on reading its entries.
#pragma once

#include <algorithm>
#include <type_traits>

#include "vectors.h"

struct Heads {
  int64_t count, depth;  // The depth is a multiple of 8.
  float scale;           // Of the scores.

  int64_t width() const { return count * depth; }
  int64_t groups() const { return (count + 7) / 8; }
};

template <class Number>
constexpr bool IS_SCALED = std::is_same_v<Number, int8_t>;

template <class Number>
int64_t entry_size(const Heads& heads) {
  return heads.width() + (IS_SCALED<Number> ? sizeof(Eight) * heads.groups() : 0);
}

template <class Vector, class Number>
Vector scales_of(const Heads& heads, const Number* entry, int64_t first_head) {
  return load<Vector>((const float*)(entry + heads.width()) + first_head);
}

inline void write_entry(const Heads& heads, const float* numbers, float* entry) {
  std::copy_n(numbers, heads.width(), entry);
}

inline void write_entry(const Heads& heads, const float* __restrict numbers, int8_t* __restrict entry) {
  const int64_t depth = heads.depth;
  for (int64_t head = 0; head < heads.count; head++) {
    const float* own = numbers + head * depth;
    int32_t largest = 0;  // Sizes are ordered as their bits are, with NaN highest.
    for (int64_t d = 0; d < depth; d++) largest = std::max(largest, bits_as<int32_t>(own[d]) & INT32_MAX);
    const float scale = std::max(bits_as<float>(largest), 1e-30f) / 127, inverse = 1 / scale;
    for (int64_t d = 0; d < depth; d++) entry[head * depth + d] = bits_as<int32_t>(own[d] * inverse + ROUNDER);
    store(entry + heads.width() + 4 * head, scale);
  }
}

// Writes runs of `length` entries to a cache of `size`, each from its own place on. One past the end is dropped.
template <class Number>
void store_entries(const Heads& heads, const float* runs, const int32_t* places, int64_t count, int64_t length,
                   Number* cache, int64_t size) {
  for (int64_t run = 0; run < count; run++) {
    if (places[run] < 0 || places[run] + length > size) continue;
    for (int64_t i = 0; i < length; i++)
      write_entry(heads, runs + (run * length + i) * heads.width(), cache + (places[run] + i) * entry_size<Number>(heads));
  }
}
