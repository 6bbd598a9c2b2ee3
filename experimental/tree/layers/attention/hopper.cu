// Tree attention for Hopper, with heads of 128. A block takes 128 packed queries and one split.
//
// Four warps copy tiles of keys and values into a ring. Two teams of four warps each take 64
// queries through them. The teams take turns on the tensor cores, so that one's softmax runs
// beside the other's products.

#include "hopper.cuh"

constexpr int HEAD = 128, TILE = 128, TEAM = 128;
constexpr int PAGE_STEP = 16;  // divides PAGE

#define MINUS_INFINITY __int_as_float(0xff800000)

// Tile t's keys are item 2 * t, and its values the next.
struct Ring {
  Address base;

  __device__ Address tile(unsigned item) const { return base + item % RING * TILE_BYTES; }
  __device__ Barrier filled(unsigned item) const {
    return {base + RING * TILE_BYTES + item % RING * 16};
  }
  __device__ Barrier freed(unsigned item) const { return {filled(item).at + 8}; }

  __device__ Address take(unsigned item) const {
    filled(item).wait_out(item / RING);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    return tile(item);
  }
  __device__ void release(unsigned item) const {
    if (threadIdx.x % 32 == 0) freed(item).arrive();
  }
};

__device__ inline void fill(Ring ring, const short* cache, const int* table, long long block_stride,
                            int token_stride, int low, int high) {
  const int piece = threadIdx.x % 16, row = threadIdx.x / 16;
  cache += row * token_stride + piece * 8;
  for (unsigned first = low, item = 0; first < high; first += TILE) {
    const short* pages[TILE / PAGE_STEP];
#pragma unroll
    for (int i = 0; i < TILE / PAGE_STEP; ++i) {
      unsigned key = first + i * PAGE_STEP < high ? first + i * PAGE_STEP : first;
      pages[i] = cache + table[key / PAGE] * block_stride + key % PAGE * token_stride;
    }
#pragma unroll
    for (int column = 0; column < 2 * HEAD; column += HEAD, ++item) {
      ring.freed(item).wait_out(int(item / RING) - 1);
      const Address to = piece_at(ring.tile(item), row, piece);
#pragma unroll
      for (int key = 0; key < TILE; key += 8) {
        const short* from = pages[key / PAGE_STEP] + key % PAGE_STEP * token_stride + column;
        copy_piece(to + key * ROW_BYTES, from, first + key + row < high);
      }
      ring.filled(item).arrive_once_copied();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Bit b: whether the node sees node `first + b`. The context's numbers are negative.
__device__ inline unsigned visible_from(const unsigned* ancestors, int first) {
  auto word = [&](int i) {  // with no branch, so that all the loads start together
    return ancestors[min(max(i, 0), WORDS - 1)] & (i - WORDS) >> 31 | i >> 31;
  };
  return __funnelshift_r(word(first >> 5), word((first >> 5) + 1), first);
}

// The online softmax of one of a thread's two rows, in base 2.
template <int HALF>
struct Row {
  const unsigned* ancestors;
  float maximum = -1e30f;  // finite, which keeps a row that sees no key clear of inf - inf
  float total = 0;         // of this thread's columns
  float decay = 0;

  __device__ static constexpr int at(int i) { return i / 2 * 4 + HALF * 2 + i % 2; }

  __device__ void hide(float (&scores)[64], int first_node) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      unsigned visible = visible_from(ancestors, first_node + 32 * word) >> threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (!(visible >> (i / 2 * 8 + i % 2) & 1)) scores[at(8 * word + i)] = MINUS_INFINITY;
    }
  }

  __device__ void weigh(float (&scores)[64], float factor) {
    float best = scores[at(0)];
#pragma unroll
    for (int i = 1; i < 32; ++i) best = fmaxf(best, scores[at(i)]);
    best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
    best = fmaxf(best, __shfl_xor_sync(~0u, best, 2));
    best = fmaxf(maximum, best * factor);
    decay = quick_exp2(maximum - best);
    maximum = best;
    total *= decay;
#pragma unroll
    for (int i = 0; i < 32; ++i) total += scores[at(i)] = quick_exp2(scores[at(i)] * factor - best);
  }

  __device__ void fade(float (&weighted)[64]) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) weighted[at(i)] *= decay;
  }

  // `entry` is negative for a row of padding.
  __device__ void store(const float (&weighted)[64], Pair* output, float2* partials,
                        float* log_totals, long long entry, int splits) {
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (entry < 0) return;
    const float share = total > 0 ? 1 / total : 1;
    const long long first = entry * (HEAD / 2) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      float2 result = {weighted[at(i)] * share, weighted[at(i + 1)] * share};
      if (splits == 1) output[first + 2 * i] = pair_of(result.x, result.y);
      else partials[first + 2 * i] = result;
    }
    if (splits > 1 && threadIdx.x % 4 == 0) log_totals[entry] = maximum + __log2f(total);
  }
};

__device__ inline void await_turn(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(2 * TEAM) : "memory");
}

__device__ inline void pass_turn(int team) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - team), "n"(2 * TEAM) : "memory");
}

// `first_node` is the first key's number as a node.
__device__ inline void attend(Ring ring, const Pair (&query)[32], Row<0>& upper, Row<1>& lower,
                              float (&weighted)[64], int team, int first_node, int tiles,
                              float factor) {
  float scores[64];
  Pair weights[32];
  Address values;
  auto weigh = [&](int tile) {
    ring.release(2 * tile);
    if (int node = first_node + tile * TILE; node + TILE > 0) {
      upper.hide(scores, node);
      lower.hide(scores, node);
    }
    upper.weigh(scores, factor);
    lower.weigh(scores, factor);
    // Waiting here also stops the compiler from putting the softmax after the running product.
    pin(scores);
    values = ring.take(2 * tile + 1);
  };
  auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = pair_of(scores[2 * i], scores[2 * i + 1]);
  };

  start_product<true>(scores, query, ring.take(0), false);
  finish_product<0>(scores);
  weigh(0);
  round_weights();
  if (team == 1 && tiles > 1) pass_turn(team);
  for (int tile = 1; tile < tiles; ++tile) {
    const Address keys = ring.take(2 * tile);
    await_turn(team);
    start_product<true>(scores, query, keys, false);
    start_product<false>(weighted, weights, values, true);
    if (team == 0 || tile + 1 < tiles) pass_turn(team);
    finish_product<1>(scores);
    weigh(tile);
    finish_product<0>(weighted);
    ring.release(2 * tile - 1);
    upper.fade(weighted);
    lower.fade(weighted);
    round_weights();
  }
  start_product<false>(weighted, weights, values, true);
  finish_product<0>(weighted);
}

extern "C" __global__ void __launch_bounds__(3 * TEAM, 1)
    tree_attention(Pair* output, float2* partials, float* log_totals, const short* queries,
                   const short* cache, const int* block_table, const int* query_start_loc,
                   const int* lengths, const int* idx_mapping, const unsigned* ancestors,
                   long long query_stride, long long query_head_stride, long long block_stride,
                   long long kv_head_stride, int token_stride, int table_stride, int query_tiles,
                   int splits, float factor) {
  extern __shared__ __align__(1024) char shared[];
  const int first_query = blockIdx.x % query_tiles * TILE, rest = blockIdx.x / query_tiles;
  const int kv_head = rest % KV_HEADS, split = rest / KV_HEADS % splits;
  const int request = rest / KV_HEADS / splits;
  const int start = query_start_loc[request], rows = query_start_loc[request + 1] - start;
  const int context = max(lengths[request] - rows, 0);  // dummy runs can be shorter
  if (first_query >= rows * GROUP) return;

  auto node_of = [&](int packed) { return min(packed / GROUP, rows - 1); };
  auto head_of = [&](int packed) { return kv_head * GROUP + packed % GROUP; };
  auto entry_of = [&](int packed) {
    long long entry = (start + node_of(packed)) * (1ll * KV_HEADS * GROUP) + head_of(packed);
    return packed < rows * GROUP ? entry * splits + split : -1;
  };

  // The keys that any of these queries can see, shared out among the splits in whole tiles.
  const int end = context + node_of(first_query + TILE - 1) + 1, all = (end + TILE - 1) / TILE;
  const int share = (all + splits - 1) / splits, tiles = min(share, all - split * share);
  const int low = split * share * TILE;
  if (tiles <= 0) {
    if (long long entry = entry_of(first_query + threadIdx.x); threadIdx.x < TILE && entry >= 0)
      log_totals[entry] = MINUS_INFINITY;
    return;
  }

  const Ring ring = {Address(__cvta_generic_to_shared(shared))};
  if (threadIdx.x < RING) {
    ring.filled(threadIdx.x).expect(TEAM);
    ring.freed(threadIdx.x).expect(2 * TEAM / 32);
  }
  __syncthreads();

  // The shuffle shows the compiler that a warp stays together.
  const int team = __shfl_sync(~0u, threadIdx.x / TEAM, 0) - 1;
  if (team < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    fill(ring, cache + kv_head * kv_head_stride, block_table + 1ll * request * table_stride,
         block_stride, token_stride, low, min(end, low + tiles * TILE));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    const int packed = first_query + (threadIdx.x - TEAM) / 32 * 16 + threadIdx.x % 32 / 4;
    Pair query[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int own = packed + i % 2 * 8;
      auto head = queries + (start + node_of(own)) * query_stride + head_of(own) * query_head_stride;
      query[i] = reinterpret_cast<const Pair*>(head)[i / 2 * 4 + threadIdx.x % 4];
    }
    ancestors += idx_mapping[request] * (SIZE * WORDS);
    Row<0> upper = {ancestors + node_of(packed) * WORDS};
    Row<1> lower = {ancestors + node_of(packed + 8) * WORDS};
    float weighted[64] = {};
    attend(ring, query, upper, lower, weighted, team, low - context, tiles, factor);
    upper.store(weighted, output, partials, log_totals, entry_of(packed), splits);
    lower.store(weighted, output, partials, log_totals, entry_of(packed + 8), splits);
  }
}
