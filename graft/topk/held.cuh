// The top-k of a short, aligned row, which one block holds in its registers. Needs radix.cuh.

constexpr int HELD_QUADS = 2048;
constexpr int HELD_STEPS = HELD_QUADS / THREADS;  // quads for each thread, at most four
constexpr u32 FEW = 32;  // keys, that a warp ranks sooner than the block counts another digit

// A warp holds a stretch of the row, 32 quads side by side in each step.
struct Held {
  u32 keys[HELD_STEPS][4];  // those past the row's end are NaN's, and so come last
  int first;                // the quad of step 0

  __device__ __forceinline__ Held(const Row& row, int quads)
      : keys{}, first(threadIdx.x / 32 * 32 * HELD_STEPS + threadIdx.x % 32) {
    row.read<HELD_STEPS, 32>(first, quads, [&](int step, const Quad& scores) {
#pragma unroll
      for (int i = 0; i < 4; ++i) keys[step][i] = key_of(scores.score[i]);
    });
  }

  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int step = 0; step < HELD_STEPS; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(step, i, keys[step][i]);
    }
  }

  __device__ __forceinline__ void count(int pass, Cut cut, int shift, u32* bins) const {
    if (pass == 0) {
      each([&](int, int, u32 key) { atomicAdd(&bins[key >> 21], 1); });
      return;
    }
    each([&](int, int, u32 key) {
      if (key - cut.low < cut.width) atomicAdd(&bins[(key - cut.low) >> shift], 1);
    });
  }

  // Narrows a bin of at most FEW keys to one value. `listed` must be 0.
  __device__ __forceinline__ Cut settle(Cut cut, u32* listed) const {
    __shared__ u32 list[FEW];
    each([&](int, int, u32 key) {
      if (key - cut.low < cut.width) list[atomicAdd(listed, 1)] = key;
    });
    __syncthreads();
    const u32 lane = threadIdx.x % 32, own = lane < cut.in_bin ? list[lane] : 0;
    u32 at_least = 0;
    for (u32 i = 0; i < cut.in_bin; ++i) at_least += list[i] >= own;
    const u32 kth = __reduce_max_sync(ALL_LANES, at_least >= cut.need ? own : 0);
    return {kth, 1, cut.need - __popc(__ballot_sync(ALL_LANES, own > kth))};
  }

  // Writes the ids of the scores above the cut's bin, and of the first `need` in it.
  __device__ __forceinline__ void write_ids(Cut cut, Id* out, long long out_stride) const {
    __shared__ u32 warp_counts[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u32 highest = cut.low + (cut.width - 1);
    // Counts of the keys above the bin and of those in it, with a byte for each step.
    u32 above = 0, tied = 0;
    each([&](int step, int, u32 key) {
      if (key > highest) above += 1u << 8 * step;
      if (key - cut.low < cut.width) tied += 1u << 8 * step;
    });
    const u32 above_upto = prefix_sum(above), tied_upto = prefix_sum(tied);
    const u32 warp_above = __shfl_sync(ALL_LANES, above_upto, 31);
    const u32 warp_tied = __shfl_sync(ALL_LANES, tied_upto, 31);
    // From here on, the two counts are the halves of a word.
    const auto of_step = [](u32 above, u32 tied, int step) {
      return (above >> 8 * step & 0xff) | (tied >> 8 * step & 0xff) << 16;
    };
    u32 in_warp = 0;
#pragma unroll
    for (int step = 0; step < HELD_STEPS; ++step) in_warp += of_step(warp_above, warp_tied, step);
    if (lane == 0) warp_counts[warp] = in_warp;
    __syncthreads();
    u32 earlier = __reduce_add_sync(ALL_LANES, lane < warp ? warp_counts[lane] : 0);

#pragma unroll
    for (int step = 0; step < HELD_STEPS; ++step) {
      const u32 before = earlier + of_step(above_upto - above, tied_upto - tied, step);
      earlier += of_step(warp_above, warp_tied, step);
      int left = (int)cut.need - (int)(before >> 16);  // to take from the bin
      Id* next = out + ((before & 0xffff) + min(before >> 16, cut.need)) * out_stride;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 key = keys[step][i];
        const bool is_tied = key - cut.low < cut.width;
        if (key > highest || (is_tied && left > 0)) {
          *next = 4 * (first + 32 * step) + i;
          next += out_stride;
        }
        left -= is_tied;
      }
    }
  }
};
