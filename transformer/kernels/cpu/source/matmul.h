// Decoding's matmul: xW for the live rows of x, in float32 or int8.
//
// A word is 32 bits: one float, or four int8 values. The weights are packed in panels of PANEL outputs. For each
// word of inputs, a panel holds one word for each output.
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

// PackedKernel, in ../decoding.py, describes the scales. Only int8 weights use them.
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
    int64_t source_row;
    const Word* words;
    float scale;     // An input is scale · (byte - zero_point).
    int32_t zero_point;
    int32_t first_nonzero, stop_nonzero;  // This row's range in `nonzero`.
    int32_t first_outlier, stop_outlier;
  };
  std::vector<Row> rows;

  // Each thread reuses one instance, since allocating its memory for each call would take 5% of the time.
  // It is on the heap, because otherwise each use of a member would look up the thread-local storage again.
  static const Rows& of(const float* x, const bool* live, int64_t count, int64_t inputs, const Weights& weights) {
    static thread_local const auto instance = std::make_unique<Rows>();
    instance->prepare(x, live, count, inputs, weights);
    return *instance;
  }

  // Estimates the cost of one panel. With few rows, most of that is reading it from memory.
  int64_t panel_cycles() const { return rows.empty() ? 0 : weights.words * PANEL / 16 * (rows.size() + 6); }

  // Calls finish(index in `rows`, panel, outputs) for each row and each of these panels.
  template <class Finish>
  void multiply(int64_t first_panel, int64_t stop_panel, Finish finish) const {
    for (int64_t panel = first_panel; panel < stop_panel; panel++) {
      for (size_t first = 0; first < rows.size(); first += TILE_ROWS) {
        const int count = std::min<size_t>(TILE_ROWS, rows.size() - first);
        // Each of a panel's first tiles prefetches a slice of the next panel.
        const int64_t slice = std::min<int64_t>(first / TILE_ROWS, PANEL / 16 - 1);
        const char* prefetch = weights.panel(panel + 1) + slice * weights.words * 64;
        Sums sums[TILE_ROWS][PANEL_VECTORS];
        if (is_sparse) {
          for (int row = 0; row < count; row++) sparse_row(first + row, panel, sums[row]);
        } else {
          dense_tile<TILE_ROWS>(count, &rows[first], weights.panel(panel), prefetch, sums);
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
  static constexpr double MAX_DENSITY = 0.4;  // The sparse path is faster up to this share of nonzero words.
  Weights weights;
  static constexpr int INPUTS_PER_OUTLIER = 64, WIDE_ROW = 1024;  // Narrower rows gained nothing.
  std::vector<float> scratch;
  std::vector<Word> quantized;
  std::vector<std::pair<int32_t, float>> outliers;  // Each outlier's index and value, row after row.
  std::vector<int32_t> nonzero;  // The indices of the nonzero words, row after row.
  bool is_sparse;

  void prepare(const float* x, const bool* live, int64_t count, int64_t inputs, const Weights& new_weights) {
    weights = new_weights;
    rows.clear(), nonzero.clear(), outliers.clear();
    if (!IS_FLOAT) scratch.resize(inputs);
    if (!IS_FLOAT && quantized.size() < count * weights.words) quantized.resize(count * weights.words);
    for (int64_t source_row = 0; source_row < count; source_row++) {
      if (!live[source_row]) continue;
      Row row{source_row, (const Word*)(x + source_row * inputs), 1};
      if (!IS_FLOAT) quantize(x + source_row * inputs, inputs, quantized.data() + rows.size() * weights.words, row);
      rows.push_back(row);
    }
    is_sparse = list_nonzero_words();
  }

  void quantize(const float* __restrict x, int64_t inputs, Word* words, Row& row) {
    float* balanced = scratch.data();
    const float* scale = weights.input_scale;
    // Absolute values are ordered as their bits are, with NaN highest, so a NaN spreads to the row as it should.
    int32_t largest = 0, signs = 0;
    for (int64_t i = 0; i < inputs; i++) {
      const int32_t bits = bits_as<int32_t>(balanced[i] = x[i] * scale[i]);
      largest = std::max(largest, bits & INT32_MAX), signs |= bits;
    }
    // A ReLU's output needs no sign, which gives it one more bit of precision.
    row.zero_point = signs < 0 ? 128 : 0;
    row.first_outlier = outliers.size();
    const float range = row.zero_point ? extract_outliers(inputs, bits_as<float>(largest)) : bits_as<float>(largest);
    row.stop_outlier = outliers.size();
    row.scale = std::max(range, 1e-30f) / (255 - row.zero_point);
    for (int32_t each = row.first_outlier; each < row.stop_outlier; each++) outliers[each].second /= row.scale;
    row.words = words;
    const float inverse = 1 / row.scale, shift = ROUNDER + row.zero_point;
    words[weights.words - 1] = 0;
    uint8_t* __restrict bytes = (uint8_t*)words;
    for (int64_t i = 0; i < inputs; i++) bytes[i] = bits_as<int32_t>(balanced[i] * inverse + shift);
  }

  // A few huge inputs, as gated networks have, would leave the others hardly any bits. They stay floats instead.
  // Returns a bound on the inputs that are left.
  float extract_outliers(int64_t inputs, float largest) {
    const auto count_above = [&, numbers = scratch.data()](float bound) {
      int32_t count = 0;
      for (int64_t i = 0; i < inputs; i++) count += std::abs(numbers[i]) > bound;
      return count;
    };
    const int64_t max_outliers = inputs / INPUTS_PER_OUTLIER;
    float bound = largest / 4;  // A smaller gain isn't worth its time.
    if (inputs < WIDE_ROW || !(bound > 0) || count_above(bound) > max_outliers) return largest;
    while (bound > largest / 1024 && count_above(bound / 2) <= max_outliers) bound /= 2;
    for (int32_t first = 0; first < inputs; first += LANES) {
      const Floats some = load_first(&scratch[first], inputs - first);
      for (unsigned lanes = lanes_above(maximum(some, -some), bound); lanes; lanes &= lanes - 1) {
        const int32_t input = first + __builtin_ctz(lanes);
        outliers.push_back({input, std::exchange(scratch[input], 0)});
      }
    }
    return bound;
  }

  // After a ReLU, most words may be zero. Returns whether there are enough zeros that it pays to skip them.
  bool list_nonzero_words() {
    const int64_t words = weights.words;
    if (rows.empty() || rows[0].zero_point) return false;
    for (size_t index = 0; index < rows.size(); index++) {
      Row& row = rows[index];
      row.first_nonzero = nonzero.size();
      int64_t word = 0;
      for (; word + LANES <= words; word += LANES)
        for (unsigned lanes = lanes_not_zero(load<Ints>(row.words + word)); lanes; lanes &= lanes - 1)
          nonzero.push_back(word + __builtin_ctz(lanes));
      for (; word < words; word++) nonzero.push_back(word);
      row.stop_nonzero = nonzero.size();
      if (row.zero_point || nonzero.size() > MAX_DENSITY * (index + 1.25) * words) return false;
    }
    return true;
  }

  // Never inlined: within a caller that calls other functions, GCC keeps the sums in memory, at half the speed.
  template <int COUNT>
  [[gnu::noinline]] void dense_tile(int count, const Row* tile, const char* panel, const char* prefetch,
                                    Sums (*out)[PANEL_VECTORS]) const {
    if constexpr (COUNT > 1)
      if (count < COUNT) return dense_tile<COUNT - 1>(count, tile, panel, prefetch, out);
    if constexpr (!IS_FLOAT && NARROW_WORDS && COUNT > 1) return narrow_tile<COUNT>(tile, panel, prefetch, out);
    Sums sums[COUNT][PANEL_VECTORS] = {};
    const auto add = [&](int64_t word) __attribute__((always_inline)) {
      if (COUNT == TILE_ROWS) __builtin_prefetch(prefetch + 64 * word, 0, 2);
      Sums panel_words[PANEL_VECTORS];
      for (int v = 0; v < PANEL_VECTORS; v++) panel_words[v] = load<Sums>(panel + 4 * (word * PANEL + v * LANES));
#pragma GCC unroll 8
      for (int row = 0; row < COUNT; row++)
#pragma GCC unroll 4
        for (int v = 0; v < PANEL_VECTORS; v++) multiply_add(sums[row][v], tile[row].words[word], panel_words[v]);
    };
    // With few rows, memory is the limit, and it is faster when read in several streams at once. Floats use one
    // stream, so that the order of their sums never changes.
    constexpr int STREAMS = COUNT < TILE_ROWS && !IS_FLOAT ? 8 : 1;
    const int64_t words = weights.words, run = words / STREAMS;
    for (int64_t word = 0; word < run; word++)
#pragma GCC unroll 1
      for (int stream = 0; stream < STREAMS; stream++) add(stream * run + word);
    for (int64_t word = STREAMS * run; word < words; word++) add(word);
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; row++)
#pragma GCC unroll 4
      for (int v = 0; v < PANEL_VECTORS; v++) out[row][v] = sums[row][v];
  }

  // The 16-bit sums fill the registers, so the 32-bit ones stay in memory.
  template <int COUNT>
  void narrow_tile(const Row* tile, const char* panel, const char* prefetch, Ints (*out)[PANEL_VECTORS]) const {
    const Word* inputs[COUNT];
    for (int row = 0; row < COUNT; row++) inputs[row] = tile[row].words, std::fill_n(out[row], PANEL_VECTORS, Ints{});
    const auto add = [&](int64_t first, auto words) __attribute__((always_inline)) {
      Shorts sums[COUNT][PANEL_VECTORS] = {};
#pragma GCC unroll 4
      for (int offset = 0; offset < words.value; offset++) {
        const int64_t word = first + offset;
        __builtin_prefetch(prefetch + 64 * word, 0, 2);
#pragma GCC unroll 8
        for (int row = 0; row < COUNT; row++)
#pragma GCC unroll 4
          for (int v = 0; v < PANEL_VECTORS; v++) {
            sums[row][v] += pair_products(inputs[row][word], load<Ints>(panel + 4 * (word * PANEL + v * LANES)));
            asm("" : "+v"(sums[row][v]));  // Otherwise GCC reorders the sum, and runs out of registers.
          }
      }
#pragma GCC unroll 8
      for (int row = 0; row < COUNT; row++)
#pragma GCC unroll 4
        for (int v = 0; v < PANEL_VECTORS; v++) out[row][v] += widen(sums[row][v]);
      asm("" ::: "memory");
    };
    int64_t word = 0;
    for (const int64_t last = weights.words - NARROW_WORDS; word <= last; word += NARROW_WORDS)
      add(word, std::integral_constant<int, NARROW_WORDS>{});
    for (; word < weights.words; word++) add(word, std::integral_constant<int, 1>{});
  }

  [[gnu::noinline]] void sparse_row(size_t index, int64_t panel, Sums* out) const {
    const Row& row = rows[index];
    const char* values = weights.panel(panel);
    // Many rows need most of the next panel, so they prefetch it as they go. A few rows need too little of it.
    const int64_t prefetch_step =
        rows.size() < 4 * TILE_ROWS ? 0 : weights.words * 4 * PANEL / (nonzero.size() + 1) + 1;
    Sums sums[PANEL_VECTORS] = {};
    for (int32_t entry = row.first_nonzero; entry < row.stop_nonzero; entry++) {
      __builtin_prefetch(weights.panel(panel + 1) + entry * prefetch_step, 0, 2);
      const int64_t word = nonzero[entry];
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
        const Ints integers =
            sums[v] - (row.zero_point ? 128 * load<Ints>(weights.totals + panel * PANEL + v * LANES) : Ints{});
        outputs[v] = __builtin_convertvector(integers, Floats);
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
        // If only some of these multiplies were fused with a later sum, equal weights would give unequal logits.
        asm("" : "+v"(outputs[v]));
      }
    }
  }
};

// A row that isn't live gets zeros.
template <class Word>
void matmul(const float* x, const bool* live, int64_t count, int64_t inputs, const Weights& weights, float* y,
             int64_t outputs, int threads) {
  // More rows at once would push each other out of the cache.
  const int64_t block = std::max<int64_t>(65536 / weights.words / TILE_ROWS, 8) * TILE_ROWS;
  for (int64_t first_row = 0; first_row < count; first_row += block) {
    const int64_t block_rows = std::min(block, count - first_row);
    const auto& rows = Rows<Word>::of(x + first_row * inputs, live + first_row, block_rows, inputs, weights);
    const auto write = [&](size_t index, int64_t panel, const Outputs& found) {
      float* to = y + (first_row + rows.rows[index].source_row) * outputs + panel * PANEL;
      if ((panel + 1) * PANEL > outputs) return (void)std::memcpy(to, found, 4 * (outputs - panel * PANEL));
      for (int v = 0; v < PANEL_VECTORS; v++) store(to + v * LANES, found[v]);
      for (int ahead = PANEL; ahead < 2 * PANEL; ahead += 16) __builtin_prefetch(to + ahead, 1, 2);
    };
    parallel_for(parts_for(threads, weights.panels, rows.panel_cycles()), weights.panels,
                 [&](int, int64_t first, int64_t stop) { rows.multiply(first, stop, write); });
  }
  for (int64_t row = 0; row < count; row++)
    if (!live[row]) std::fill_n(y + row * outputs, outputs, 0);
}
