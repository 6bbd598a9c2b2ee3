// Stable top-k: a radix select finds the k-th score, then one pass writes the ids in order.
//
// A cluster of blocks takes a row, each block a stretch of it. Only the first pass reads from
// memory; the cache serves the others. Atomics only count, so their order cannot show.
//
// The launcher defines THREADS, MAX_CLUSTER, SOLO_LENGTH, IS_BFLOAT16 and Id.

#include "cluster.cuh"

typedef unsigned int u32;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int WARPS = THREADS / 32;
constexpr int UNROLL = 4;  // loads in flight for each thread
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

// What is known of the k-th score: its key lies in a bin that starts at `low`.
struct Cut {
  u32 low;
  u32 need;          // how many to take from the bin
  u32 in_bin;        // how many it holds
  u32 above_before;  // in the stretches of lower-ranked blocks: scores above the bin,
  u32 tied_before;   // and scores in it
};

struct alignas(16) Histogram {
  u32 bins[BINS + 1];
  u32 groups[32];  // sums of 64 bins
};

__device__ __forceinline__ void count_first_digits(const Row& row, int first, int stop, u32* bins) {
#pragma unroll 1
  for (int quad = first + threadIdx.x; quad < stop; quad += UNROLL * THREADS) {
    row.read<UNROLL, THREADS>(quad, stop, [&](int, const Quad& scores) {
#pragma unroll
      for (float score : scores.score) atomicAdd(&bins[key_of(score) >> 21], 1);
    });
  }
}

// Counts, by their digit at `shift`, the keys in the bin of `width` keys that starts at `low`.
__device__ __forceinline__ void count_later_digits(const Row& row, int first, int stop, u32 low,
                                                   u32 width, int shift, u32* bins) {
  // A bin holds one sign, and for one sign the key is linear in the bits. With the wrong sign's
  // line, a score lands outside the bin.
  const bool is_negative = low < 0x80000000;
  const u32 slope = is_negative ? -1 : 1, intercept = (is_negative ? 0 : 0x80000001) - low;
#pragma unroll 1
  for (int quad = first + threadIdx.x; quad < stop; quad += UNROLL * THREADS) {
    row.read<UNROLL, THREADS>(quad, stop, [&](int, const Quad& scores) {
      u32 offsets[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) offsets[i] = bits_of(scores.score[i]) * slope + intercept;
      if (min(min(offsets[0], offsets[1]), min(offsets[2], offsets[3])) >= width) return;
#pragma unroll
      for (u32 offset : offsets) atomicAdd(&bins[offset < width ? offset >> shift : SPARE_BIN], 1);
    });
  }
}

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
    result = {low, cut.need, upper.all, cut.above_before, upper.before};
  } else {
    result = {low - (1u << shift), cut.need - upper.all, lower.all,
              cut.above_before + upper.before, lower.before};
  }
}

// Writes the ids of the scores above the cut's bin, and of the first `need` in it.
__device__ __forceinline__ void write_ids(const Row& row, int first, int stop, Cut cut, u32 width,
                                          Id* out, long long out_stride) {
  __shared__ u32 flags[THREADS];  // a byte for each quad: above the bin, then at least in it
  __shared__ u32 warp_counts[2][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool is_nan_bin = cut.low == 0;
  const float least = score_of(cut.low);
  const float above = is_nan_bin ? __uint_as_float(0xff800000) : score_of(cut.low + width);
  // The places before the row are the first NaNs. They are taken, and then not written.
  const int phantoms = is_nan_bin ? row.head : 0;
  const int need = cut.need + phantoms;

#pragma unroll 1
  for (int chunk = first, turn = 0; chunk < stop; chunk += 4 * THREADS, turn ^= 1) {
    // A warp reads 128 quads side by side. Through `flags`, each lane then owns four in a run.
    const int warp_first = chunk + warp * 128;
    u32 found[4] = {0, 0, 0, 0};
    row.read<4, 32>(warp_first + lane, stop, [&](int step, const Quad& scores) {
      found[step] = is_nan_bin ? 0xf0 : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (scores.score[i] >= above) found[step] |= 0x01 << i;
        if (scores.score[i] >= least) found[step] |= 0x10 << i;
      }
    });
#pragma unroll
    for (int step = 0; step < 4; ++step)
      ((unsigned char*)flags)[warp * 128 + step * 32 + lane] = found[step];
    __syncwarp();
    u32 taken = flags[threadIdx.x] & 0x0f0f0f0f;
    u32 tied = flags[threadIdx.x] >> 4 & 0x0f0f0f0f & ~taken;

    // Both counts go through one scan, in the halves of a word.
    const u32 own = __popc(taken) | __popc(tied) << 16;
    u32 before = prefix_sum(own);
    if (lane == 31) warp_counts[turn][warp] = before;
    __syncthreads();
    const u32 of_warp = lane < WARPS ? warp_counts[turn][lane] : 0;
    before += __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0) - own;
    const int tied_before = cut.tied_before + (before >> 16);
    int place = cut.above_before + (before & 0xffff) + min(tied_before, need) - phantoms;
    const u32 in_chunk = __reduce_add_sync(ALL_LANES, of_warp);
    cut.above_before += in_chunk & 0xffff;
    cut.tied_before += in_chunk >> 16;

    if (tied_before < need) {
      while (__popc(tied) > need - tied_before) tied ^= 0x80000000 >> __clz(tied);
      taken |= tied;
    }
    const int id = 4 * (warp_first + 4 * lane) - row.head;
    if (id < 0) {
      taken &= ~0u << row.head;
      place = 0;
    }
#pragma unroll 1
    for (Id* next = out + place * out_stride; taken; taken &= taken - 1, next += out_stride) {
      const u32 bit = __ffs(taken) - 1;
      *next = id + (int)(bit - bit / 8 * 4);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    stable_topk(const char* scores, long long scores_stride, const int* starts, const int* ends,
                Id* out, long long out_row_stride, long long out_stride, int columns, int k) {
  __shared__ Histogram histograms[PASSES];
  __shared__ Cut narrowed;
  int blocks = cluster_size();
  const int rank = blockIdx.x & (blocks - 1);  // clusters come in powers of two
  const long long index = cluster_index();
  const int start = starts ? min(max(starts[index], 0), columns) : 0;
  const int end = ends[index];
#pragma unroll
  for (int i = 0; i < PASSES * BINS / 4; i += THREADS) {
    const u32 quad = i + threadIdx.x;
    if (quad < PASSES * BINS / 4) ((uint4*)histograms[quad / (BINS / 4)].bins)[quad % (BINS / 4)] = {};
  }
  const int length = max(min(end, columns), start) - start;
  out += index * out_row_stride;

  // The launch is sized for the widest row. On a short one, meeting costs more than it saves.
  if (length <= max(k, SOLO_LENGTH)) blocks = 1;
  if (rank >= blocks) return;
  if (length <= k) {
#pragma unroll 1
    for (int i = threadIdx.x; i < k; i += THREADS) out[i * out_stride] = i < length ? i : -1;
    return;
  }

  constexpr int BYTES = IS_BFLOAT16 ? 2 : 4;
  const char* begin = scores + (index * scores_stride + start) * BYTES;
  const int head = (unsigned long long)begin / BYTES % 4;
  const Row row = {begin - head * BYTES, head, head + length};
  const int quads = (row.end + 3) / 4, stretch = (quads + blocks - 1) >> (__ffs(blocks) - 1);
  const int first = rank * stretch, stop = min(first + stretch, quads);
  __syncthreads();

  Cut cut = {0, (u32)k, 0, 0, 0};
  u32 width = 0;
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    Histogram& histogram = histograms[pass];
    if (pass == 0) {
      count_first_digits(row, first, stop, histogram.bins);
    } else {
      count_later_digits(row, first, stop, cut.low, width, shift, histogram.bins);
    }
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
    width = 1u << shift;
    // Order inside the bin is no matter if all of it is taken, or if it is that of the NaNs.
    if (cut.need == cut.in_bin || cut.low == 0) break;
  }

  // A block must outlive the reads of its histograms.
  if (blocks > 1) cluster_arrive();
  write_ids(row, first, stop, cut, width, out, out_stride);
  if (blocks > 1) cluster_wait();
}
