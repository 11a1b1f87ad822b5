// SIMD helpers. Only this file differs from one instruction set to the next.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __AVX512BW__
constexpr int LANES = 16, PANEL_VECTORS = 4, TILE_ROWS = 6;  // A tile's sums fill most of the registers.
#else
constexpr int LANES = 8, PANEL_VECTORS = 2, TILE_ROWS = 5;
#endif

// Without VNNI, products of bytes are summed in 16 bits, and widening a sum costs as much as a multiplication.
// So it is done only once for this many words. packing.h scales the weights so that those sums can't overflow.
#ifdef __AVX512VNNI__
constexpr int NARROW_WORDS = 0;
#else
constexpr int NARROW_WORDS = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int64_t Longs __attribute__((vector_size(4 * LANES)));
typedef float Eight __attribute__((vector_size(32)));  // Eight floats, for attention's narrow heads.

template <class Vector>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class To, class From>
inline To bits_as(From from) {
  return load<To>(&from);
}

inline Eight load_eight(const float* from) { return load<Eight>(from); }

template <class Vector>
inline Vector load_as_floats(const float* from) {
  return load<Vector>(from);
}

template <class Vector>
inline Vector load_as_floats(const int8_t* from) {
#ifdef __AVX512BW__
  if constexpr (sizeof(Vector) == 64) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
  else
#endif
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}

// Reduces a vector to eight lanes that have the same sum.
inline Eight fold_halves(Eight vector) { return vector; }
#ifdef __AVX512BW__
inline Eight fold_halves(Floats vector) { return _mm512_castps512_ps256(vector) + _mm512_extractf32x8_ps(vector, 1); }
#endif

// A word is one float, or four bytes. Each lane gains the product of `input` and that lane's word of `weights`.
inline void multiply_add(Floats& sums, float input, Floats weights) { sums += input * weights; }

// The input's bytes are unsigned. `pair_products` sums each half of a word, and `widen` adds the two halves.
#ifdef __AVX512BW__
inline Shorts pair_products(int32_t input, Ints weights) {
  return (Shorts)_mm512_maddubs_epi16(_mm512_set1_epi32(input), (__m512i)weights);
}
inline Ints widen(Shorts sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
#else
inline Shorts pair_products(int32_t input, Ints weights) {
  return (Shorts)_mm256_maddubs_epi16(_mm256_set1_epi32(input), (__m256i)weights);
}
inline Ints widen(Shorts sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
#endif

inline void multiply_add(Ints& sums, int32_t input, Ints weights) {
#ifdef __AVX512VNNI__
  // Given the intrinsic, GCC copies every sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(input + Ints{}), "v"(weights));
#else
  sums += widen(pair_products(input, weights));
#endif
}

// Bit n is set unless lane n is at most `bound`. So it is set for NaN.
inline unsigned lanes_above(Floats values, float bound) {
#ifdef __AVX512BW__
  return _mm512_cmp_ps_mask(values, _mm512_set1_ps(bound), _CMP_NLE_UQ);
#else
  return _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_set1_ps(bound), _CMP_NLE_UQ));
#endif
}

// Bit n is set if lane n isn't zero.
inline unsigned lanes_not_zero(Ints words) {
#ifdef __AVX512BW__
  return _mm512_test_epi32_mask((__m512i)words, (__m512i)words);
#else
  return _mm256_movemask_ps((__m256)(words != 0));
#endif
}

// Lane n is the sum of the lanes of vectors[n].
inline Eight sums_of(const Eight (&vectors)[8]) {
  const auto four = [&](int first) {
    const Eight* each = vectors + first;
    return _mm256_hadd_ps(_mm256_hadd_ps(each[0], each[1]), _mm256_hadd_ps(each[2], each[3]));
  };
  const Eight low = four(0), high = four(4);
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

template <class Vector>
inline Vector maximum(Vector a, Vector b) {
  return a > b ? a : b;
}

// Shifts `vector` up by one lane, and fills the gap with the last lane of `before`.
inline Longs shift_in(Longs before, Longs vector) {
#ifdef __AVX512BW__
  return (Longs)_mm512_alignr_epi64((__m512i)vector, (__m512i)before, 7);
#else
  const __m256i middle = _mm256_permute2x128_si256((__m256i)before, (__m256i)vector, 0x21);
  return (Longs)_mm256_alignr_epi8((__m256i)vector, middle, 8);
#endif
}

// Reduces the lanes to one number, as a tree.
template <class Vector, class Combine>
inline float across_lanes(Vector vector, Combine combine) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[sizeof vector / sizeof(Four)];
  store(parts, vector);
  Four four = parts[0];
  for (unsigned part = 1; part < sizeof vector / sizeof(Four); part++) four = combine(four, parts[part]);
  four = combine(four, Four{four[2], four[3], four[0], four[1]});
  return combine(four[0], four[1]);
}

template <class Vector>
inline float lane_sum(Vector vector) {
  return across_lanes(vector, [](auto a, auto b) { return a + b; });
}

template <class Vector>
inline float lane_maximum(Vector vector) {
  return across_lanes(vector, [](auto a, auto b) { return maximum(a, b); });
}

// Adding this to a small float leaves the nearest integer in its lowest bits.
constexpr float ROUNDER = 0x1.8p23f;

// Quantizes to integers up to ±127, and returns their scale, which is at least `least`.
inline float quantize_to_int8(const float* __restrict numbers, int64_t count, int8_t* __restrict bytes,
                              float least = 0) {
  int32_t largest = 0;  // Absolute values are ordered as their bits are, with NaN highest.
  for (int64_t i = 0; i < count; i++) largest = std::max(largest, bits_as<int32_t>(numbers[i]) & INT32_MAX);
  const float scale = std::max(std::max(bits_as<float>(largest), 1e-30f) / 127, least), inverse = 1 / scale;
  for (int64_t i = 0; i < count; i++) bytes[i] = bits_as<int32_t>(numbers[i] * inverse + ROUNDER);
  return scale;
}

// e^x with a relative error below 3e-7, for x up to 88. It is 2^n e^r, where n is an integer and r is small.
template <class Vector>
inline Vector exponential(Vector x) {
  using Integers = decltype(x < x);
  const Vector rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 is split in two, to lose no bits.
  Vector series = r * (1.f / 720) + 1.f / 120;
  for (float coefficient : {1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  const Vector power = (Vector)((((Integers)rounded + 127) & 0xFF) << 23);
  return x < -87.f ? Vector{} : series * power;
}

// A masked load: it reads only the first `count` floats, and sets the other lanes to zero.
inline Floats load_first(const float* from, int64_t count) {
  if (count >= LANES) return load<Floats>(from);
  if (count <= 0) return Floats{};
#ifdef __AVX512BW__
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#else
  return _mm256_maskload_ps(from, (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
#endif
}

// Fills two vectors with the lanes of `a` and `b` in turn.
inline void interleave(Floats a, Floats b, Floats& low, Floats& high) {
#ifdef __AVX512BW__
  const Ints indices = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = _mm512_permutex2var_ps(a, (__m512i)indices, b), high = _mm512_permutex2var_ps(a, (__m512i)(indices + 8), b);
#else
  const Floats even = _mm256_unpacklo_ps(a, b), odd = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(even, odd, 0x20), high = _mm256_permute2f128_ps(even, odd, 0x31);
#endif
}

// Training's GEMM packs its operands as vectors of 32-bit words. Each word holds NUMBERS terms of a dot product.
struct FloatWords {
  static constexpr int NUMBERS = 1;

  // Lane n has the nth word of a run of `count` numbers.
  static Floats along(const float* run, int64_t count) { return load_first(run, count); }

  // Lane n has the nth number of each of the first NUMBERS runs.
  static Floats across(const float* run, int64_t count, int64_t, int64_t) { return load_first(run, count); }

  static void multiply_add(Floats& sums, const float* word, Floats words) { sums += *word * words; }
};

#ifdef __AVX512BF16__
struct BFloat16Words {
  static constexpr int NUMBERS = 2;

  static Floats along(const float* run, int64_t count) {
    return (Floats)_mm512_cvtne2ps_pbh(load_first(run + LANES, count - LANES), load_first(run, count));
  }

  static Floats across(const float* run, int64_t count, int64_t stride, int64_t runs) {
    Floats low, high;
    interleave(load_first(run, count), load_first(run + stride, runs > 1 ? count : 0), low, high);
    return (Floats)_mm512_cvtne2ps_pbh(high, low);
  }

  static void multiply_add(Floats& sums, const float* word, Floats words) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(_mm512_set1_ps(*word)), "v"(words));  // As with vpdpbusd.
  }
};
#endif
