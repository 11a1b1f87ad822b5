from transformer.benchmark.compiled import Kernel, memory_traffic, parse_kernels

HLO = """HloModule jit_step, is_scheduled=true, entry_computation_layout={(f32[8,4]{1,0})->f32[8,4]{1,0}}

FileNames
1 "step.py"

%fused_add (p: f32[8,4]) -> f32[8,4] {
  %p = f32[8,4]{1,0} parameter(0)
  ROOT %inner = f32[8,4]{1,0} copy(%p)
}

%helper (h: bf16[16]) -> bf16[16] {
  %h = bf16[16]{0} parameter(0)
  ROOT %copy.1 = bf16[16]{0} copy(%h)
}

%step (state: (s32[], bf16[100,16])) -> (s32[], bf16[100,16]) {
  %state = (s32[], bf16[100,16]{1,0}) parameter(0)
  %at = s32[] get-tuple-element(%state), index=0
  %cache = bf16[100,16]{1,0} get-tuple-element(%state), index=1
  %row = bf16[16]{0} constant({...})
  %called = bf16[16]{0} call(%row), to_apply=%helper
  %loop_dynamic_update_slice_fusion = bf16[100,16]{1,0} fusion(%cache, %called, %at), kind=kLoop, calls=%fused_add
  ROOT %next = (s32[], bf16[100,16]{1,0}) tuple(%at, %loop_dynamic_update_slice_fusion)
}

%round (outer: (s32[], bf16[100,16])) -> (s32[], bf16[100,16]) {
  %outer = (s32[], bf16[100,16]{1,0}) parameter(0)
  ROOT %scan = (s32[], bf16[100,16]{1,0}) while(%outer), condition=%c, body=%step, backend_config={"known_trip_count":{"n":"3"}}
}

ENTRY %main.1 (x: f32[8,4], w: bf16[4,2], s: (s32[], bf16[100,16])) -> f32[8,4] {
  %x = f32[8,4]{1,0} parameter(0)
  %w = bf16[4,2]{1,0} parameter(1)
  %s = (s32[], bf16[100,16]{1,0}) parameter(2)
  %flat = f32[32]{0} bitcast(%x)
  %two.2 = (pred[32]{0}, /*index=1*/u8[32]{0}, f32[]) fusion(%flat, /*index=1*/%x), kind=kInput, calls=%fused_add, metadata={op_name="jit(f)/add"}
  %gemm = (f32[8,2]{1,0}, s8[33554432]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul"
  %until_done = (s32[], bf16[100,16]{1,0}) while(%s), condition=%c, body=%round
  ROOT %sum = f32[8,4]{1,0} all-reduce-start(%x), to_apply=%helper
}
"""  # noqa: E501


def test_each_kernel_is_charged_what_it_reads_and_writes_as_often_as_it_runs():
    assert parse_kernels(HLO) == [
        Kernel("two.2", 128 + 128 + 32 + 32 + 4, runs=1),
        Kernel("gemm", 128 + 16 + 64, runs=1),  # Its workspace isn't counted.
        Kernel("copy.1", 32 + 32, runs=3),
        Kernel("loop_dynamic_update_slice_fusion", 2 * (32 + 4), runs=3),  # The whole cache isn't counted.
    ]
    assert memory_traffic(parse_kernels(HLO)) == 324 + 208 + 3 * 64 + 3 * 72


def test_nested_loops_multiply():
    counted = HLO.replace("body=%round", 'body=%round, backend_config={"known_trip_count":{"n":"5"}}')
    assert [kernel.runs for kernel in parse_kernels(counted)] == [1, 1, 15, 15]
