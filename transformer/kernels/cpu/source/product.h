// xW for the live rows of x, in float32 or in 8 bits.
//
// The weights come in panels of PANEL outputs. For each word of inputs, a panel holds one word for each output.
// A tile is a few rows times one panel, and its sums stay in registers.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "team.h"
#include "vectors.h"

constexpr int PANEL = LANES * PANEL_VECTORS;
static_assert(PANEL == PANEL_IN_PYTHON, "CXXFLAGS must not choose the instruction set");
using Outputs = Floats[PANEL_VECTORS];

// products.py describes the scales. Only 8-bit weights use them.
struct Weights {
  const char* values;
  int64_t panels, words;
  const float *input_scale, *output_scale;
  const int32_t* totals;

  const char* panel(int64_t index) const { return values + index * words * 4 * PANEL; }
};

// The live rows of an input, as words. `Word` is float, or int32_t for four bytes.
template <class Word>
class Rows {
 public:
  static constexpr bool IS_FLOAT = std::is_same_v<Word, float>;
  using Sums = std::conditional_t<IS_FLOAT, Floats, Ints>;

  struct Row {
    int64_t number;
    const Word* words;
    float scale;     // An input is scale · (byte - offset).
    int32_t offset;
    int32_t first_used, stop_used;  // Its part of `used`.
    int32_t first_outlier, stop_outlier;
  };
  std::vector<Row> rows;

  // Each thread keeps one, since allocating its memory for each call would take a twentieth of the time.
  // It is on the heap, or each use of a member would look the thread's storage up again.
  static const Rows& of(const float* x, const bool* live, int64_t count, int64_t inputs, const Weights& weights) {
    static thread_local const auto own = std::make_unique<Rows>();
    own->take(x, live, count, inputs, weights);
    return *own;
  }

  // About what one panel costs: for few rows, that is reading it.
  int64_t panel_cycles() const { return rows.empty() ? 0 : weights.words * PANEL / 16 * (rows.size() + 6); }

  // Calls finish(place in `rows`, panel, outputs) for each row and each of these panels.
  template <class Finish>
  void multiply(int64_t first_panel, int64_t stop_panel, Finish finish) const {
    for (int64_t panel = first_panel; panel < stop_panel; panel++) {
      for (size_t first = 0; first < rows.size(); first += TILE_ROWS) {
        const int count = std::min<size_t>(TILE_ROWS, rows.size() - first);
        // Each of a panel's first tiles fetches a share of the next one from memory.
        const int64_t share = std::min<int64_t>(first / TILE_ROWS, PANEL / 16 - 1);
        const char* ahead = weights.panel(panel + 1) + share * weights.words * 64;
        Sums sums[TILE_ROWS][PANEL_VECTORS];
        if (is_sparse) {
          for (int row = 0; row < count; row++) sparse_row(first + row, panel, sums[row]);
        } else {
          dense_tile<TILE_ROWS>(count, &rows[first], weights.panel(panel), ahead, sums);
        }
        for (int row = 0; row < count; row++) {
          Outputs outputs;
          rescale(rows[first + row], panel, sums[row], outputs);
          finish(first + row, panel, outputs);
        }
      }
    }
  }

 private:
  static constexpr double MOST_USED = 0.4;  // Skipping pays up to this share of the words.
  Weights weights;
  static constexpr int INPUTS_FOR_AN_OUTLIER = 64, WIDE_ROW = 1024;  // Narrower rows gained nothing.
  std::vector<float> scratch;
  std::vector<Word> rounded;
  std::vector<std::pair<int32_t, float>> outliers;  // Each input's place and value, row after row.
  std::vector<int32_t> used;  // The places of the words that aren't zero, row after row.
  bool is_sparse;

  void take(const float* x, const bool* live, int64_t count, int64_t inputs, const Weights& new_weights) {
    weights = new_weights;
    rows.clear(), used.clear(), outliers.clear();
    if (!IS_FLOAT) scratch.resize(inputs);
    if (!IS_FLOAT && rounded.size() < count * weights.words) rounded.resize(count * weights.words);
    for (int64_t number = 0; number < count; number++) {
      if (!live[number]) continue;
      Row row{number, (const Word*)(x + number * inputs), 1};
      if (!IS_FLOAT) round(x + number * inputs, inputs, rounded.data() + rows.size() * weights.words, row);
      rows.push_back(row);
    }
    is_sparse = list_used_words();
  }

  void round(const float* __restrict x, int64_t inputs, Word* words, Row& row) {
    float* balanced = scratch.data();
    const float* scale = weights.input_scale;
    // Sizes are ordered as their bits are, with NaN highest, so a NaN spoils the row as it should.
    int32_t largest = 0, signs = 0;
    for (int64_t i = 0; i < inputs; i++) {
      const int32_t bits = bits_as<int32_t>(balanced[i] = x[i] * scale[i]);
      largest = std::max(largest, bits & INT32_MAX), signs |= bits;
    }
    // What comes from a ReLU needs no sign, and gains a bit.
    row.offset = signs < 0 ? 128 : 0;
    row.first_outlier = outliers.size();
    const float range = row.offset ? set_outliers_aside(inputs, bits_as<float>(largest)) : bits_as<float>(largest);
    row.stop_outlier = outliers.size();
    row.scale = std::max(range, 1e-30f) / (255 - row.offset);
    for (int32_t each = row.first_outlier; each < row.stop_outlier; each++) outliers[each].second /= row.scale;
    row.words = words;
    const float inverse = 1 / row.scale, shift = ROUNDER + row.offset;
    words[weights.words - 1] = 0;
    uint8_t* __restrict bytes = (uint8_t*)words;
    for (int64_t i = 0; i < inputs; i++) bytes[i] = bits_as<int32_t>(balanced[i] * inverse + shift);
  }

  // A few huge inputs, as gated networks have, would leave the others hardly any bits. They stay floats instead.
  // Returns a bound on the inputs that are left.
  float set_outliers_aside(int64_t inputs, float largest) {
    const auto count_above = [&, numbers = scratch.data()](float bound) {
      int32_t count = 0;
      for (int64_t i = 0; i < inputs; i++) count += std::abs(numbers[i]) > bound;
      return count;
    };
    const int64_t most = inputs / INPUTS_FOR_AN_OUTLIER;
    float bound = largest / 4;  // A smaller gain isn't worth its time.
    if (inputs < WIDE_ROW || !(bound > 0) || count_above(bound) > most) return largest;
    while (bound > largest / 1024 && count_above(bound / 2) <= most) bound /= 2;
    for (int32_t first = 0; first < inputs; first += LANES) {
      const Floats some = load_first(&scratch[first], inputs - first);
      for (unsigned lanes = lanes_above(larger(some, -some), bound); lanes; lanes &= lanes - 1) {
        const int32_t input = first + __builtin_ctz(lanes);
        outliers.push_back({input, std::exchange(scratch[input], 0)});
      }
    }
    return bound;
  }

  // After a ReLU, most words may be zero. Returns whether so few are used that it pays to skip the others.
  bool list_used_words() {
    const int64_t words = weights.words;
    if (rows.empty() || rows[0].offset) return false;
    for (size_t place = 0; place < rows.size(); place++) {
      Row& row = rows[place];
      row.first_used = used.size();
      int64_t word = 0;
      for (; word + LANES <= words; word += LANES)
        for (unsigned lanes = lanes_not_zero(load<Ints>(row.words + word)); lanes; lanes &= lanes - 1)
          used.push_back(word + __builtin_ctz(lanes));
      for (; word < words; word++) used.push_back(word);
      row.stop_used = used.size();
      if (row.offset || used.size() > MOST_USED * (place + 1.25) * words) return false;
    }
    return true;
  }

  // Never inlined: within a caller that calls other functions, GCC keeps the sums in memory, at half the speed.
  template <int COUNT>
  [[gnu::noinline]] void dense_tile(int count, const Row* tile, const char* panel, const char* ahead,
                                    Sums (*out)[PANEL_VECTORS]) const {
    if constexpr (COUNT > 1)
      if (count < COUNT) return dense_tile<COUNT - 1>(count, tile, panel, ahead, out);
    Sums sums[COUNT][PANEL_VECTORS] = {};
    const auto add = [&](int64_t word) __attribute__((always_inline)) {
      if (COUNT == TILE_ROWS) __builtin_prefetch(ahead + 64 * word, 0, 2);
      Sums panel_words[PANEL_VECTORS];
      for (int v = 0; v < PANEL_VECTORS; v++) panel_words[v] = load<Sums>(panel + 4 * (word * PANEL + v * LANES));
#pragma GCC unroll 8
      for (int row = 0; row < COUNT; row++)
#pragma GCC unroll 4
        for (int v = 0; v < PANEL_VECTORS; v++) multiply_add(sums[row][v], tile[row].words[word], panel_words[v]);
    };
    // A few rows wait for memory, which gives more when it is read in several places at once. Floats keep one order.
    constexpr int PLACES = COUNT < TILE_ROWS && !IS_FLOAT ? 8 : 1;
    const int64_t words = weights.words, run = words / PLACES;
    for (int64_t word = 0; word < run; word++)
#pragma GCC unroll 1
      for (int place = 0; place < PLACES; place++) add(place * run + word);
    for (int64_t word = PLACES * run; word < words; word++) add(word);
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++)
#pragma GCC unroll 4
      for (int v = 0; v < PANEL_VECTORS; v++) out[row][v] = sums[row][v];
  }

  [[gnu::noinline]] void sparse_row(size_t place, int64_t panel, Sums* out) const {
    const Row& row = rows[place];
    const char* values = weights.panel(panel);
    // Many rows need most of the next panel, and fetch it as they go. A few need only their own words of it.
    const int64_t fetched = rows.size() < 4 * TILE_ROWS ? 0 : weights.words * 4 * PANEL / (used.size() + 1) + 1;
    Sums sums[PANEL_VECTORS] = {};
    for (int32_t entry = row.first_used; entry < row.stop_used; entry++) {
      __builtin_prefetch(weights.panel(panel + 1) + entry * fetched, 0, 2);
      const int64_t word = used[entry];
#pragma GCC unroll 4
      for (int v = 0; v < PANEL_VECTORS; v++)
        multiply_add(sums[v], row.words[word], load<Sums>(values + 4 * (word * PANEL + v * LANES)));
    }
#pragma GCC unroll 4
    for (int v = 0; v < PANEL_VECTORS; v++) out[v] = sums[v];
  }

  void rescale(const Row& row, int64_t panel, const Sums* sums, Outputs& outputs) const {
    if constexpr (IS_FLOAT) {
      std::copy_n(sums, PANEL_VECTORS, outputs);
    } else {
      for (int v = 0; v < PANEL_VECTORS; v++) {
        const Ints whole = sums[v] - (row.offset ? 128 * load<Ints>(weights.totals + panel * PANEL + v * LANES) : Ints{});
        outputs[v] = __builtin_convertvector(whole, Floats);
      }
      for (int32_t each = row.first_outlier; each < row.stop_outlier; each++) {
        const auto [input, value] = outliers[each];
        for (int v = 0; v < PANEL_VECTORS; v++) {
          const Ints words = load<Ints>(weights.panel(panel) + 4 * (input / 4 * PANEL + v * LANES));
          outputs[v] += value * __builtin_convertvector(words << (24 - input % 4 * 8) >> 24, Floats);
        }
      }
      for (int v = 0; v < PANEL_VECTORS; v++) {
        outputs[v] *= row.scale * load<Floats>(weights.output_scale + panel * PANEL + v * LANES);
        // If only some of these products were fused with a later sum, equal weights would give unequal logits.
        asm("" : "+v"(outputs[v]));
      }
    }
  }
};

// A row that isn't live gets zeros.
template <class Word>
void product(const float* x, const bool* live, int64_t count, int64_t inputs, const Weights& weights, float* y,
             int64_t outputs, int threads) {
  // More rows at once would push each other out of the cache.
  const int64_t block = std::max<int64_t>(65536 / weights.words / TILE_ROWS, 8) * TILE_ROWS;
  for (int64_t first_row = 0; first_row < count; first_row += block) {
    const int64_t taken = std::min(block, count - first_row);
    const auto& rows = Rows<Word>::of(x + first_row * inputs, live + first_row, taken, inputs, weights);
    const auto write = [&](size_t place, int64_t panel, const Outputs& found) {
      float* to = y + (first_row + rows.rows[place].number) * outputs + panel * PANEL;
      if ((panel + 1) * PANEL > outputs) return (void)std::memcpy(to, found, 4 * (outputs - panel * PANEL));
      for (int v = 0; v < PANEL_VECTORS; v++) store(to + v * LANES, found[v]);
      for (int place = PANEL; place < 2 * PANEL; place += 16) __builtin_prefetch(to + place, 1, 2);
    };
    in_parts(parts_for(threads, weights.panels, rows.panel_cycles()), weights.panels,
             [&](int, int64_t first, int64_t stop) { rows.multiply(first, stop, write); });
  }
  for (int64_t row = 0; row < count; row++)
    if (!live[row]) std::fill_n(y + row * outputs, outputs, 0);
}
