// A radix select, which finds the k-th score of a row one digit of its key at a time.

#include "cluster.cuh"

typedef unsigned int u32;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int WARPS = THREADS / 32;
constexpr int BINS = 2048;
constexpr int SPARE_BIN = BINS;  // counting in it is cheaper than a branch around the count
// Digits of 11, 11 and 10 bits. Two already tell all bfloat16 values apart.
constexpr int PASSES = IS_BFLOAT16 ? 2 : 3;

// Adding zero turns -0.0 into 0.0, and every NaN into 0x7fffffff.
__device__ __forceinline__ u32 bits_of(float score) {
  return __float_as_uint(__fadd_rn(score, 0.0f));
}

// Keys order as scores do. The final + 1 wraps NaN's key to 0.
__device__ __forceinline__ u32 key_of(float score) {
  const u32 bits = bits_of(score);
  return (bits ^ ((int)bits >> 31 | 0x80000000)) + 1;
}

__device__ __forceinline__ float score_of(u32 key) {
  key -= 1;
  return __uint_as_float(key ^ (~(int)key >> 31 | 0x80000000));
}

__device__ __forceinline__ u32 prefix_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += other;
  }
  return value;
}

struct Quad {
  float score[4];
};

// A row, read in aligned quads. The up to three places on either side of it read as NaN.
struct Row {
  const char* base;
  int head;  // places before the row
  int end;   // head + length

  __device__ __forceinline__ Quad load(int quad) const {
    if (IS_BFLOAT16) {
      const uint2 raw = __ldg((const uint2*)base + quad);
      return {__uint_as_float(raw.x << 16), __uint_as_float(raw.x & 0xffff0000),
              __uint_as_float(raw.y << 16), __uint_as_float(raw.y & 0xffff0000)};
    }
    const float4 raw = __ldg((const float4*)base + quad);
    return {raw.x, raw.y, raw.z, raw.w};
  }

  // Calls visit(step, quad) for the quads first + step * STRIDE that lie below stop.
  template <int STEPS, int STRIDE, typename Visit>
  __device__ __forceinline__ void read(int first, int stop, Visit visit) const {
    Quad quads[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      if (first + step * STRIDE < stop) quads[step] = load(first + step * STRIDE);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int quad = first + step * STRIDE;
      if (quad >= stop) break;
      if ((step == 0 && quad == 0) || quad == end / 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (4 * quad + i < head || 4 * quad + i >= end) quads[step].score[i] = score_of(0);
      }
      visit(step, quads[step]);
    }
  }
};

// What is known of the k-th score: its key lies in a bin of `width` keys from `low` on.
struct Cut {
  u32 low;
  u32 width;
  u32 need;          // how many to take from the bin
  u32 in_bin;        // how many it holds
  u32 above_before;  // in the stretches of lower-ranked blocks: scores above the bin,
  u32 tied_before;   // and scores in it
};

struct alignas(16) Histogram {
  u32 bins[BINS + 1];
  u32 groups[32];  // sums of 64 bins
};

__device__ __forceinline__ void sum_groups(Histogram& histogram) {
#pragma unroll
  for (int step = 0; step < 32 / WARPS; ++step) {
    const int index = step * THREADS + threadIdx.x;
    const uint2 pair = ((const uint2*)histogram.bins)[index];
    const u32 sum = __reduce_add_sync(ALL_LANES, pair.x + pair.y);
    if (index % 32 == 0) histogram.groups[index / 32] = sum;
  }
}

// A count over the whole row, and over the lower-ranked blocks alone.
struct Count {
  u32 all, before;
};

__device__ __forceinline__ Count gather(const u32* own, int rank, int blocks) {
  if (blocks == 1) return {*own, 0};
  Count count = {0, 0};
#pragma unroll
  for (int block = 0; block < MAX_CLUSTER; ++block) {
    const u32 part = block < blocks ? *in_block(own, block) : 0;
    count.all += part;
    count.before += block < rank ? part : 0;
  }
  return count;
}

// The lanes hold falling bins. Returns the lane of the k-th score, and moves the cut up to it.
__device__ __forceinline__ int find_lane(Count count, Cut& cut) {
  const u32 total = prefix_sum(count.all);
  const bool is_above = total < cut.need;
  cut.need -= __reduce_max_sync(ALL_LANES, is_above ? total : 0);
  cut.above_before += __reduce_add_sync(ALL_LANES, is_above ? count.before : 0);
  return __popc(__ballot_sync(ALL_LANES, is_above));
}

// One warp narrows the cut by one digit.
__device__ __forceinline__ void narrow(Cut cut, const Histogram& histogram, int shift, int rank,
                                       int blocks, Cut& result) {
  const int lane = threadIdx.x;
  const int group = 31 - find_lane(gather(&histogram.groups[31 - lane], rank, blocks), cut);
  const int bin = group * 64 + 63 - 2 * lane;
  const Count upper = gather(&histogram.bins[bin], rank, blocks);
  const Count lower = gather(&histogram.bins[bin - 1], rank, blocks);
  if (lane != find_lane({upper.all + lower.all, upper.before + lower.before}, cut)) return;
  const u32 low = cut.low + ((u32)bin << shift);
  if (cut.need <= upper.all) {
    result = {low, 1u << shift, cut.need, upper.all, cut.above_before, upper.before};
  } else {
    result = {low - (1u << shift), 1u << shift, cut.need - upper.all, lower.all,
              cut.above_before + upper.before, lower.before};
  }
}

// Calls count(pass, cut, shift, bins), which counts the keys in the cut's bin by their next digit.
// Stops early if the bin holds at most `few` keys.
template <typename CountDigits>
__device__ __forceinline__ Cut find_cut(Histogram* histograms, int k, int rank, int blocks,
                                        u32 few, CountDigits count) {
  __shared__ Cut narrowed;
  Cut cut = {0, 0, (u32)k, 0, 0, 0};
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    Histogram& histogram = histograms[pass];
    count(pass, cut, shift, histogram.bins);
    __syncthreads();
    sum_groups(histogram);
    __syncthreads();
    if (blocks > 1) {
      cluster_arrive();
      cluster_wait();
    }
    if (threadIdx.x < 32) narrow(cut, histogram, shift, rank, blocks, narrowed);
    __syncthreads();
    cut = narrowed;
    // Order inside the bin is no matter if all of it is taken, or if it is that of the NaNs.
    if (cut.need == cut.in_bin || cut.low == 0 || cut.in_bin <= few) break;
  }
  return cut;
}
