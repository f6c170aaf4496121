// Element-wise reductions that give the same bits as src/reduce.rs. `make kernels` compiles them.
//
// Each kernel is named OPERATOR_TYPE and takes (to, left, right, count, ranks). `to` may equal an
// operand. Any grid works; a thread for every 16 bytes is the fastest.

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// Short floats are computed as f32. Every NaN leaves as all ones but the sign.
template <class T> __device__ T widen(T value) { return value; }
__device__ inline f32 widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ inline f32 widen(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <class T> __device__ void narrow(T &to, T wide) { to = wide; }
__device__ inline void narrow(f32 &to, f32 wide) {
  to = __uint_as_float(wide != wide ? 0x7fffffff : __float_as_uint(wide));
}
__device__ inline void narrow(f64 &to, f64 wide) {
  to = __longlong_as_double(wide != wide ? 0x7fffffffffffffff : __double_as_longlong(wide));
}
__device__ inline void narrow(bf16 &to, f32 wide) {
  u32 bits = __float_as_uint(wide);
  to.bits = wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ inline void narrow(f16 &to, f32 wide) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
  to.bits = wide != wide ? 0x7fff : bits;
}

// Signed overflow is undefined, so signed integers add and multiply as unsigned ones.
template <class T> __device__ T wrapping(T value) { return value; }
__device__ inline u32 wrapping(i32 value) { return value; }
__device__ inline u64 wrapping(i64 value) { return value; }

struct sum {
  template <class W> __device__ static W of(W a, W b, i32) { return wrapping(a) + wrapping(b); }
};
struct prod {
  template <class W> __device__ static W of(W a, W b, i32) { return wrapping(a) * wrapping(b); }
};
struct greater {
  template <class W> __device__ static W of(W a, W b, i32) { return b > a || b != b ? b : a; }
};
struct lesser {
  template <class W> __device__ static W of(W a, W b, i32) { return b < a || b != b ? b : a; }
};
struct average {
  template <class W> __device__ static W of(W a, W b, i32 ranks) {
    return sum::of(a, b, ranks) / ranks;
  }
};

template <class Operator, class T> __device__ T combine(T a, T b, i32 ranks) {
  narrow(a, Operator::of(widen(a), widen(b), ranks));
  return a;
}

template <class Operator, class T>
__device__ void reduce(T *to, const T *left, const T *right, u64 count, i32 ranks) {
  constexpr u64 BYTES = sizeof(uint4), LANES = BYTES / sizeof(T);
  union Vector {
    uint4 whole;
    T lane[LANES];
  };
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 threads = u64(gridDim.x) * blockDim.x;

  // Vectors need all three buffers to reach a boundary together. If they never do, all is head.
  const bool together = ((u64(to) ^ u64(left)) | (u64(to) ^ u64(right))) % BYTES == 0;
  const u64 head = together ? min(count, (0 - u64(to)) % BYTES / sizeof(T)) : count;
  const u64 vectors = (count - head) / LANES;

#pragma unroll 1
  for (u64 vector = thread; vector < vectors; vector += threads) {
    const u64 at = head + vector * LANES;
    Vector a, b;
    a.whole = *reinterpret_cast<const uint4 *>(left + at);
    b.whole = *reinterpret_cast<const uint4 *>(right + at);
#pragma unroll
    for (u64 lane = 0; lane < LANES; lane++) {
      a.lane[lane] = combine<Operator>(a.lane[lane], b.lane[lane], ranks);
    }
    *reinterpret_cast<uint4 *>(to + at) = a.whole;
  }

  // The head, and then the tail.
#pragma unroll 1
  for (u64 single = thread; single < count - vectors * LANES; single += threads) {
    const u64 at = single < head ? single : single + vectors * LANES;
    to[at] = combine<Operator>(left[at], right[at], ranks);
  }
}

#define KERNEL(name, Operator, T)                                                              \
  extern "C" __global__ void name##_##T(T *to, const T *left, const T *right, u64 count,       \
                                        i32 ranks) {                                           \
    reduce<Operator>(to, left, right, count, ranks);                                           \
  }
#define KERNELS(T)         \
  KERNEL(sum, sum, T)      \
  KERNEL(prod, prod, T)    \
  KERNEL(max, greater, T)  \
  KERNEL(min, lesser, T)   \
  KERNEL(avg, average, T)

KERNELS(i8)
KERNELS(u8)
KERNELS(i32)
KERNELS(u32)
KERNELS(i64)
KERNELS(u64)
KERNELS(f16)
KERNELS(f32)
KERNELS(f64)
KERNELS(bf16)
