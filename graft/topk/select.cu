// Stable top-k: a radix select finds the k-th score, then one pass writes the ids in order.
//
// A cluster of blocks takes a row, each block a stretch of it. Only the first pass reads from
// memory; the cache serves the others. A short row stays in registers. Atomics only count, so
// their order cannot show.
//
// The launcher defines THREADS, MAX_CLUSTER, SOLO_LENGTH, IS_BFLOAT16 and Id.

#include "radix.cuh"
#include "held.cuh"

constexpr int UNROLL = 4;  // loads in flight for each thread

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

// Writes the ids of the scores above the cut's bin, and of the first `need` in it.
__device__ __forceinline__ void write_ids(const Row& row, int first, int stop, Cut cut, Id* out,
                                          long long out_stride) {
  __shared__ u32 flags[THREADS];  // a byte for each quad: above the bin, then at least in it
  __shared__ u32 warp_counts[2][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool is_nan_bin = cut.low == 0;
  const float least = score_of(cut.low);
  const float above = is_nan_bin ? __uint_as_float(0xff800000) : score_of(cut.low + cut.width);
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
  int blocks = cluster_size();
  const int rank = blockIdx.x & (blocks - 1);  // clusters come in powers of two
  const long long index = cluster_index();
#pragma unroll
  for (int i = 0; i < PASSES * BINS / 4; i += THREADS) {
    const u32 quad = i + threadIdx.x;
    if (quad < PASSES * BINS / 4) ((uint4*)histograms[quad / (BINS / 4)].bins)[quad % (BINS / 4)] = {};
  }
  // Up to here, the kernel that writes the scores may still be running.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  const int start = starts ? min(max(starts[index], 0), columns) : 0;
  const int end = ends[index];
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
  if (blocks == 1 && head == 0 && quads <= HELD_QUADS) {
    __shared__ u32 listed;
    const Held held(row, quads);
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    Cut cut = find_cut(histograms, k, 0, 1, FEW, [&](int pass, Cut cut, int shift, u32* bins) {
      held.count(pass, cut, shift, bins);
    });
    if (cut.need < cut.in_bin && cut.in_bin <= FEW && cut.low != 0) cut = held.settle(cut, &listed);
    held.write_ids(cut, out, out_stride);
    return;
  }

  const int first = rank * stretch, stop = min(first + stretch, quads);
  __syncthreads();
  const auto count = [&](int pass, Cut cut, int shift, u32* bins) {
    if (pass == 0) {
      count_first_digits(row, first, stop, bins);
    } else {
      count_later_digits(row, first, stop, cut.low, cut.width, shift, bins);
    }
  };
  const Cut cut = find_cut(histograms, k, rank, blocks, 0, count);

  // A block must outlive the reads of its histograms.
  if (blocks > 1) cluster_arrive();
  write_ids(row, first, stop, cut, out, out_stride);
  if (blocks > 1) cluster_wait();
}
