// The FFI entry points that XLA calls. The Python files beside this folder give each array's shape.
#include "attention.h"
#include "attention_gradients.h"
#include "candidates.h"
#include "logsumexp.h"
#include "matmul.h"
#include "matrices.h"
#include "mixture.h"
#include "packing.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// Every call has the same signature: its arrays, its results, and how many threads it may use.
struct Call {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  int threads;

  ffi::AnyBuffer array(int index) const { return *arguments.get<ffi::AnyBuffer>(index); }
  ffi::AnyBuffer result(int index) const { return **results.get<ffi::AnyBuffer>(index); }
  int64_t size(int index, int axis) const { return array(index).dimensions()[axis]; }
  bool holds_floats(int index) const { return array(index).element_type() == ffi::F32; }

  // Returns null for an empty array.
  template <class Number>
  const Number* in(int index) const {
    return array(index).element_count() ? (const Number*)array(index).untyped_data() : nullptr;
  }

  template <class Number>
  Number* out(int index) const {
    return (Number*)result(index).untyped_data();
  }

  Weights weights(int first) const {
    return {in<char>(first), size(first, 0), size(first, 1), in<float>(first + 1), in<float>(first + 2),
            in<int32_t>(first + 3)};
  }

  Heads heads(int queries, int scale) const { return {size(queries, 2), size(queries, 3), *in<float>(scale)}; }
};

void call_matmul(const Call& call) {
  enum { X, LIVE, WEIGHTS };
  (call.holds_floats(WEIGHTS) ? matmul<float> : matmul<int32_t>)(
      call.in<float>(X), call.in<bool>(LIVE), call.size(X, 0), call.size(X, 1), call.weights(WEIGHTS),
      call.out<float>(0), call.result(0).dimensions()[1], call.threads);
}

void call_candidates(const Call& call) {
  enum { X, LIVE, BANNED, REQUESTED, TABLE, MEAN, BIAS, WEIGHTS };
  const OutputLayer layer{
      .weights = call.weights(WEIGHTS),
      .table = call.in<float>(TABLE),
      .mean = call.in<float>(MEAN),
      .bias = call.in<float>(BIAS),
      .vocab = call.size(TABLE, 0),
      .width = call.size(TABLE, 1),
      .x = call.in<float>(X),
      .live = call.in<bool>(LIVE),
      .rows = call.size(X, 0),
      .count = call.result(0).dimensions()[1],
      .banned = {call.in<int32_t>(BANNED), call.size(BANNED, 1)},
      .requested = {call.in<int32_t>(REQUESTED), call.size(REQUESTED, 1)},
      .tokens = call.out<int32_t>(0),
      .logits = call.out<float>(1),
      .logsumexp = call.out<float>(2),
  };
  call.holds_floats(WEIGHTS) ? layer.run<float>(call.threads) : layer.run<int32_t>(call.threads);
}

void call_mixture(const Call& call) {
  enum { LIVE, EXCLUDED, LOGITS };
  Mixture mixture{
      .live = call.in<bool>(LIVE),
      .rows = call.size(LOGITS, 0),
      .vocab = call.size(LOGITS, 1),
      .count = call.result(0).dimensions()[1],
      .excluded = {call.in<int32_t>(EXCLUDED), call.size(EXCLUDED, 1)},
      .tokens = call.out<int32_t>(0),
      .logsumexp = call.out<float>(1),
      .rest = call.out<float>(2),
  };
  for (size_t index = LOGITS; index < call.arguments.size(); index += 2)
    mixture.logits.push_back(call.in<float>(index)), mixture.biases.push_back(call.in<float>(index + 1));
  mixture.run(call.threads);
}

void call_paged_attention(const Call& call) {
  enum { QUERIES, KEYS, VALUES, SCALE, LIVE, OWNER, VISIBLE, BIAS };
  Heads heads = call.heads(QUERIES, SCALE);
  heads.stored = call.size(KEYS, 2) / (heads.depth + (call.holds_floats(KEYS) ? 0 : sizeof(float)));
  const PagedAttention attention{
      .heads = heads,
      .slots = call.size(QUERIES, 0),
      .beams = call.size(QUERIES, 1),
      .pages = call.size(KEYS, 0),
      .entries = call.size(KEYS, 1),
      .queries = call.in<float>(QUERIES),
      .live = call.in<bool>(LIVE),
      .owner = call.in<int32_t>(OWNER),
      .visible = call.in<bool>(VISIBLE),
      .views = call.size(VISIBLE, 1),
      .bias = call.in<float>(BIAS),
      .out = call.out<float>(0),
  };
  if (call.holds_floats(KEYS)) return attention.run(call.in<float>(KEYS), call.in<float>(VALUES), call.threads);
  attention.run(call.in<int8_t>(KEYS), call.in<int8_t>(VALUES), call.threads);
}

RowAttention row_attention(const Call& call) {
  enum { QUERIES, KEYS, VALUES, SCALE, VISIBLE, BIAS };
  return {
      .heads = call.heads(QUERIES, SCALE),
      .rows = call.size(QUERIES, 0),
      .query_count = call.size(QUERIES, 1),
      .key_count = call.size(KEYS, 1),
      .queries = call.in<float>(QUERIES),
      .keys = call.in<float>(KEYS),
      .values = call.in<float>(VALUES),
      .visible = call.in<bool>(VISIBLE),
      .bias = call.in<float>(BIAS),
  };
}

void call_row_attention(const Call& call) {
  enum { LIVE = 6 };
  row_attention(call).run(call.in<bool>(LIVE), call.out<float>(0), call.threads);
}

// The result is aliased to the cache, which is updated in place.
void call_store(const Call& call) {
  enum { CACHE, RUNS, ENTRIES };
  const Heads heads{call.size(RUNS, 2), call.size(RUNS, 3)};
  const auto store_in = [&](auto* cache) {
    store_entries(heads, call.in<float>(RUNS), call.in<int32_t>(ENTRIES), call.size(RUNS, 0), call.size(RUNS, 1), cache,
                  call.size(CACHE, 0) * call.size(CACHE, 1));
  };
  call.holds_floats(CACHE) ? store_in(call.out<float>(0)) : store_in(call.out<int8_t>(0));
}

void call_attention_gradients(const Call& call) {
  enum { GRAD_OUT = 6 };
  const AttentionGradients gradients{
      .attention = row_attention(call),
      .grad_out = call.in<float>(GRAD_OUT),
      .grad_queries = call.out<float>(0),
      .grad_keys = call.out<float>(1),
      .grad_values = call.out<float>(2),
      .row_groups = call.result(3).dimensions()[0],
      .grad_bias = call.out<float>(3),
  };
  gradients.run(call.threads);
}

// Python asks for bfloat16 only where the instruction set has it.
GemmFunction choose_gemm(bool use_bfloat16) {
#ifdef __AVX512BF16__
  if (use_bfloat16) return Gemm<BFloat16Words>::run;
#endif
  return Gemm<FloatWords>::run;
}

void call_gemm(const Call& call) {
  enum { USE_BFLOAT16, LEFT, RIGHT, CONTRACTING_AXES };
  const auto lines = [&](int index) {
    const Lines rows{call.in<float>(index), call.size(index, 0), call.size(index, 1), call.size(index, 1), false};
    return call.in<int32_t>(CONTRACTING_AXES)[index - LEFT] ? rows : rows.transposed();
  };
  const GemmFunction gemm = choose_gemm(*call.in<bool>(USE_BFLOAT16));
  gemm(lines(LEFT), lines(RIGHT), {call.out<float>(0), lines(RIGHT).count}, call.threads);
}

void call_logsumexp(const Call& call) {
  enum { USE_BFLOAT16, X, KERNEL, BIAS, WEIGHTS };
  const LogSumExp logsumexp{
      .gemm = choose_gemm(*call.in<bool>(USE_BFLOAT16)),
      .tokens = call.size(X, 0),
      .vocab = call.size(KERNEL, 0),
      .width = call.size(KERNEL, 1),
      .x = call.in<float>(X),
      .kernel = call.in<float>(KERNEL),
      .bias = call.in<float>(BIAS),
      .weights = call.in<float>(WEIGHTS),
      .logsumexp = call.out<float>(0),
      .grad_x = call.out<float>(1),
      .grad_kernel = call.result(2).element_count() ? call.out<float>(2) : nullptr,
      .grad_bias = call.out<float>(3),
      .logits = call.out<float>(4),
      .block = call.result(4).dimensions()[0],
      .stride = call.result(4).dimensions()[1],
  };
  logsumexp.run(call.threads);
}

template <void (*kernel)(const Call&)>
ffi::Error handle(ffi::RemainingArgs arguments, ffi::RemainingRets results, int32_t threads) try {
  kernel({arguments, results, threads});
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "Out of memory in a native kernel"};
}

}  // namespace

// Python calls this one directly, before any program runs.
extern "C" void transformer_pack(const Packing* packing, bool as_bytes) {
  as_bytes ? packing->as_bytes() : packing->as_floats();
}

#define EXPORT(name)                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(transformer_##name, handle<call_##name>, \
                                ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int32_t>("threads"))

EXPORT(matmul);
EXPORT(candidates);
EXPORT(mixture);
EXPORT(paged_attention);
EXPORT(row_attention);
EXPORT(store);
EXPORT(attention_gradients);
EXPORT(gemm);
EXPORT(logsumexp);
