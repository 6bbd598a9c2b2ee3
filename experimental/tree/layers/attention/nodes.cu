// Adds a node's path to its attention to the context, on a latent cache.
//
// There is so little to do that only the latency counts. A block takes 16 heads of one node, and
// each warp 64 columns of the keys. Everything goes from memory straight to the tensor cores'
// registers: the order of the columns is no matter to a product, so a lane reads eight in a run.
//
// The launcher defines IS_BFLOAT16, HEADS, LATENT, PAGE, SIZE and WORDS.

#include "hopper.cuh"

constexpr int TILE = 16;  // heads, and nodes
constexpr int WARPS = LATENT / 64 + 1;  // the last takes the rotary part
constexpr float LOG2_E = 1.44269504f, NEVER = -1e30f;

using Element = unsigned short;

struct alignas(16) Run {
  Pair pairs[4];
};

__device__ inline void load(Run (&runs)[2], const Element* at, bool exists) {
  runs[0] = exists ? *(const Run*)at : Run{};
  runs[1] = exists ? *(const Run*)(at + 32) : Run{};
}

__device__ inline float half_of(Pair pair, int half) {
  float value;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(value) : "h"((Element)(pair >> 16 * half)));
  return value;
}

// Adds the product of a 16 x 16 and a 16 x 8 matrix.
__device__ inline void multiply(float (&sum)[4], const Pair (&left)[4], Pair first, Pair second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(first), "r"(second));
}

__device__ inline Pair transposed(Pair pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    add_nodes(Element* output, const float* lse, const Element* query, const Element* q_pe,
              const Element* cache, const int* table, const int* query_start_loc,
              const int* lengths, const int* idx_mapping, const int* ancestors,
              int query_stride, int query_head_stride,
              int q_pe_stride, int q_pe_head_stride, long long block_stride, int token_stride,
              int table_stride, int lse_stride, int node_bits, float scale) {
  __shared__ float4 shares[2][WARPS][2][32];  // of the scores; two tiles take turns
  constexpr unsigned HEAD_TILES = (HEADS + TILE - 1) / TILE;
  const int request = blockIdx.x / HEAD_TILES >> node_bits;
  const int node = 1 + (blockIdx.x / HEAD_TILES & (1 << node_bits) - 1);
  const int start = query_start_loc[request], rows = query_start_loc[request + 1] - start;
  const int root = max(lengths[request] - rows, 0);  // dummy runs can be shorter
  const int* path = ancestors + (idx_mapping[request] * SIZE + min(node, SIZE - 1)) * WORDS;
  const int row = start + node;
  const bool is_real = node < rows;

  // A lane has two heads and two nodes, each 8 apart, and two runs of columns, 32 apart.
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, line = lane / 4;
  const unsigned first_head = blockIdx.x % HEAD_TILES * TILE + line, quarter = lane % 4;
  const unsigned column = 64 * warp + 8 * quarter;
  const bool is_rope = warp == WARPS - 1;
  const Element* first = is_rope ? q_pe + 8 * quarter : query + column;
  first += (long long)row * (is_rope ? q_pe_stride : query_stride);
  Run queries[2][2], results[2][2];
  Element* places[2];
  bool is_own[2];
  float log_totals[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + 8 * half;
    const bool exists = is_real && (HEADS % TILE == 0 || head < HEADS);
    load(queries[half], first + head * (is_rope ? q_pe_head_stride : query_head_stride), exists);
    places[half] = output + (long long)(row * HEADS + head) * LATENT + column;
    is_own[half] = exists && !is_rope;
    load(results[half], places[half], is_own[half]);
    log_totals[half] = is_own[half] ? lse[head * lse_stride + row] : 0;
  }

  float maximum[2] = {NEVER, NEVER}, total[2] = {}, weighted[2][4][4] = {};
  const int tiles = SIZE <= TILE || !is_real ? 1 : node / TILE + 1;
  for (int tile = 0; tile < tiles; ++tile) {
    // Bit 0 is the root, which the context covers.
    const unsigned seen = path[tile / 2] >> tile % 2 * TILE & (tile ? 0xffff : 0xfffe);
    Run keys[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned other = tile * TILE + 8 * half + line, place = root + other;
      const bool exists = is_real && other <= node;
      const int block = exists ? table[request * table_stride + place / PAGE] : 0;
      const Element* at = cache + block * block_stride + (place % PAGE * token_stride + column);
      load(keys[half], at, exists && seen >> (8 * half + line) & 1);
    }

    float scores[2][4] = {};  // [half of the nodes][head, node]
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2, pair = i % 2 * 2;
      const Pair *upper = queries[0][run].pairs + pair, *lower = queries[1][run].pairs + pair;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pair* key = keys[half][run].pairs + pair;
        multiply(scores[half], {upper[0], lower[0], upper[1], lower[1]}, key[0], key[1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = scores[half];
      shares[tile % 2][warp][half][lane] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum[4] = {};
#pragma unroll
      for (int other = 0; other < WARPS; ++other) {
        const float4 share = shares[tile % 2][other][half][lane];
        sum[0] += share.x, sum[1] += share.y, sum[2] += share.z, sum[3] += share.w;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[half][i] = seen >> (8 * half + 2 * quarter + i % 2) & 1 ? sum[i] * scale : 2 * NEVER;
    }

    Pair weights[4];
    float decay[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float own[4], most = maximum[head];
#pragma unroll
      for (int i = 0; i < 4; ++i) most = fmaxf(most, own[i] = scores[i / 2][2 * head + i % 2]);
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      decay[head] = quick_exp2(maximum[head] - most);
      maximum[head] = most;
      total[head] *= decay[head];
#pragma unroll
      for (float& score : own) total[head] += score = quick_exp2(score - most);
      weights[head] = pair_of(own[0], own[1]);
      weights[head + 2] = pair_of(own[2], own[3]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int run = i / 4, pair = i % 4;
      float(&sum)[4] = weighted[run][pair];
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] *= decay[j / 2];
      multiply(sum, weights, transposed(keys[0][run].pairs[pair]),
               transposed(keys[1][run].pairs[pair]));
    }
  }

#pragma unroll
  for (int head = 0; head < 2; ++head) {
    total[head] += __shfl_xor_sync(~0u, total[head], 1);
    total[head] += __shfl_xor_sync(~0u, total[head], 2);
    const float context = log_totals[head] * LOG2_E, most = fmaxf(maximum[head], context);
    float of_context = quick_exp2(context - most), of_path = quick_exp2(maximum[head] - most);
    const float inverse = __fdividef(1, of_context + of_path * total[head]);
    of_context *= inverse, of_path *= inverse;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        Pair& result = results[head][run].pairs[pair];
        const float* added = weighted[run][pair] + 2 * head;
        result = pair_of(half_of(result, 0) * of_context + added[0] * of_path,
                         half_of(result, 1) * of_context + added[1] * of_path);
      }
      if (is_own[head]) *(Run*)(places[head] + 32 * run) = results[head][run];
    }
  }
}
