// An entry is one position's keys, or its values, for all the heads. It holds floats, or int8 values followed by a
// scale for each head. int8 is faster because attention spends most of its time reading entries.
#pragma once

#include <algorithm>
#include <type_traits>

#include "vectors.h"

struct Heads {
  int64_t count, depth;  // The depth is a multiple of 8.
  float scale;           // Multiplies the scores.
  int64_t stored = count;  // An entry has this many heads. If they are fewer, consecutive query heads share one.

  int64_t width() const { return count * depth; }
  int64_t groups() const { return (count + 7) / 8; }
};

template <class Number>
constexpr bool IS_SCALED = std::is_same_v<Number, int8_t>;

template <class Number>
int64_t entry_size(const Heads& heads) {
  return heads.stored * (heads.depth + (IS_SCALED<Number> ? sizeof(float) : 0));
}

template <class Number>
float scale_of(const Heads& heads, const Number* entry, int64_t stored_head) {
  return load<float>(entry + heads.stored * heads.depth + sizeof(float) * stored_head);
}

inline void write_entry(const Heads& heads, const float* numbers, float* entry) {
  std::copy_n(numbers, heads.width(), entry);
}

inline void write_entry(const Heads& heads, const float* numbers, int8_t* entry) {
  for (int64_t head = 0; head < heads.count; head++) {
    const int64_t start = head * heads.depth;
    store(entry + heads.width() + 4 * head, quantize_to_int8(numbers + start, heads.depth, entry + start));
  }
}

// Writes runs of `length` entries to a cache of `size`, each from its start. A run out of range is dropped.
template <class Number>
void store_entries(const Heads& heads, const float* runs, const int32_t* starts, int64_t count, int64_t length,
                   Number* cache, int64_t size) {
  for (int64_t run = 0; run < count; run++) {
    if (starts[run] < 0 || starts[run] + length > size) continue;
    for (int64_t i = 0; i < length; i++)
      write_entry(heads, runs + (run * length + i) * heads.width(),
                  cache + (starts[run] + i) * entry_size<Number>(heads));
  }
}
