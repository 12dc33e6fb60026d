// Baseline JPEG, bit-exact with libjpeg-turbo: parse, huffman, idct, colour, in that order.
// A kernel that meets anything unusual sets the tile's status, and the later ones skip that tile.
//
// Where the shared tables run on to a scan header, they head one giant JPEG, as in NDPI. A tile is then a
// bare restart interval of it, with its end marker, and may be asked for at half its size.

enum Status { DECODED, BAD_HEADER, UNSUPPORTED, BAD_SCAN };

// One row of the launcher's table. The launcher has checked every range in it.
struct Tile {
  i64 start, end;                // of the stream, in data
  i64 tables_start, tables_end;  // of the stream that holds shared tables; may be empty
  i64 width, height;
  i64 is_ycbcr;      // for streams that do not say
  i64 pixels;        // first byte of the output
  i64 workspace;     // first byte of its workspace, a multiple of 128
  i64 longest_scan;  // in bytes, that its workspace can hold
};

struct Huffman {
  int limit[16];   // the next 16 bits are below limit[n] when the code has at most n + 1 bits
  int offset[16];  // from a code of n + 1 bits to its place in symbols
  u8 symbols[256];
};

// What parse reads from a tile's headers.
struct Frame {
  Huffman huffman[8];  // DC 0-3, AC 0-3
  u8 quant[4][64];     // in zigzag order
  u8 huffman_of[8];  // [2 * component + is_ac]
  u8 quant_of[4];
  int defined;     // a bit a table: Huffman 0-7, quantisation 8-11
  int across, down;  // luma blocks in an MCU
  int restart_interval, is_ycbcr, adobe_transform;
  bool has_one_set_of_codes;  // for all three components
  bool is_bare, is_halved;
  i64 scan;

  __device__ __forceinline__ int mcu_blocks() const { return across * down + 2; }
  __device__ __forceinline__ const Huffman& codes(int component, bool is_ac) const {
    return huffman[huffman_of[2 * component + is_ac]];
  }
};
static_assert(sizeof(Frame) == 3376, "jpeg.py reserves this many bytes a tile");

struct alignas(4) Summary {
  u16 dc;
  u16 stored_quads;  // a bit each; the others stand for zeros, and hold anything
};

// A tile's part of the workspace, which jpeg.py sizes. None of it needs to be zeroed.
struct Workspace {
  u64* quads;          // 16 an 8x8 block, each of four coefficients in zigzag order
  Summary* summaries;  // one a block
  int* interval_bits;  // where each restart interval starts in words, and where the last ends
  u32* words;          // the scan without stuffing and markers

  __device__ __forceinline__ Workspace(u8* memory, int blocks) {
    quads = (u64*)memory, summaries = (Summary*)(quads + 16 * blocks);
    interval_bits = (int*)(summaries + blocks), words = (u32*)(interval_bits + blocks);
  }
};

__device__ __forceinline__ int big_endian(const u8* p) { return p[0] << 8 | p[1]; }

__device__ __forceinline__ int mcus_over(i64 pixels, int blocks) { return ((int)pixels + 8 * blocks - 1) / (8 * blocks); }

__device__ __forceinline__ int block_count(const Tile& tile, const Frame& frame) {
  const i64 coded_width = tile.width << (int)frame.is_halved;
  return mcus_over(coded_width, frame.across) * mcus_over(tile.height, frame.down) * frame.mcu_blocks();
}

__device__ __forceinline__ int component_at(int in_mcu, int mcu_blocks) { return max(0, in_mcu + 3 - mcu_blocks); }

__device__ Status read_quant_tables(const u8* p, int size, Frame& frame) {
  for (; size >= 65; p += 65, size -= 65) {
    if (p[0] > 3) return UNSUPPORTED;
    for (int i = 0; i < 64; i++) frame.quant[p[0]][i] = p[1 + i];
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
    frame.defined |= 1 << slot;
    p += 17 + count, size -= 17 + count;
  }
  return size ? BAD_HEADER : DECODED;
}

__device__ bool same_codes(const Huffman& a, const Huffman& b) {
  if (&a == &b) return true;
  for (int n = 0; n < 16; n++)
    if (a.limit[n] != b.limit[n]) return false;
  for (int i = 0, count = a.limit[15] + a.offset[15]; i < count; i++)
    if (a.symbols[i] != b.symbols[i]) return false;
  return true;
}

// sof and sos are the bodies of the frame and scan headers, 15 and 10 bytes long.
__device__ Status read_layout(const u8* sof, const u8* sos, const Tile& tile, Frame& frame) {
  if (sof[0] != 8 || sof[5] != 3 || sos[0] != 3 || sos[7] != 0 || sos[8] != 63 || sos[9] != 0) return UNSUPPORTED;
  if ((sof[7] != 0x11 && sof[7] != 0x21 && sof[7] != 0x22) || sof[10] != 0x11 || sof[13] != 0x11) return UNSUPPORTED;
  if (sof[6] == sof[9] || sof[6] == sof[12] || sof[9] == sof[12]) return UNSUPPORTED;
  frame.across = sof[7] >> 4, frame.down = sof[7] & 15, frame.has_one_set_of_codes = true;
  const int width = frame.is_bare ? 8 * frame.across * frame.restart_interval : big_endian(sof + 3);
  const int height = frame.is_bare ? 8 * frame.down : big_endian(sof + 1);
  frame.is_halved = frame.is_bare && sof[7] == 0x11 && width == 2 * tile.width && height == 2 * tile.height;
  if (!frame.is_halved && (width != tile.width || height != tile.height)) return UNSUPPORTED;
  // libjpeg-turbo upsamples images narrower than five pixels differently.
  if (width < 5) return UNSUPPORTED;
  for (int c = 0; c < 3; c++) {
    int quant = sof[8 + 3 * c], dc = sos[2 + 2 * c] >> 4, ac = sos[2 + 2 * c] & 15;
    if (sos[1 + 2 * c] != sof[6 + 3 * c] || (quant | dc | ac) > 3) return UNSUPPORTED;
    int needed = 256 << quant | 1 << dc | 16 << ac;
    if ((frame.defined & needed) != needed) return BAD_HEADER;
    frame.quant_of[c] = quant, frame.huffman_of[2 * c] = dc, frame.huffman_of[2 * c + 1] = 4 + ac;
    for (int is_ac = 0; is_ac < 2; is_ac++)
      frame.has_one_set_of_codes &= same_codes(frame.codes(0, is_ac), frame.codes(c, is_ac));
  }
  if (frame.adobe_transform >= 0) frame.is_ycbcr = frame.adobe_transform != 0;
  else if (sof[6] == 'R' && sof[9] == 'G' && sof[12] == 'B') frame.is_ycbcr = 0;
  else frame.is_ycbcr = frame.across > 1 || tile.is_ycbcr;
  return DECODED;
}

// Walks a stream's segments up to its scan, which the shared one need not have.
__device__ Status read_stream(const u8* data, i64 at, i64 end, bool is_shared, const Tile& tile, Frame& frame) {
  if (end - at < 2 || big_endian(data + at) != 0xFFD8) return BAD_HEADER;
  const u8* sof = nullptr;
  for (at += 2; end - at >= 2;) {
    int marker = big_endian(data + at);
    if (marker == 0xFFD9 && is_shared && !sof) return DECODED;
    if (end - at < 4) break;
    int size = big_endian(data + at + 2) - 2;
    const u8* body = data + at + 4;
    at += 4 + size;
    if (size < 0 || at > end) break;
    Status status = DECODED;
    if (marker == 0xFFDB) status = read_quant_tables(body, size, frame);
    else if (marker == 0xFFC4) status = read_huffman_tables(body, size, frame);
    else if (marker == 0xFFDD && size == 2) frame.restart_interval = big_endian(body);
    else if ((marker == 0xFFC0 || marker == 0xFFC1) && size == 15 && !sof) sof = body;
    else if (marker == 0xFFDA && size == 10 && sof && (!is_shared || at == end))
      return frame.scan = at, frame.is_bare = is_shared, read_layout(sof, body, tile, frame);
    else if (marker == 0xFFEE && size >= 12 && big_endian(body) == ('A' << 8 | 'd')) frame.adobe_transform = body[11];
    else if (marker != 0xFFFE && (marker & 0xFFF0) != 0xFFE0) status = UNSUPPORTED;
    if (status) return status;
  }
  return BAD_HEADER;
}

__device__ Status read_bare_scan(const u8* data, const Tile& tile, Frame& frame) {
  frame.scan = tile.start;
  const int last = tile.end - tile.start >= 2 ? big_endian(data + tile.end - 2) : 0;
  return (last & ~7) == 0xFFD0 || last == 0xFFD9 ? DECODED : BAD_SCAN;
}

// One thread a tile.
extern "C" __global__ void parse(const u8* data, const Tile* tiles, i64 count, Frame* frames, int* statuses) {
  i64 i = thread_index();
  if (i >= count) return;
  const Tile tile = tiles[i];
  Frame& frame = frames[i];
  frame.defined = frame.restart_interval = 0, frame.adobe_transform = -1, frame.is_bare = false;
  Status status = DECODED;
  if (tile.tables_end > tile.tables_start) status = read_stream(data, tile.tables_start, tile.tables_end, true, tile, frame);
  if (!status) status = frame.is_bare ? read_bare_scan(data, tile, frame) : read_stream(data, tile.start, tile.end, false, tile, frame);
  statuses[i] = status;
}

// Huffman decoding gives a tile a block of threads, and each thread a part of the scan. A decoder that
// starts at a wrong bit soon synchronises with the right one. So every thread skims its part from a
// guess, then again from where its neighbour ended, until no start changes; only then does it decode.
const int HUFFMAN_THREADS = 256;  // as in jpeg.py
// Shorter parts cost more rounds than they save. Finding the place in the MCU too takes longer.
const int MIN_PART_BITS = 512, MIN_MIXED_PART_BITS = 1024;

// The sum of values[first] to values[end - 1]. At this length one barrier and a loop beat a tree.
template <class T>
__device__ __forceinline__ T sum_of(const T* values, int first, int end) {
  T sum = {};
  for (int i = first; i < end; i++) sum += values[i];
  return sum;
}

__device__ __forceinline__ int next_in_cycle(int place, int period) { return place + 1 == period ? 0 : place + 1; }

// Passes on the data bytes and the markers whose last byte is in [p, end), a part of `scan`.
template <class OnByte, class OnMarker>
__device__ __forceinline__ void read_stuffed(const u8* scan, const u8* p, const u8* end, OnByte on_byte, OnMarker on_marker) {
  bool escaped = p > scan && p[-1] == 255;
  auto read = [&](u32 byte) {
    if (escaped && byte) on_marker(byte);
    else if (byte != 255) on_byte(escaped ? 255 : byte);
    escaped = byte == 255;
  };
  for (; p < end && (u64)p % 4; p++) read(*p);
  for (; end - p >= 4; p += 4) {
    u32 word = *(const u32*)p;
#pragma unroll
    for (int i = 0; i < 4; i++) read(word >> 8 * i & 255);
  }
  for (; p < end; p++) read(*p);
}

// Copies the scan's data to space.words and notes where each interval starts. False for this thread
// if it finds a marker wrong or missing.
__device__ __forceinline__ bool unstuff(const u8* scan, int size, int intervals, bool is_bare, const Workspace& space) {
  __shared__ int byte_counts[HUFFMAN_THREADS], marker_counts[HUFFMAN_THREADS];
  const int thread = threadIdx.x, part_bytes = (size / (4 * HUFFMAN_THREADS) + 1) * 4;
  const u8 *from = scan + min(thread * part_bytes, size), *to = scan + min((thread + 1) * part_bytes, size);
  int bytes = 0, markers = 0;
  read_stuffed(scan, from, to, [&](u32) { bytes++; }, [&](u32) { markers++; });
  byte_counts[thread] = bytes, marker_counts[thread] = markers;
  __syncthreads();

  int at = sum_of(byte_counts, 0, thread), ended = sum_of(marker_counts, 0, thread);
  // Words shared with a neighbour are written a byte at a time.
  const int whole_from = (at + 3) & ~3, whole_to = (at + bytes) & ~3;
  u32 word = 0;
  bool sound = true;
  auto copy = [&](u32 byte) {
    word = word << 8 | byte;
    if (at < whole_from || at >= whole_to) ((u8*)space.words)[at ^ 3] = byte;
    else if ((at & 3) == 3) space.words[at >> 2] = word;
    at++;
  };
  auto end_interval = [&](int marker) {
    // A bare scan has no marker but the one that parse saw at its end.
    if (++ended > intervals) {
      sound &= !is_bare;
      return;
    }
    sound &= is_bare || marker == (ended == intervals ? 0xD9 : 0xD0 + ((ended - 1) & 7));
    space.interval_bits[ended] = 8 * at;
  };
  read_stuffed(scan, from, to, copy, end_interval);
  if (thread == 0) space.interval_bits[0] = 0;
  return sound && (thread < HUFFMAN_THREADS - 1 || ended >= intervals);
}

// What a code means. Never zero.
struct Symbol {
  u32 packed;

  __device__ __forceinline__ static Symbol of(int code_bits, int value_bits, int advance) {
    return {(u32)(advance << 9 | value_bits << 5 | (code_bits + value_bits))};
  }
  __device__ __forceinline__ int bits() const { return packed & 31; }  // of the code and the value after it
  __device__ __forceinline__ int value_bits() const { return packed >> 5 & 15; }
  __device__ __forceinline__ int advance() const { return packed >> 9; }  // in coefficients, its own included
};

// The symbol whose code starts the 16 bits `next`. Raises `length` to that code's, or to 17 if there
// is none: the symbol is then a value beyond the block, which no valid scan has.
__device__ __forceinline__ Symbol look_up(const Huffman& table, bool is_ac, int next, int& length) {
  while (length <= 16 && next >= table.limit[length - 1]) length++;
  if (length > 16) return Symbol::of(1, 1, 65);
  int symbol = table.symbols[(next >> (16 - length)) + table.offset[length - 1]], run = symbol >> 4, size = symbol & 15;
  bool ends_block = is_ac && !size && run != 15;
  return Symbol::of(length, size, ends_block ? 64 : run + 1);
}

// A component's symbols by the next bits, or zero where those do not decide. Long AC codes crowd
// together at the top, so from LONG_FROM on there is an entry for every 16 bits.
const int DC_BITS = 8, AC_BITS = 10, LONG_FROM = 0xFE00;
const int SHORT_ENTRIES = LONG_FROM >> (16 - AC_BITS), AC_ENTRIES = SHORT_ENTRIES + 0x10000 - LONG_FROM;
struct Shortcuts {
  u16 entries[AC_ENTRIES + (1 << DC_BITS)];

  __device__ __forceinline__ void fill(const Huffman& dc, const Huffman& ac) {
    fill_range(0, SHORT_ENTRIES, ac, true, 0, AC_BITS);
    fill_range(SHORT_ENTRIES, AC_ENTRIES, ac, true, LONG_FROM, 16);
    fill_range(AC_ENTRIES, AC_ENTRIES + (1 << DC_BITS), dc, false, 0, DC_BITS);
  }

  __device__ __forceinline__ void fill_range(int first, int end, const Huffman& table, bool is_ac, int from, int bits) {
    for (int i = first + threadIdx.x, length = 1; i < end; i += HUFFMAN_THREADS) {
      Symbol symbol = look_up(table, is_ac, from + ((i - first) << (16 - bits)), length);
      entries[i] = length <= bits ? symbol.packed : 0;
    }
  }

  __device__ __forceinline__ Symbol find(bool is_ac, int next) const {
    int ac = max(next >> (16 - AC_BITS), next - LONG_FROM + SHORT_ENTRIES), dc = AC_ENTRIES + (next >> (16 - DC_BITS));
    return {entries[is_ac ? ac : dc]};
  }
};

// The unstuffed scan, most significant bit first.
struct Bits {
  const u32* words;
  int at;
  u32 high, low;

  __device__ __forceinline__ Bits(const u32* all, int from) : words(all), at(from) {
    high = words[at >> 5], low = words[(at >> 5) + 1];
  }

  __device__ __forceinline__ u32 peek() const { return __funnelshift_l(low, high, at); }

  __device__ __forceinline__ void skip(int count) {
    int before = at;
    at += count;
    if ((at ^ before) & 32) high = low, low = words[(at >> 5) + 1];
  }

  // The signed value that follows the code of `symbol`, which comes next.
  __device__ __forceinline__ int value_of(Symbol symbol) const {
    int mask = (1 << symbol.value_bits()) - 1, value = peek() >> (32 - symbol.bits()) & mask;
    return value > mask >> 1 ? value : value - mask;
  }
};

// A restart interval, or a whole scan that has none.
struct Interval {
  int bit, end_bit, block, end_block;
};

// The start of an 8x8 block.
struct Boundary {
  int bit, in_mcu;
};

// Each component's latest DC value. Unsigned, so that a damaged stream wraps instead of overflowing.
struct Predictors {
  u32 first, second, third;

  __device__ __forceinline__ u32 add(int component, u32 difference) {
    first += component == 0 ? difference : 0;
    second += component == 1 ? difference : 0;
    third += component == 2 ? difference : 0;
    return of(component);
  }
  __device__ __forceinline__ u32 of(int component) const { return component == 0 ? first : component == 1 ? second : third; }
  __device__ __forceinline__ void operator+=(const Predictors& other) {
    first += other.first, second += other.second, third += other.third;
  }
};

// Its loops take one symbol an iteration, whatever the block, so that a warp stays in step.
struct Decoder {
  const Frame& frame;
  const Shortcuts* shortcuts;
  Workspace space;
  int mcu_blocks;

  __device__ __forceinline__ Symbol next_symbol(const Bits& bits, int component, bool is_ac) const {
    int next = bits.peek() >> 16, length = 1;
    Symbol symbol = shortcuts[component].find(is_ac, next);
    return symbol.packed ? symbol : look_up(frame.codes(component, is_ac), is_ac, next, length);
  }

  // Moves `boundary` over the blocks that start before bit `limit`, and counts them. Damage is passed
  // over, since a wrong guess looks the same.
  __device__ __forceinline__ int skim(Boundary& boundary, int limit) const {
    // With one set of codes nothing would ever correct a wrong place in the MCU, and nothing depends on it.
    const int period = frame.has_one_set_of_codes ? 1 : mcu_blocks;
    Bits bits(space.words, boundary.bit);
    int in_mcu = boundary.in_mcu, blocks = 0, k = 0;
    while ((k > 0) | (bits.at < limit)) {
      Symbol symbol = next_symbol(bits, component_at(in_mcu, mcu_blocks), k > 0);
      bits.skip(symbol.bits());
      k += symbol.advance();
      if (k >= 64) k = 0, blocks++, in_mcu = next_in_cycle(in_mcu, period);
    }
    boundary = {bits.at, in_mcu};
    return blocks;
  }

  // Writes the blocks from `block`, which starts at `bit`, up to `end_block`. False if they are damaged.
  __device__ __forceinline__ bool decode(const Interval& interval, int bit, int block, int end_block, Predictors& dc) const {
    if (block >= end_block) return true;
    Bits bits(space.words, bit);
    int in_mcu = block % mcu_blocks, k = 0, difference = 0, quad = 0, stored_quads = 0;
    u64 values = 0;
    bool sound = true;
    auto store_quad = [&]() {
      space.quads[block * 16 + quad] = values;
      stored_quads |= 1 << quad, values = 0;
    };
    while ((k > 0) | ((block < end_block) & (bits.at < interval.end_bit))) {
      const int component = component_at(in_mcu, mcu_blocks);
      const Symbol symbol = next_symbol(bits, component, k > 0);
      const int value = bits.value_of(symbol), place = k + symbol.advance() - 1;
      bits.skip(symbol.bits());
      if (k == 0) difference = value;
      k = place + 1;
      if (place < 64) {
        if (place >> 2 != quad) store_quad();
        quad = place >> 2, values |= (u64)(u16)value << 16 * (place & 3);
      } else {
        sound &= !value;
      }
      if (k >= 64) {
        store_quad();
        space.summaries[block++] = {(u16)dc.add(component, difference), (u16)stored_quads};
        k = quad = stored_quads = 0, in_mcu = next_in_cycle(in_mcu, mcu_blocks);
      }
    }
    const int unread = interval.end_bit - bits.at;
    return sound && block == end_block && unread >= 0 && (end_block < interval.end_block || unread < 8);
  }

  __device__ __forceinline__ void add_to_dc(int block, int end_block, const Predictors dc) const {
    for (int in_mcu = block % mcu_blocks; block < end_block; block++, in_mcu = next_in_cycle(in_mcu, mcu_blocks))
      space.summaries[block].dc += dc.of(component_at(in_mcu, mcu_blocks));
  }

  // Every thread calls this, for one of the `parts` parts of an interval, or for an empty interval.
  __device__ __forceinline__ bool decode_together(const Interval& interval, int part, int parts) const {
    __shared__ Boundary ends[HUFFMAN_THREADS];
    __shared__ int block_counts[HUFFMAN_THREADS];
    __shared__ Predictors dc_sums[HUFFMAN_THREADS];
    const int thread = threadIdx.x, part_bits = (interval.end_bit - interval.bit) / parts;
    // No start depends on the last part.
    const bool is_last = part == parts - 1;
    Boundary start = {interval.bit + part * part_bits, 0};
    const int limit = start.bit + part_bits;
    bool is_stale = !is_last;
    do {
      if (is_stale) {
        Boundary end = start;
        block_counts[thread] = skim(end, limit), ends[thread] = end;
      }
      __syncthreads();
      const Boundary found = part ? ends[thread - 1] : start;
      is_stale = !is_last && (found.bit != start.bit || found.in_mcu != start.in_mcu);
      start = found;
    } while (__syncthreads_count(is_stale));

    const int block = interval.block + sum_of(block_counts, thread - part, thread);
    const int end_block = is_last ? interval.end_block : min(block + block_counts[thread], interval.end_block);
    Predictors dc = {};
    const bool sound = decode(interval, start.bit, block, end_block, dc);
    dc_sums[thread] = dc;
    if (__syncthreads_count(!sound)) return false;
    if (part) add_to_dc(block, end_block, sum_of(dc_sums, thread - part, thread));
    return true;
  }
};

extern "C" __launch_bounds__(HUFFMAN_THREADS) __global__ void huffman(
    const u8* __restrict__ data, const Tile* __restrict__ tiles, const Frame* __restrict__ frames, int* statuses,
    u8* workspace) {
  __shared__ Shortcuts shortcuts[3];
  if (statuses[blockIdx.x]) return;
  const Tile& tile = tiles[blockIdx.x];
  const Frame& frame = frames[blockIdx.x];
  const int thread = threadIdx.x, blocks = block_count(tile, frame);
  const int interval_blocks = frame.restart_interval ? frame.restart_interval * frame.mcu_blocks() : blocks;
  const int intervals = (blocks + interval_blocks - 1) / interval_blocks;
  const Workspace space(workspace + tile.workspace, blocks);
  auto interval_at = [&](int n) -> Interval {
    return {space.interval_bits[n], space.interval_bits[n + 1], n * interval_blocks, min((n + 1) * interval_blocks, blocks)};
  };

  for (int c = 0; c < 3; c++) shortcuts[c].fill(frame.codes(c, false), frame.codes(c, true));
  bool sound = unstuff(data + frame.scan, min(tile.end - frame.scan, tile.longest_scan), intervals, frame.is_bare, space);
  if (!__syncthreads_count(!sound)) {
    const Decoder decoder = {frame, shortcuts, space, frame.mcu_blocks()};
    const int min_part_bits = frame.has_one_set_of_codes ? MIN_PART_BITS : MIN_MIXED_PART_BITS;
    const int parts = min(space.interval_bits[intervals] / min_part_bits, HUFFMAN_THREADS) / intervals;
    if (parts > 1) {
      const int n = thread / parts;
      sound = decoder.decode_together(n < intervals ? interval_at(n) : Interval{}, thread % parts, parts);
    } else {
      for (int n = thread; n < intervals; n += HUFFMAN_THREADS) {
        const Interval interval = interval_at(n);
        Predictors dc = {};
        sound &= decoder.decode(interval, interval.bit, interval.block, interval.end_block, dc);
      }
    }
  }
  if (!sound) statuses[blockIdx.x] = BAD_SCAN;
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

// The same from eight coefficients to four samples, each the mean of two, as libjpeg scales by a half.
__device__ __forceinline__ void idct4(u32* d, int step, int shift) {
  u32 level = d[0] * 16384, swing = d[2 * step] * 15137 - d[6 * step] * 6270;
  u32 x1 = d[step], x3 = d[3 * step], x5 = d[5 * step], x7 = d[7 * step];
  u32 even[2] = {level + swing, level - swing};
  u32 odd[2] = {x1 * 20995 + x3 * 7373 - x5 * 4926 - x7 * 4176, x1 * 8697 - x3 * 17799 + x5 * 11893 - x7 * 1730};
#pragma unroll
  for (int i = 0; i < 2; i++) {
    d[i * step] = (int)(even[i] + odd[i] + (1 << (shift - 1))) >> shift;
    d[(3 - i) * step] = (int)(even[i] - odd[i] + (1 << (shift - 1))) >> shift;
  }
}

// One thread an 8x8 block, whose 64 samples replace the first half of its coefficients. A halved block
// has only the top left 4x4.
template <bool IS_HALVED>
__device__ __forceinline__ void transform_block(const Tile* tiles, const Frame* frames, const int* statuses,
                                                i64 groups_per_tile, u8* workspace) {
  constexpr u8 ZIGZAG[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
                             41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
                             30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
  u32 i = blockIdx.x / (u32)groups_per_tile;
  int block = blockIdx.x % (u32)groups_per_tile * blockDim.x + threadIdx.x;
  const Frame& frame = frames[i];
  if (statuses[i] || frame.is_halved != IS_HALVED || block >= block_count(tiles[i], frame)) return;
  const u8* quant = frame.quant[frame.quant_of[component_at(block % frame.mcu_blocks(), frame.mcu_blocks())]];
  const Workspace space(workspace + tiles[i].workspace, block_count(tiles[i], frame));
  const Summary summary = space.summaries[block];
  u64* quads = space.quads + 16 * block;
  u32 d[64];
#pragma unroll
  for (int quad = 0; quad < 16; quad++) {
    const u64 values = summary.stored_quads >> quad & 1 ? quads[quad] : 0;
#pragma unroll
    for (int j = 0; j < 4; j++) d[ZIGZAG[4 * quad + j]] = (short)(values >> 16 * j) * quant[4 * quad + j];
  }
  d[0] = (short)summary.dc * quant[0];
  if (IS_HALVED) {
#pragma unroll
    for (int x = 0; x < 8; x++) idct4(d + x, 8, 12);
#pragma unroll
    for (int y = 0; y < 4; y++) idct4(d + 8 * y, 1, 19);
  } else {
#pragma unroll
    for (int x = 0; x < 8; x++) idct8(d + x, 8, 11);
#pragma unroll
    for (int y = 0; y < 8; y++) idct8(d + 8 * y, 1, 18);
  }
#pragma unroll
  for (int quarter = 0; quarter < (IS_HALVED ? 2 : 4); quarter++) {
    u32 packed[4] = {0, 0, 0, 0};
#pragma unroll
    for (int j = 0; j < 16; j++) packed[j / 4] |= (u32)clamp_byte((int)d[16 * quarter + j] + 128) << (j % 4 * 8);
    ((int4*)quads)[quarter] = make_int4(packed[0], packed[1], packed[2], packed[3]);
  }
}

// Two kernels, as one with a branch takes half as many registers again.
extern "C" __global__ void idct(const Tile* __restrict__ tiles, const Frame* __restrict__ frames,
                                const int* __restrict__ statuses, i64 groups_per_tile, u8* workspace) {
  transform_block<false>(tiles, frames, statuses, groups_per_tile, workspace);
}

extern "C" __global__ void idct_halved(const Tile* __restrict__ tiles, const Frame* __restrict__ frames,
                                       const int* __restrict__ statuses, i64 groups_per_tile, u8* workspace) {
  transform_block<true>(tiles, frames, statuses, groups_per_tile, workspace);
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
  const bool is_ycbcr = frame.is_ycbcr, is_halved = frame.is_halved;
  const Samples samples = {workspace + tiles[i].workspace, wide, tall, mcus_over(width, frame.across),
                           (width + wide) >> wide, (height + tall) >> tall};
  u8* out = pixels + tiles[i].pixels;
  for (int p = blockIdx.x % groups * blockDim.x + threadIdx.x; p < width * height; p += groups * blockDim.x) {
    int y = p / width, x = p - y * width;
    if (is_halved) x += x & ~3;  // four samples to a block, in a single row of blocks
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
