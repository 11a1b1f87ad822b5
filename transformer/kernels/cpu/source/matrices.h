// Training's matmul (GEMM). Its float32 operands change at every step, so they are cast and packed as they are used.
//
// A sum's terms are added in one order, however many threads share the work.
#pragma once

#include <algorithm>
#include <vector>

#include "team.h"
#include "vectors.h"

// An operand: `count` lines of `depth` numbers. The result holds the dot product of every pair of lines.
struct Lines {
  const float* numbers;
  int64_t count, depth;
  int64_t stride;    // Between the rows of the matrix.
  bool are_columns;  // Whether the lines are the matrix's columns or its rows.

  Lines transposed() const { return {numbers, depth, count, stride, !are_columns}; }

  Lines slice(int64_t first, int64_t limit) const {
    return {numbers + first * (are_columns ? 1 : stride), std::min(limit, count - first), depth, stride, are_columns};
  }

  Lines slice_depth(int64_t first, int64_t limit) const { return transposed().slice(first, limit).transposed(); }
};

struct Sums {
  float* numbers;
  int64_t stride;
  bool accumulate = false;  // Whether the result is added to them, or replaces them.

  Sums from(int64_t row, int64_t column) const { return {numbers + row * stride + column, stride, accumulate}; }
};

constexpr int CACHE_LINE = 16;  // In floats.

// Prefetches what is to be packed next, a little at a time, so that memory reads overlap the arithmetic.
class Prefetcher {
 public:
  explicit Prefetcher(Lines lines) : matrix(lines.are_columns ? lines.transposed() : lines) {}

  void fetch_one() {
    if (matrix.count <= 0) return;
    __builtin_prefetch(matrix.numbers + offset, 0, 2);
    if ((offset += CACHE_LINE) >= matrix.depth) offset = 0, matrix.numbers += matrix.stride, matrix.count--;
  }

 private:
  Lines matrix;
  int64_t offset = 0;
};

template <class Words>
class Gemm {
 public:
  static void run(Lines left, Lines right, Sums sums, int threads) {
    // Each part packs the whole of one operand, so it is the larger that is divided.
    const bool by_rows = left.count >= right.count;
    const int64_t unit = by_rows ? LANES : COLUMNS, units = (std::max(left.count, right.count) + unit - 1) / unit;
    const int64_t cycles = unit * std::min(left.count, right.count) * left.depth / (LANES * Words::NUMBERS);
    parallel_for(parts_for(threads, units, cycles), units, [&](int, int64_t first, int64_t stop) {
      const int64_t start = first * unit, count = (stop - first) * unit;
      if (by_rows) return in_blocks(left.slice(start, count), right, sums.from(start, 0));
      in_blocks(left, right.slice(start, count), sums.from(0, start));
    });
  }

 private:
  // A tile's sums stay in registers. A strip is the lines of `left`, and a panel those of `right`, packed together.
  static constexpr int ROWS = 6, VECTORS = LANES / 4, COLUMNS = VECTORS * LANES, STRIP = 48;
  // A block of `right` stays in the L2 cache while all of `left` passes.
  static constexpr int BLOCK_WORDS = 128, BLOCK_COLUMNS = 32 * LANES, BLOCK_DEPTH = BLOCK_WORDS * Words::NUMBERS;

  static void in_blocks(Lines left, Lines right, Sums sums) {
    static thread_local std::vector<Floats> space((STRIP + BLOCK_COLUMNS) * BLOCK_WORDS / LANES);
    for (int64_t column = 0; column < right.count; column += BLOCK_COLUMNS) {
      Sums block = sums.from(0, column);
      for (int64_t first = 0; first < left.depth; first += BLOCK_DEPTH, block.accumulate = true) {
        const Lines columns = right.slice(column, BLOCK_COLUMNS).slice_depth(first, BLOCK_DEPTH);
        multiply_block(left.slice_depth(first, BLOCK_DEPTH), columns, block, (float*)space.data());
      }
    }
  }

  static void multiply_block(Lines left, Lines right, Sums sums, float* strip) {
    const int64_t words = (left.depth + Words::NUMBERS - 1) / Words::NUMBERS;
    float* panels = strip + STRIP * BLOCK_WORDS;
    for (int64_t column = 0; column < right.count; column += COLUMNS)
      pack(right.slice(column, COLUMNS), COLUMNS, panels + column * BLOCK_WORDS);
    for (int64_t first = 0; first < left.count; first += STRIP) {
      const Lines rows = left.slice(first, STRIP);
      pack(rows, STRIP, strip);
      Prefetcher prefetcher(left.slice(first + STRIP, STRIP));
      for (int64_t column = 0; column < right.count; column += COLUMNS)
        for (int64_t row = 0; row < rows.count; row += ROWS)
          tile(strip + row, panels + column * BLOCK_WORDS, words, prefetcher, sums.from(first + row, column),
               rows.count - row, right.count - column);
    }
  }

  // For each word of depth, writes one word for each of `width` lines. Missing lines are zeros.
  [[gnu::noinline]] static void pack(Lines lines, int width, float* to) {
    if (lines.are_columns) {
      for (int64_t d = 0; d < lines.depth; d += Words::NUMBERS, to += width)
        for (int line = 0; line < width; line += LANES) {
          const float* run = lines.numbers + d * lines.stride + line;
          store(to + line, Words::across(run, lines.count - line, lines.stride, lines.depth - d));
        }
      return;
    }
    for (int line = 0; line < width; line += LANES)
      for (int64_t d = 0; d < lines.depth; d += LANES * Words::NUMBERS) {
        Floats square[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
          const int64_t count = line + i < lines.count ? lines.depth - d : 0;
          square[i] = Words::along(lines.numbers + (line + i) * lines.stride + d, count);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) store(to + (d / Words::NUMBERS + i) * width + line, square[i]);
      }
  }

  [[gnu::always_inline]] static void transpose(Floats (&square)[LANES]) {
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
      Floats mixed[LANES];
#pragma GCC unroll 8
      for (int i = 0; i < LANES / 2; i++) interleave(square[i], square[i + LANES / 2], mixed[2 * i], mixed[2 * i + 1]);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
  }

  // Writes at most `rows` by `columns` of the tile's sums.
  [[gnu::noinline]] static void tile(const float* strip, const float* panel, int64_t words, Prefetcher& prefetcher,
                                     Sums sums, int64_t rows, int64_t columns) {
    if (rows >= ROWS && columns >= COLUMNS) return whole_tile(strip, panel, words, prefetcher, sums);
    float whole[ROWS][COLUMNS] = {};
    const int64_t valid_rows = std::min<int64_t>(rows, ROWS), bytes = 4 * std::min<int64_t>(columns, COLUMNS);
    for (int row = 0; sums.accumulate && row < valid_rows; row++)
      std::memcpy(whole[row], sums.from(row, 0).numbers, bytes);
    whole_tile(strip, panel, words, prefetcher, {whole[0], COLUMNS, sums.accumulate});
    for (int row = 0; row < valid_rows; row++) std::memcpy(sums.from(row, 0).numbers, whole[row], bytes);
  }

  [[gnu::noinline]] static void whole_tile(const float* strip, const float* panel, int64_t words,
                                           Prefetcher& prefetcher, Sums sums) {
    Floats found[ROWS][VECTORS] = {};
    Prefetcher local = prefetcher;  // A copy stays in registers.
    for (int64_t word = 0; word < words; word++, strip += STRIP, panel += COLUMNS) {
      // This tile's destination is prefetched first, and then the next strip.
      constexpr int RUNS = COLUMNS / CACHE_LINE;
      if (word < ROWS * RUNS) __builtin_prefetch(sums.from(word / RUNS, word % RUNS * CACHE_LINE).numbers);
      else local.fetch_one();
      Floats panel_words[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) panel_words[v] = load<Floats>(panel + v * LANES);
#pragma GCC unroll 6
      for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) Words::multiply_add(found[row][v], strip + row, panel_words[v]);
    }
    prefetcher = local;
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        float* to = sums.from(row, v * LANES).numbers;
        store(to, sums.accumulate ? load<Floats>(to) + found[row][v] : found[row][v]);
      }
  }
};

using GemmFunction = void (*)(Lines left, Lines right, Sums sums, int threads);
