// Hopper's asynchronous copies, barriers and matrix products, for tiles of 128 x 128 in 16 bits.
//
// A tile in shared memory is two panels of 64 columns. In a panel a row has 128 bytes, and its
// 16-byte pieces are permuted by the row's number, as the tensor cores expect.

#if IS_BFLOAT16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

using Address = unsigned;  // in shared memory
using Pair = unsigned;     // two elements

constexpr int ROW_BYTES = 128, PANEL_BYTES = 128 * ROW_BYTES, TILE_BYTES = 2 * PANEL_BYTES;

__device__ inline Address piece_at(Address tile, int row, int piece) {
  return tile + piece / 8 * PANEL_BYTES + row * ROW_BYTES + (piece % 8 ^ row % 8) * 16;
}

__device__ inline Pair pair_of(float low, float high) {
  Pair pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float quick_exp2(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// A piece that does not exist becomes zeros, and is not read.
__device__ inline void copy_piece(Address to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

struct Barrier {
  Address at;

  __device__ void expect(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at) : "memory");
  }
  __device__ void arrive_once_copied() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(at) : "memory");
  }
  // Round -1 is over from the start.
  __device__ void wait_out(int round) const {
    asm volatile(
        "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
        "@!over bra AGAIN; }" ::"r"(at),
        "r"(round & 1)
        : "memory");
  }
};

// Keeps the compiler from touching these registers on the wrong side of a start or a wait.
template <int COUNT>
__device__ inline void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)

// Four warps start `sums (+)= left x tile`, or x its transpose, for 64 rows.
//
// A thread holds rows lane / 4 and 8 more, of its warp's 16. Of every 8 columns it holds the pair
// number lane % 4. Pair 2 * i is from the first row and the i-th 8 columns, and the next from the
// second row. The sums lie the same way.
template <bool TRANSPOSES>
__device__ inline void start_product(float (&sums)[64], const Pair (&left)[32], Address tile,
                                     bool adds) {
  constexpr unsigned long long LAYOUT =
      1ull << 62 | (8ull * ROW_BYTES / 16) << 32 | (1ull * PANEL_BYTES / 16) << 16;
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    int offset = TRANSPOSES ? step / 4 * PANEL_BYTES + step % 4 * 32 : step * 16 * ROW_BYTES;
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." ELEMENT "." ELEMENT
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
        "{%64, %65, %66, %67}, %68, adds, 1, 1, %70; }"
        : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
        : "r"(left[4 * step]), "r"(left[4 * step + 1]), "r"(left[4 * step + 2]),
          "r"(left[4 * step + 3]), "l"(LAYOUT + (tile / 16 + offset / 16)),
          "r"(int(adds || step > 0)), "n"(int(!TRANSPOSES)));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STARTED_SINCE>
__device__ inline void finish_product(float (&sums)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STARTED_SINCE) : "memory");
  pin(sums);
}
