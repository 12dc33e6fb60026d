// JPEG 2000 code-blocks to wavelet coefficients (T.800 Annexes C to E), for the default code-block style.
//
//   decode_blocks       a thread for each code-block: its bytes to bit-planes
//   store_coefficients  a thread block for each warp of those: bit-planes to numbers, in their bands
//
// The host has checked every field of the tables. Any bytes at all decode to something, in bounded time.

// `BLOCK` in packets.py.
struct alignas(16) Block {
  i64 start;    // in the data, and past its end in the joined bytes
  i64 samples;  // byte offset of the top left coefficient
  int length, band;
  u16 stride;
  u8 width, height;  // at most 64
  u8 orientation;
  u8 planes;  // less the leading planes of zeros; at most 30
  u8 passes;
  u8 sample_bytes;  // 2 for short, 4 for float
};

// `WARP` in schedule.py. Its lanes take consecutive blocks, and share scratch words laid out [array][group][lane].
struct alignas(16) Warp {
  i64 scratch;
  int first;
  u8 lanes, width, height, passes;

  __device__ __forceinline__ int stripe_words() const { return ((width + 7) >> 3) * lanes; }
  __device__ __forceinline__ int array_words() const { return ((height + 3) >> 2) * stripe_words(); }
};

// ---------------------------------------------------------------------------------------------
// Groups
//
// State is one bit per sample. A group is 8 columns of a 4-row stripe, held in one 64-bit word with
// sample (x, y) at bit 6 (x + 1) + (y + 1). That leaves room for a border of one sample on all sides
// (x = -1..8, y = -1..4), and has three useful properties:
//   - rising bit order is the scan order, so the next sample to code is the lowest set bit of a mask;
//   - one shift brings a sample's 3 x 3 neighbourhood to fixed bit positions;
//   - "has a significant neighbour" is a few shifts for all 32 samples at once.
// Words in memory have an empty border; Window fills it in from the adjacent groups.
// ---------------------------------------------------------------------------------------------

#define TOP_ROW 0x0002082082082080ull  // y = 0 of columns 0..7
#define INTERIOR (TOP_ROW * 15)
#define COLUMNS 0x003FFFFFFFFFFFC0ull  // columns 0..7 with their upper and lower border

// Scratch arrays. MAGNITUDE + k holds the magnitude bits of the k-th coded plane, highest first.
enum { SIGNIFICANT, NEGATIVE, VISITED, REFINED, MAGNITUDE };

// Samples of group (gx, gy) that lie inside a width x height code-block.
__device__ __forceinline__ u64 inside(int width, int height, int gx, int gy) {
  int columns = min(width - 8 * gx, 8), rows = min(height - 4 * gy, 4);
  return (TOP_ROW * ((1u << rows) - 1)) & ((64ull << 6 * columns) - 1);
}

// Samples with a set bit among their eight neighbours.
__device__ __forceinline__ u64 neighbours(u64 w) {
  u64 vertical = w << 1 | w >> 1, column = vertical | w;
  return vertical | column << 6 | column >> 6;
}

// Slides along one stripe of one scratch array; `bits` is the current group with its border.
struct Window {
  u64 bits, ahead;
  const u64* p;
  int lanes;         // distance to the next group
  int above, below;  // distance to the adjacent stripes; 0 at the edge of the code-block

  __device__ __forceinline__ u64 fetch() {
    u64 w = *p;
    if (above) w |= (p[-above] & TOP_ROW << 3) >> 4;
    if (below) w |= (p[below] & TOP_ROW) << 4;
    p += lanes;
    return w;
  }
  __device__ __forceinline__ void start(const u64* stripe, int group_words, int up, int down) {
    p = stripe, lanes = group_words, above = up, below = down;
    bits = 0;
    ahead = fetch();
  }
  __device__ __forceinline__ void advance(bool last) {
    bits = (bits & COLUMNS) >> 48 | ahead;
    ahead = last ? 0 : fetch();
    bits |= (ahead & 0xFC0) << 48;
  }
};

// ---------------------------------------------------------------------------------------------
// Contexts (Annex D)
//
// A neighbourhood is a window shifted so that the sample lies at bit 7: the left column is at bits
// 0..2, the sample's own column at 6..8 and the right column at 12..14.
// ---------------------------------------------------------------------------------------------

enum { CX_SIGN = 9, CX_REFINE = 14, CX_RUN = 17, CX_UNIFORM = 18, CONTEXTS = 19 };

// Folds a neighbourhood to 9 bits: left column 0..2, right column 3..5, own column 6..8.
__device__ __forceinline__ u32 zero_index(u32 n) { return (n & 0x1C7) | (n >> 9 & 0x38); }

// Table D.1. Orientations are LL, HL, LH, HH.
__device__ int zero_context(int orientation, u32 i) {
  int h = __popc(i & 0x012), v = __popc(i & 0x140), d = __popc(i & 0x02D);
  if (orientation == 3) return d >= 3 ? 8 : d == 2 ? 6 + min(h + v, 1) : 3 * d + min(h + v, 2);
  if (orientation == 1) { int t = h; h = v; v = t; }
  if (h == 2) return 8;
  if (h == 1) return v ? 7 : d ? 6 : 5;
  return v ? 2 + v : min(d, 2);
}

// Folds two neighbourhoods to (significant, negative) bit pairs: left 0, right 2, up 5, down 7.
__device__ __forceinline__ u32 sign_index(u32 significant, u32 negative) {
  u32 pairs = (significant & 0x2142) >> 1 | (negative & 0x2142);
  return (pairs | pairs >> 10) & 0x1FF;
}

// Tables D.2 and D.3; returns context << 1 | the bit to XOR with the decision.
__device__ int sign_context(u32 i) {
  auto vote = [i](int at) { return (i >> at & 1) ? ((i >> at & 2) ? -1 : 1) : 0; };
  int h = max(-1, min(1, vote(0) + vote(2))), v = max(-1, min(1, vote(5) + vote(7)));
  int s = 3 * h + v;
  return s < 0 ? (CX_SIGN - s) << 1 | 1 : (CX_SIGN + s) << 1;
}

// ---------------------------------------------------------------------------------------------
// MQ decoder (Annex C)
// ---------------------------------------------------------------------------------------------

// Table C.2: Qe, next state after an MPS, next state after an LPS, whether an LPS flips the MPS.
__constant__ u16 MQ_STATES[47][4] = {
    {0x5601, 1, 1, 1},   {0x3401, 2, 6, 0},   {0x1801, 3, 9, 0},   {0x0AC1, 4, 12, 0},
    {0x0521, 5, 29, 0},  {0x0221, 38, 33, 0}, {0x5601, 7, 6, 1},   {0x5401, 8, 14, 0},
    {0x4801, 9, 14, 0},  {0x3801, 10, 14, 0}, {0x3001, 11, 17, 0}, {0x2401, 12, 18, 0},
    {0x1C01, 13, 20, 0}, {0x1601, 29, 21, 0}, {0x5601, 15, 14, 1}, {0x5401, 16, 14, 0},
    {0x5101, 17, 15, 0}, {0x4801, 18, 16, 0}, {0x3801, 19, 17, 0}, {0x3401, 20, 18, 0},
    {0x3001, 21, 19, 0}, {0x2801, 22, 19, 0}, {0x2401, 23, 20, 0}, {0x2201, 24, 21, 0},
    {0x1C01, 25, 22, 0}, {0x1801, 26, 23, 0}, {0x1601, 27, 24, 0}, {0x1401, 28, 25, 0},
    {0x1201, 29, 26, 0}, {0x1101, 30, 27, 0}, {0x0AC1, 31, 28, 0}, {0x09C1, 32, 29, 0},
    {0x08A1, 33, 30, 0}, {0x0521, 34, 31, 0}, {0x0441, 35, 32, 0}, {0x02A1, 36, 33, 0},
    {0x0221, 37, 34, 0}, {0x0141, 38, 35, 0}, {0x0111, 39, 36, 0}, {0x0085, 40, 37, 0},
    {0x0049, 41, 38, 0}, {0x0025, 42, 39, 0}, {0x0015, 43, 40, 0}, {0x0009, 44, 41, 0},
    {0x0005, 45, 42, 0}, {0x0001, 45, 43, 0}, {0x5601, 46, 46, 0}};

#define DECODE_THREADS 64

// A probability state is Qe << 16 | index after an LPS << 8 | index after an MPS << 1 | MPS,
// where index = 2 * (row of table C.2) + MPS.
struct Tables {
  u32 context[CONTEXTS][DECODE_THREADS];  // each thread's states, one shared-memory bank per lane
  u32 state[94];
  u8 zero[4][512];
  u8 sign[512];
};

struct MQDecoder {
  u64 c;            // Chigh in the top 16 bits, then `spare` bits of look-ahead
  u32 a;            // the interval, in the top 16 bits
  int spare;
  int left;         // bytes not yet moved into c
  bool after_ff;
  const u32* next;  // input is read as aligned words, ahead of its use to hide the latency
  u32 word0, word1, byte_order;
  u32* context;
  const u32* state;

  // Reads up to 3 bytes before the code-block's first byte and up to 12 after its last.
  __device__ __forceinline__ void start(const u8* data, i64 offset, int length, Tables& t, int thread) {
    context = &t.context[0][thread], state = t.state;
    for (int i = 0; i < CONTEXTS; i++)  // table D.7
      context[i * DECODE_THREADS] = state[2 * (i == 0 ? 4 : i == CX_RUN ? 3 : i == CX_UNIFORM ? 46 : 0)];
    next = (const u32*)data + (offset >> 2);
    word0 = *next++, word1 = *next++;
    byte_order = 0x0123 + 0x1111 * (u32)(offset & 3);
    c = 0, a = 0x80000000u, spare = -15, left = length, after_ff = false;
    refill();
  }

  // BYTEIN, four bytes at a time. A carry after 0xFF thus arrives sooner than in Annex C, which can change
  // a decision only in bytes that no encoder wrote.
  __device__ __forceinline__ void refill() {
    u32 w = __byte_perm(word0, word1, byte_order);
    word0 = word1;
    if (left > 0) word1 = *next++;
    bool has_ff = (~w - 0x01010101u) & w & 0x80808080u;
    if (left >= 4 && !has_ff && !after_ff) {
      c += (u64)w << (16 - spare);
      spare += 32, left -= 4;
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 4; i++, w <<= 8) {
      u32 byte = left > 0 ? w >> 24 : 0xFF;
      bool marker = after_ff && byte > 0x8F;  // from a marker or the end onwards, feed ones
      if (marker) byte = 0xFF, left = 0;
      spare += after_ff && !marker ? 7 : 8;
      c += (u64)byte << (48 - spare);
      after_ff = byte == 0xFF;
      left = max(left - 1, 0);
    }
  }

  // DECODE, with the two conditional exchanges as selects and RENORMD as one shift.
  __device__ __forceinline__ u32 decode(int cx) {
    u32 s = context[cx * DECODE_THREADS], qe = s & 0xFFFF0000u;
    a -= qe;
    bool lower = (u32)(c >> 32) < qe, lps = lower != (a < qe);
    if (lower) a = qe; else c -= (u64)qe << 32;
    int shift = __clz(a);
    if (shift) context[cx * DECODE_THREADS] = state[s >> (lps ? 8 : 1) & 127];
    a <<= shift, c <<= shift, spare -= shift;
    if (spare < 0) refill();
    return (s & 1) ^ lps;
  }
};

// ---------------------------------------------------------------------------------------------
// Coding passes (Annex D)
//
// The lanes of a warp walk passes and groups in step, so scratch accesses coalesce. Within a group
// each lane jumps from one of its own samples to the next, so lanes share the MQ instructions even
// though they are at different samples. `at` is always a sample's bit position less 7.
// ---------------------------------------------------------------------------------------------

struct BlockDecoder {
  MQDecoder mq;
  const u8 *zero_table, *sign_table;
  Window significant, negative;

  // Position of the first sample in `todo`.
  static __device__ __forceinline__ int first(u64 todo) { return __ffsll(todo) - 8; }

  __device__ __forceinline__ void make_significant(int at, u32 around) {
    u32 entry = sign_table[sign_index(around, (u32)(negative.bits >> at))];
    u32 sign = mq.decode(entry >> 1) ^ (entry & 1);
    significant.bits |= 128ull << at;
    negative.bits |= (u64)(sign << 7) << at;
  }

  // Significance propagation (D.3.1). Returns the samples visited.
  __device__ __forceinline__ u64 propagate(u64 valid) {
    u64 open = valid & ~significant.bits, todo = open & neighbours(significant.bits), visited = 0;
    while (todo) {
      int at = first(todo);
      u32 around = (u32)(significant.bits >> at);
      visited |= 128ull << at;
      todo &= todo - 1;
      if (mq.decode(zero_table[zero_index(around)])) {
        make_significant(at, around);
        todo |= 0x7100ull << at & open;  // the neighbours that come later in the scan
      }
    }
    return visited;
  }

  // Magnitude refinement (D.3.3). Returns the magnitude bits.
  __device__ __forceinline__ u64 refine(u64 todo, u64 refined) {
    u64 crowded = neighbours(significant.bits), ones = 0;
    while (todo) {
      u64 bit = todo & (0 - todo);
      todo ^= bit;
      if (mq.decode(CX_REFINE + (refined & bit ? 2 : crowded & bit ? 1 : 0))) ones |= bit;
    }
    return ones;
  }

  // Clean-up (D.3.4).
  __device__ __forceinline__ void clean_up(u64 todo) {
    while (todo) {
      int at = first(todo);
      u32 around = (u32)(significant.bits >> at);
      // Four samples in a row of bits can only be a whole column; 18 bits cover its neighbours.
      bool run = ((u32)(todo >> at) & 0x780) == 0x780 && !(around & 0x3FFFF);
      int cx = zero_table[zero_index(around)];
      int done = run ? at + 3 : at;
      if (mq.decode(run ? CX_RUN : cx)) {
        if (run) {
          at += 2 * mq.decode(CX_UNIFORM);
          at += mq.decode(CX_UNIFORM);
          done = at, around = 0;
        }
        make_significant(at, around);
      }
      todo &= ~255ull << done;
    }
  }
};

enum { PROPAGATE, REFINE, CLEAN_UP };

// One coding pass over one code-block. `magnitude` is the array of the current plane.
template <int PASS>
__device__ __forceinline__ void run_pass(BlockDecoder& d, int width, int height, u64* scratch,
                                         u64* magnitude, int lanes, int stripe_words, int array_words) {
  int groups_x = (width + 7) >> 3, stripes = (height + 3) >> 2;
  for (int gy = 0; gy < stripes; gy++) {
    int i = gy * stripe_words, up = gy ? stripe_words : 0, down = gy + 1 < stripes ? stripe_words : 0;
    d.significant.start(scratch + SIGNIFICANT * array_words + i, lanes, up, down);
    if (PASS != REFINE) d.negative.start(scratch + NEGATIVE * array_words + i, lanes, up, down);
    for (int gx = 0; gx < groups_x; gx++, i += lanes) {
      u64* group = scratch + i;
      u64 ones = PASS == PROPAGATE ? 0 : magnitude[i];
      u64 flags = PASS == PROPAGATE ? 0 : group[(PASS == REFINE ? REFINED : VISITED) * array_words];
      d.significant.advance(gx + 1 == groups_x);
      if (PASS != REFINE) d.negative.advance(gx + 1 == groups_x);
      u64 before = d.significant.bits;
      if (PASS == REFINE) {
        u64 todo = before & INTERIOR & ~ones;  // `ones` became significant in this plane
        magnitude[i] = ones | d.refine(todo, flags);
        group[REFINED * array_words] = todo;
      } else {
        u64 valid = inside(width, height, gx, gy);
        if (PASS == PROPAGATE) group[VISITED * array_words] = d.propagate(valid);
        else d.clean_up(valid & ~before & ~flags);
        magnitude[i] = ones | (d.significant.bits ^ before);
        group[SIGNIFICANT * array_words] = d.significant.bits & INTERIOR;
        group[NEGATIVE * array_words] = d.negative.bits & INTERIOR;
      }
    }
  }
}

__device__ __forceinline__ void fill_tables(Tables& tables) {
  for (int i = threadIdx.x; i < 94; i += DECODE_THREADS) {
    const u16* row = MQ_STATES[i >> 1];
    u32 mps = i & 1;
    tables.state[i] = (u32)row[0] << 16 | (2 * row[2] + (mps ^ row[3])) << 8 | (2 * row[1] + mps) << 1 | mps;
  }
  for (int i = threadIdx.x; i < 512; i += DECODE_THREADS) {
    for (int orientation = 0; orientation < 4; orientation++)
      tables.zero[orientation][i] = zero_context(orientation, i);
    tables.sign[i] = sign_context(i);
  }
}

extern "C" __launch_bounds__(DECODE_THREADS) __global__ void decode_blocks(
    const u8* __restrict__ data, i64 data_size, const u8* __restrict__ joined, const Block* __restrict__ blocks,
    const Warp* __restrict__ warps, i64 warp_count, u64* __restrict__ all_scratch) {
  __shared__ Tables tables;
  fill_tables(tables);
  __syncthreads();

  if (thread_index() >> 5 >= warp_count) return;
  const Warp warp = warps[thread_index() >> 5];
  int lane = threadIdx.x & 31, lanes = warp.lanes;
  if (lane >= lanes) return;
  const Block block = blocks[warp.first + lane];
  int stripe_words = warp.stripe_words(), array_words = warp.array_words();
  u64* scratch = all_scratch + warp.scratch + lane;
  for (int i = 0; i < (MAGNITUDE + 1) * array_words; i += lanes) scratch[i] = 0;

  BlockDecoder d;
  bool is_joined = block.start >= data_size;
  d.mq.start(is_joined ? joined : data, block.start - (is_joined ? data_size : 0), block.length, tables, threadIdx.x);
  d.zero_table = tables.zero[block.orientation], d.sign_table = tables.sign;
  u64* magnitude = scratch + MAGNITUDE * array_words;
  for (int pass = 0; pass < block.passes; pass++) {
    if (pass % 3 == 0) {
      run_pass<CLEAN_UP>(d, block.width, block.height, scratch, magnitude, lanes, stripe_words, array_words);
      magnitude += array_words;
    } else if (pass % 3 == 1) {
      run_pass<PROPAGATE>(d, block.width, block.height, scratch, magnitude, lanes, stripe_words, array_words);
    } else {
      run_pass<REFINE>(d, block.width, block.height, scratch, magnitude, lanes, stripe_words, array_words);
    }
  }
}

// ---------------------------------------------------------------------------------------------
// Coefficients (Annex E)
//
// They count halves of the quantiser's step, so that the middle of an interval is a whole number.
// ---------------------------------------------------------------------------------------------

template <class T>
struct alignas(4 * sizeof(T)) Quad { T x, y, z, w; };

// Stores the first `count` of four values, at once where the address allows it.
template <class T>
__device__ __forceinline__ void store_row(u8* address, const int* v, int count) {
  if (count >= 4 && (u64)address % sizeof(Quad<T>) == 0) {
    *(Quad<T>*)address = {(T)v[0], (T)v[1], (T)v[2], (T)v[3]};
    return;
  }
#pragma unroll
  for (int x = 0; x < 4; x++)
    if (x < count) ((T*)address)[x] = (T)v[x];
}

// A thread takes half a group, 4 x 4 samples. Consecutive threads write consecutive parts of a row.
extern "C" __global__ void store_coefficients(const Block* __restrict__ blocks, const Warp* __restrict__ warps,
                                              const u64* __restrict__ all_scratch, u8* __restrict__ coefficients) {
  const Warp warp = warps[blockIdx.x];
  int stripe_words = warp.stripe_words(), array_words = warp.array_words();
  u32 lanes = warp.lanes, across = 2 * stripe_words / lanes;
  for (u32 i = threadIdx.x; i < 2u * array_words; i += blockDim.x) {
    int x0 = i % across * 4, lane = i / across % lanes, y0 = i / across / lanes * 4;
    const Block block = blocks[warp.first + lane];
    if (x0 >= block.width || y0 >= block.height) continue;

    const u64* group = all_scratch + warp.scratch + (y0 >> 2) * stripe_words + (x0 >> 3) * lanes + lane;
    int shift = 7 + 6 * (x0 & 4);  // brings sample (x0 + x, y0 + y) to bit 6 x + y
    int coded_planes = (block.passes + 4) / 3;
    u32 negative = (u32)(group[NEGATIVE * array_words] >> shift), magnitudes[16] = {}, ones = 0;
    for (int k = 0; k < coded_planes; k++) {
      ones = (u32)(group[(MAGNITUDE + k) * array_words] >> shift);
#pragma unroll
      for (int s = 0; s < 16; s++) magnitudes[s] = 2 * magnitudes[s] + (ones >> (6 * (s & 3) + (s >> 2)) & 1);
    }
    // If the data ends after a propagation pass, older samples lack the last plane's bit.
    u32 coarse = block.passes % 3 == 2 ? ~ones : 0;

#pragma unroll
    for (int y = 0; y < 4; y++) {
      if (y0 + y >= block.height) break;
      int v[4];
#pragma unroll
      for (int x = 0; x < 4; x++) {
        u32 bit = 1u << (6 * x + y), magnitude = magnitudes[4 * y + x];
        int halves = magnitude ? (2 * magnitude + (coarse & bit ? 2 : 1)) << (block.planes - coded_planes) : 0;
        v[x] = negative & bit ? -halves : halves;
      }
      u8* row = coefficients + block.samples + ((y0 + y) * block.stride + x0) * block.sample_bytes;
      if (block.sample_bytes == 2) store_row<short>(row, v, block.width - x0);
      else store_row<float>(row, v, block.width - x0);
    }
  }
}
