// Baseline JPEG, bit-exact with libjpeg-turbo: parse, huffman, idct, colour, in that order.
// A kernel that meets anything unusual sets the tile's status, and the later ones skip that tile.

enum Status { DECODED, BAD_HEADER, UNSUPPORTED, BAD_SCAN };

// One row of the launcher's table. The launcher has checked every range in it.
struct Tile {
  i64 start, end;                // of the stream, in data
  i64 tables_start, tables_end;  // of the stream that holds shared tables; may be empty
  i64 width, height;
  i64 is_ycbcr;  // for streams that do not say
  i64 pixels;    // first byte of the output
  i64 blocks;    // first 8x8 block in the workspace
};

struct Huffman {
  int limit[16];   // the next 16 bits are below limit[n] when the code has at most n + 1 bits
  int offset[16];  // from a code of n + 1 bits to its place in symbols
  u8 symbols[256];
};

// What parse learns of a tile.
struct Frame {
  Huffman huffman[8];  // DC 0-3, AC 0-3
  u8 quant[4][64];
  u8 huffman_of[8];  // [2 * component + is_ac]
  u8 quant_of[4];
  int defined;     // a bit a table: Huffman 0-7, quantisation 8-11
  int across, down;  // luma blocks in an MCU
  int restart_interval, is_ycbcr, adobe_transform;
  i64 scan;
  u64 huffman_hash;  // equal for tiles that decode with the same codes
};
static_assert(sizeof(Frame) == 3384, "jpeg.py reserves this many bytes a tile");

__constant__ u8 ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

__device__ __forceinline__ int big_endian(const u8* p) { return p[0] << 8 | p[1]; }

__device__ __forceinline__ u64 mix(u64 hash, int byte) { return (hash ^ byte) * 0x100000001b3ull; }

__device__ __forceinline__ int mcus_over(i64 pixels, int blocks) { return ((int)pixels + 8 * blocks - 1) / (8 * blocks); }

__device__ __forceinline__ int block_count(const Tile& tile, const Frame& frame) {
  return mcus_over(tile.width, frame.across) * mcus_over(tile.height, frame.down) * (frame.across * frame.down + 2);
}

__device__ Status read_quant_tables(const u8* p, int size, Frame& frame) {
  for (; size >= 65; p += 65, size -= 65) {
    if (p[0] > 3) return UNSUPPORTED;
    for (int i = 0; i < 64; i++) frame.quant[p[0]][ZIGZAG[i]] = p[1 + i];
    frame.defined |= 256 << p[0];
  }
  return size ? BAD_HEADER : DECODED;
}

__device__ Status read_huffman_tables(const u8* p, int size, Frame& frame) {
  while (size >= 17) {
    if (p[0] & ~0x13) return BAD_HEADER;
    int slot = (p[0] >> 4) * 4 + (p[0] & 3), code = 0, count = 0;
    Huffman& table = frame.huffman[slot];
    for (int n = 0; n < 16; n++, code <<= 1) {
      table.offset[n] = count - code;
      code += p[1 + n], count += p[1 + n];
      if (code >= 2 << n) return BAD_HEADER;
      table.limit[n] = code << (15 - n);
    }
    if (count > 256 || 17 + count > size) return BAD_HEADER;
    for (int i = 0; i < count; i++) {
      if (slot < 4 && p[17 + i] > 15) return BAD_HEADER;
      table.symbols[i] = p[17 + i];
    }
    u64 hash = frame.huffman_hash;
    for (int i = 0; i < 17 + count; i++) hash = mix(hash, p[i]);
    frame.huffman_hash = hash;
    frame.defined |= 1 << slot;
    p += 17 + count, size -= 17 + count;
  }
  return size ? BAD_HEADER : DECODED;
}

// sof and sos are the bodies of the frame and scan headers, 15 and 10 bytes long.
__device__ Status read_layout(const u8* sof, const u8* sos, const Tile& tile, Frame& frame) {
  if (sof[0] != 8 || sof[5] != 3 || sos[0] != 3 || sos[7] != 0 || sos[8] != 63 || sos[9] != 0) return UNSUPPORTED;
  // libjpeg-turbo upsamples images narrower than five pixels differently.
  if (big_endian(sof + 1) != tile.height || big_endian(sof + 3) != tile.width || tile.width < 5) return UNSUPPORTED;
  if ((sof[7] != 0x11 && sof[7] != 0x21 && sof[7] != 0x22) || sof[10] != 0x11 || sof[13] != 0x11) return UNSUPPORTED;
  if (sof[6] == sof[9] || sof[6] == sof[12] || sof[9] == sof[12]) return UNSUPPORTED;
  frame.across = sof[7] >> 4, frame.down = sof[7] & 15;
  for (int c = 0; c < 3; c++) {
    int quant = sof[8 + 3 * c], dc = sos[2 + 2 * c] >> 4, ac = sos[2 + 2 * c] & 15;
    if (sos[1 + 2 * c] != sof[6 + 3 * c] || (quant | dc | ac) > 3) return UNSUPPORTED;
    int needed = 256 << quant | 1 << dc | 16 << ac;
    if ((frame.defined & needed) != needed) return BAD_HEADER;
    frame.quant_of[c] = quant, frame.huffman_of[2 * c] = dc, frame.huffman_of[2 * c + 1] = 4 + ac;
    frame.huffman_hash = mix(frame.huffman_hash, sos[2 + 2 * c]);
  }
  if (frame.adobe_transform >= 0) frame.is_ycbcr = frame.adobe_transform != 0;
  else if (sof[6] == 'R' && sof[9] == 'G' && sof[12] == 'B') frame.is_ycbcr = 0;
  else frame.is_ycbcr = frame.across > 1 || tile.is_ycbcr;
  return DECODED;
}

// Walks a stream's segments up to its scan or, for a stream of tables, its end.
__device__ Status read_stream(const u8* data, i64 at, i64 end, bool tables_only, const Tile& tile, Frame& frame) {
  if (end - at < 2 || big_endian(data + at) != 0xFFD8) return BAD_HEADER;
  const u8* sof = nullptr;
  for (at += 2; end - at >= 2;) {
    int marker = big_endian(data + at);
    if (marker == 0xFFD9 && tables_only) return DECODED;
    if (end - at < 4) break;
    int size = big_endian(data + at + 2) - 2;
    const u8* body = data + at + 4;
    at += 4 + size;
    if (size < 0 || at > end) break;
    Status status = DECODED;
    if (marker == 0xFFDB) status = read_quant_tables(body, size, frame);
    else if (marker == 0xFFC4) status = read_huffman_tables(body, size, frame);
    else if (marker == 0xFFDD && size == 2) frame.restart_interval = big_endian(body);
    else if ((marker == 0xFFC0 || marker == 0xFFC1) && size == 15 && !sof && !tables_only) sof = body;
    else if (marker == 0xFFDA && size == 10 && sof) return frame.scan = at, read_layout(sof, body, tile, frame);
    else if (marker == 0xFFEE && size >= 12 && big_endian(body) == ('A' << 8 | 'd')) frame.adobe_transform = body[11];
    else if (marker != 0xFFFE && (marker & 0xFFF0) != 0xFFE0) status = UNSUPPORTED;
    if (status) return status;
  }
  return BAD_HEADER;
}

// One thread a tile.
extern "C" __global__ void parse(const u8* data, const Tile* tiles, i64 count, Frame* frames, int* statuses) {
  i64 i = thread_index();
  if (i >= count) return;
  const Tile tile = tiles[i];
  Frame& frame = frames[i];
  frame.defined = frame.restart_interval = 0, frame.adobe_transform = -1, frame.huffman_hash = 0xcbf29ce484222325ull;
  Status status = DECODED;
  if (tile.tables_end > tile.tables_start) status = read_stream(data, tile.tables_start, tile.tables_end, true, tile, frame);
  statuses[i] = status ? status : read_stream(data, tile.start, tile.end, false, tile, frame);
}

// length << 8 | symbol for the code that starts these 16 bits, or 0 if none does.
__device__ __forceinline__ u32 look_up(const Huffman& table, int next) {
  int n = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) n += next >= table.limit[i];
  return n == 16 ? 0 : (n + 1) << 8 | table.symbols[((next >> (15 - n)) + table.offset[n]) & 255];
}

// The entropy-coded bits, most significant first. At a marker or the end it supplies zeros, and counts them.
struct Bits {
  const u8 *p, *end;
  u64 word;
  int held, invented;

  __device__ __forceinline__ void fill() {
    if (held >= 32) return;
    if (end - p >= 4) {
      u32 next = (u32)p[0] << 24 | (u32)p[1] << 16 | (u32)p[2] << 8 | p[3];
      bool has_ff = (~next - 0x01010101u) & next & 0x80808080u;
      if (!has_ff) word |= (u64)next << (32 - held), held += 32, p += 4;
    }
    for (; held < 32; held += 8) {
      u64 byte = 0;
      if (p < end && *p != 255) byte = *p++;
      else if (end - p >= 2 && p[1] == 0) byte = 255, p += 2;
      else invented += 8;
      word |= byte << (56 - held);
    }
  }

  __device__ __forceinline__ int take(int count) {
    int value = (int)((word >> 1) >> (63 - count));
    word <<= count, held -= count;
    return value;
  }

  // Steps over `marker`, which must come right after the last bit that was taken.
  __device__ __forceinline__ bool finish(int marker) {
    int unread = held - invented;
    if (unread < 0 || unread > 7 || end - p < 2 || big_endian(p) != marker) return false;
    p += 2, word = 0, held = invented = 0;
    return true;
  }
};

// One thread a tile and one symbol an iteration, so that a warp stays in step. The short codes of
// the block's first good tile go to shared memory, for every tile that has the same.
// coefficients must be zeroed.
extern "C" __global__ void huffman(const u8* __restrict__ data, const Tile* __restrict__ tiles, i64 count,
                                   const Frame* __restrict__ frames, int* statuses, short* __restrict__ coefficients) {
  __shared__ u16 short_codes[6 * 1024];
  __shared__ u8 zigzag[64];
  i64 i = thread_index(), first = i - threadIdx.x, last = min(first + blockDim.x, count);
  while (first < last && statuses[first]) first++;
  if (first == last) return;
  const Frame& common = frames[first];
  for (int j = threadIdx.x; j < 6 * 1024; j += blockDim.x) {
    u32 code = look_up(common.huffman[common.huffman_of[j >> 10]], (j & 1023) << 6);
    short_codes[j] = (code >> 8) <= 10 ? code : 0;
  }
  for (int j = threadIdx.x; j < 64; j += blockDim.x) zigzag[j] = ZIGZAG[j];
  __syncthreads();
  if (i >= count || statuses[i]) return;

  const Frame& frame = frames[i];
  const bool shares_codes = frame.huffman_hash == common.huffman_hash;
  const int luma_blocks = frame.across * frame.down, interval = frame.restart_interval;
  Bits bits = {data + frame.scan, data + tiles[i].end, 0, 0, 0};
  short* out = coefficients + tiles[i].blocks * 64;
  int left = block_count(tiles[i], frame), k = 0, in_mcu = 0, mcus = 0, restarts = 0;
  u32 dc0 = 0, dc1 = 0, dc2 = 0;
  while (left) {
    bits.fill();
    int component = in_mcu < luma_blocks ? 0 : in_mcu - luma_blocks + 1, table = 2 * component + (k > 0);
    u32 code = shares_codes ? short_codes[table * 1024 + (u32)(bits.word >> 54)] : 0;
    if (!code) code = look_up(frame.huffman[frame.huffman_of[table]], (int)(bits.word >> 48));
    int size = code & 15, run = (code >> 4) & 15;
    if (!code || (size && k + run > 63)) break;
    bits.take(code >> 8);
    int value = bits.take(size);
    if (value < ((1 << size) >> 1)) value -= (1 << size) - 1;
    if (k == 0) value = component == 0 ? dc0 += value : component == 1 ? dc1 += value : dc2 += value;
    if (k == 0 || size) {
      k += run;
      out[zigzag[k++]] = value;
    } else {
      k = run == 15 ? k + 16 : 64;
    }
    if (k < 64) continue;
    if (bits.invented > bits.held) break;
    k = 0, left--, out += 64;
    if (++in_mcu < luma_blocks + 2) continue;
    in_mcu = 0;
    if (++mcus == interval && left) {
      if (!bits.finish(0xFFD0 + (restarts++ & 7))) break;
      mcus = dc0 = dc1 = dc2 = 0;
    }
  }
  if (left || !bits.finish(0xFFD9)) statuses[i] = BAD_SCAN;
}

// The Loeffler 8-point inverse DCT in 13-bit fixed point: this rounding gives libjpeg's pixels.
// Unsigned, so that a damaged stream wraps instead of overflowing.
__device__ __forceinline__ void idct8(u32* d, int step, int shift) {
  u32 rotated = (d[2 * step] + d[6 * step]) * 4433;
  u32 low = rotated - d[6 * step] * 15137, high = rotated + d[2 * step] * 6270;
  u32 sum = (d[0] + d[4 * step]) * 8192, difference = (d[0] - d[4 * step]) * 8192;
  u32 even[4] = {sum + high, difference + low, difference - low, sum - high};
  u32 x1 = d[step], x3 = d[3 * step], x5 = d[5 * step], x7 = d[7 * step];
  u32 all = (x1 + x3 + x5 + x7) * 9633;
  u32 z17 = (x1 + x7) * 7373, z35 = (x3 + x5) * 20995;
  u32 z37 = all - (x3 + x7) * 16069, z15 = all - (x1 + x5) * 3196;
  u32 odd[4] = {x1 * 12299 - z17 + z15, x3 * 25172 - z35 + z37, x5 * 16819 - z35 + z15, x7 * 2446 - z17 + z37};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    d[i * step] = (int)(even[i] + odd[i] + (1 << (shift - 1))) >> shift;
    d[(7 - i) * step] = (int)(even[i] - odd[i] + (1 << (shift - 1))) >> shift;
  }
}

// One thread an 8x8 block, whose 64 samples replace the first half of its coefficients.
extern "C" __global__ void idct(const Tile* __restrict__ tiles, const Frame* __restrict__ frames,
                                const int* __restrict__ statuses, i64 groups_per_tile, short* coefficients) {
  u32 i = blockIdx.x / (u32)groups_per_tile;
  int block = blockIdx.x % (u32)groups_per_tile * blockDim.x + threadIdx.x;
  const Frame& frame = frames[i];
  if (statuses[i] || block >= block_count(tiles[i], frame)) return;
  int luma_blocks = frame.across * frame.down, component = max(0, block % (luma_blocks + 2) - luma_blocks + 1);
  const u8* quant = frame.quant[frame.quant_of[component]];
  int4* rows = (int4*)(coefficients + (tiles[i].blocks + block) * 64);
  u32 d[64];
#pragma unroll
  for (int y = 0; y < 8; y++) {
    int4 row = rows[y];
    int pairs[4] = {row.x, row.y, row.z, row.w};
#pragma unroll
    for (int x = 0; x < 4; x++) {
      int at = y * 8 + 2 * x;
      d[at] = (short)pairs[x] * quant[at];
      d[at + 1] = (pairs[x] >> 16) * quant[at + 1];
    }
  }
#pragma unroll
  for (int x = 0; x < 8; x++) idct8(d + x, 8, 11);
#pragma unroll
  for (int y = 0; y < 8; y++) idct8(d + 8 * y, 1, 18);
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++) {
    u32 packed[4] = {0, 0, 0, 0};
#pragma unroll
    for (int j = 0; j < 16; j++) packed[j / 4] |= (u32)clamp_byte((int)d[16 * quarter + j] + 128) << (j % 4 * 8);
    rows[quarter] = make_int4(packed[0], packed[1], packed[2], packed[3]);
  }
}

// A tile's samples as idct leaves them: blocks in scan order, 128 bytes apart.
struct Samples {
  const u8* blocks;
  int wide, tall;  // 1 where chroma is halved in that direction
  int mcus_across, chroma_width, chroma_height;

  __device__ __forceinline__ int at(int mcu_x, int mcu_y, int in_mcu, int x, int y) const {
    int block = (mcu_y * mcus_across + mcu_x) * ((1 << (wide + tall)) + 2) + in_mcu;
    return blocks[(i64)block * 128 + (y & 7) * 8 + (x & 7)];
  }

  __device__ __forceinline__ int luma(int x, int y) const {
    return at(x >> (3 + wide), y >> (3 + tall), 2 * ((y >> 3) & tall) + ((x >> 3) & wide), x, y);
  }

  __device__ __forceinline__ int stored_chroma(int plane, int x, int y) const {
    return at(x >> 3, y >> 3, (1 << (wide + tall)) + plane, x, y);
  }

  // libjpeg-turbo's triangle filter, with its alternating rounding.
  __device__ __forceinline__ int chroma(int plane, int x, int y) const {
    if (!wide) return stored_chroma(plane, x, y);
    int near_x = x >> 1, far_x = min(max(near_x + 2 * (x & 1) - 1, 0), chroma_width - 1), near_y = y >> tall;
    int near_row = 3 * stored_chroma(plane, near_x, near_y) + stored_chroma(plane, far_x, near_y);
    if (!tall) return (near_row + 1 + (x & 1)) >> 2;
    int far_y = min(max(near_y + 2 * (y & 1) - 1, 0), chroma_height - 1);
    int far_row = 3 * stored_chroma(plane, near_x, far_y) + stored_chroma(plane, far_x, far_y);
    return (3 * near_row + far_row + 8 - (x & 1)) >> 4;
  }
};

// Upsamples and converts to interleaved RGB. A tile's threads stride over its pixels.
extern "C" __global__ void colour(const Tile* __restrict__ tiles, const Frame* __restrict__ frames,
                                  const int* __restrict__ statuses, i64 groups_per_tile,
                                  const u8* __restrict__ workspace, u8* __restrict__ pixels) {
  u32 groups = groups_per_tile, i = blockIdx.x / groups;
  if (statuses[i]) return;
  const Frame& frame = frames[i];
  const int width = tiles[i].width, height = tiles[i].height, wide = frame.across - 1, tall = frame.down - 1;
  const bool is_ycbcr = frame.is_ycbcr;
  const Samples samples = {workspace + tiles[i].blocks * 128, wide, tall, mcus_over(width, frame.across),
                           (width + wide) >> wide, (height + tall) >> tall};
  u8* out = pixels + tiles[i].pixels;
  for (int p = blockIdx.x % groups * blockDim.x + threadIdx.x; p < width * height; p += groups * blockDim.x) {
    int y = p / width, x = p - y * width;
    int r = samples.luma(x, y), g = samples.chroma(0, x, y), b = samples.chroma(1, x, y);
    if (is_ycbcr) {
      int luma = r, cb = g - 128, cr = b - 128;
      r = clamp_byte(luma + ((91881 * cr + 32768) >> 16));
      g = clamp_byte(luma + ((32768 - 22554 * cb - 46802 * cr) >> 16));
      b = clamp_byte(luma + ((116130 * cb + 32768) >> 16));
    }
    out[3 * p] = r, out[3 * p + 1] = g, out[3 * p + 2] = b;
  }
}
