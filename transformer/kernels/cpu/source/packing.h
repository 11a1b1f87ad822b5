// Packs a kernel into the panels that matmul.h reads. This runs at every start-up, so it is native too.
#pragma once

#include <cmath>

#include "matmul.h"

// Packs `kernel - mean`, which is (outputs, inputs). The caller zeroes the scales, the totals and the last panel.
struct Packing {
  const float *kernel, *mean;
  int64_t outputs, inputs;
  int32_t* values;
  float *input_scale, *output_scale;
  int32_t* totals;

  void as_floats() const {
    for (int64_t first = 0; first < outputs; first += PANEL)
      write_panel(first, (const int32_t*)kernel + first * inputs, inputs);
  }

  void as_bytes() const {
    balance();
    const int64_t words = (inputs + 3) / 4;
    std::vector<float> inverse(inputs), balanced((inputs + 15) / 16 * 16);
    std::vector<int32_t> panel(PANEL * words);
    for (int64_t i = 0; i < inputs; i++) inverse[i] = 1 / input_scale[i];
    for (int64_t first = 0; first < outputs; first += PANEL) {
      for (int64_t output = first; output < std::min(first + PANEL, outputs); output++) {
        for (int64_t i = 0; i < inputs; i++) balanced[i] = (kernel[output * inputs + i] - mean[i]) * inverse[i];
        int8_t* bytes = (int8_t*)&panel[(output - first) * words];
        output_scale[output] = quantize_to_int8(balanced.data(), inputs, bytes, least_scale(balanced));
        int32_t total = 0;
        for (int64_t i = 0; i < inputs; i++) total += bytes[i];
        totals[output] = total;
      }
      write_panel(first, panel.data(), words);
    }
  }

 private:
  // A 16-bit sum takes half of each of NARROW_WORDS words, times inputs of up to 255. It can't overflow if neither its
  // positive nor its negative weights add up to more than 128. Rounding adds at most a half to each of the eight.
  static float least_scale(const std::vector<float>& weights) {
    static_assert(NARROW_WORDS == 0 || NARROW_WORDS == 4);
    Eight largest = {};
    for (size_t first = 0; NARROW_WORDS && first < weights.size(); first += 16) {
      const Eight a = load_eight(&weights[first]), b = load_eight(&weights[first + 8]);
      const Eight positive = maximum(a, Eight{}) + maximum(b, Eight{});
      const Eight pairs = _mm256_hadd_ps(positive, positive - (a + b));
      largest = maximum(largest, pairs + (Eight)_mm256_permute2f128_ps(pairs, pairs, 1));
    }
    return lane_maximum(largest) / 124;
  }

  // Inputs that are always large meet small weights, so evening out the columns evens out the inputs too.
  void balance() const {
    for (int64_t output = 0; output < outputs; output++) {
      const float* row = kernel + output * inputs;
      for (int64_t i = 0; i < inputs; i++) input_scale[i] += (row[i] - mean[i]) * (row[i] - mean[i]);
    }
    for (int64_t i = 0; i < inputs; i++) input_scale[i] = std::max(std::sqrt(input_scale[i] / outputs), 1e-12f);
  }

  // Transposes the panel that begins at this output.
  void write_panel(int64_t first, const int32_t* rows, int64_t words) const {
    for (int64_t start = 0; start < words; start += 16)
      for (int64_t output = 0; output < std::min<int64_t>(PANEL, outputs - first); output++)
        for (int64_t word = start; word < std::min(start + 16, words); word++)
          values[first * words + word * PANEL + output] = rows[output * words + word];
  }
};
