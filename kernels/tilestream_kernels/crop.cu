// Crops square windows from decoded source tiles. The same pass resizes them, measures their focus and their
// background, and normalises their stain.

// One row of the launcher's table, which has checked every range in it.
struct Window {
  int x, y;  // within its first source tile
  int span;  // source pixels a side
  int tile_width, tile_height;
  int sources, columns;  // its source tiles in row order: where they start in the list, and how many make a row
  int taps, tap_stride;  // its resampling table
  int cutoff[3];         // a pixel at least this bright in every channel is background
  int focus_step;        // source pixels between the samples of the focus score; 0 leaves it unmeasured
};

// A Vahadane transform. With two stains the non-negative lasso has a closed form.
struct Stain {
  float source[2][3];  // unit vectors
  float target[2][3];  // each times its concentration gain
  float log_background[3];
  float sparsity;  // negative: leave the pixels as they are
};

template <int N>
__device__ __forceinline__ void apply_stain(const Stain& stain, int (&pixels)[N][3]) {
  if (stain.sparsity < 0) return;
  float cosine = 0;
#pragma unroll
  for (int c = 0; c < 3; c++) cosine += stain.source[0][c] * stain.source[1][c];
  const float scale = 1.f / (1.f - cosine * cosine);
#pragma unroll
  for (int n = 0; n < N; n++) {
    int* rgb = pixels[n];
    float along_h = -stain.sparsity, along_e = -stain.sparsity;
#pragma unroll
    for (int c = 0; c < 3; c++) {
      float density = fmaxf(stain.log_background[c] - __logf(max(rgb[c], 1)), 0.f);
      along_h += stain.source[0][c] * density, along_e += stain.source[1][c] * density;
    }
    // Where the other stain's concentration is negative, `along` is the smaller value and the right one.
    float h = fmaxf(fminf((along_h - cosine * along_e) * scale, along_h), 0.f);
    float e = fmaxf(fminf((along_e - cosine * along_h) * scale, along_e), 0.f);
#pragma unroll
    for (int c = 0; c < 3; c++) rgb[c] = (int)(255.f * __expf(-h * stain.target[0][c] - e * stain.target[1][c]) + .5f);
  }
}

// A block makes a square patch of the output, and each of its threads a run of pixels down one column.
const int PATCH = 32, RUN = 8, THREADS = PATCH * PATCH / RUN;  // as in crop.py
const int BLOCKS_PER_SM = 7;  // more would make the compiler spill many registers
const int SLAB_ROWS = 128, ROWS_AT_ONCE = 4, WEIGHT_BITS = 22, HALF = 1 << (WEIGHT_BITS - 1);

// A pixel of a window. It moves across source tiles without dividing, and looks one up only to read it.
struct Cursor {
  const u8* pixels;
  const i64* source;  // where the current tile starts in pixels
  int x, y, width, height, columns;

  __device__ __forceinline__ Cursor(const u8* all, const i64* sources, const Window& window, int from_x, int from_y) {
    width = window.tile_width, height = window.tile_height, columns = window.columns;
    x = window.x + from_x, y = window.y + from_y;
    const int column = (u32)x / width, row = (u32)y / height;
    pixels = all, source = sources + window.sources + row * columns + column;
    x -= column * width, y -= row * height;
  }

  __device__ __forceinline__ const u8* pixel() const { return pixels + *source + 3 * (y * width + x); }

  // These move no further than onto the next tile's edge.
  __device__ __forceinline__ void right() {
    if (++x == width) x = 0, source++;
  }
  __device__ __forceinline__ void down(int rows) {
    if ((y += rows) == height) y = 0, source += columns;
  }

  // This one moves across any number of tiles.
  __device__ __forceinline__ void move(int dx, int dy) {
    for (x += dx; x >= width; x -= width) source++;
    for (y += dy; y >= height; y -= height) source += columns;
  }
};

// The focus score divides a window into 4 x 4 cells, and samples it along 16 rows and 16 columns.
const int FOCUS_CELLS = 4, FOCUS_LINES = 16, FOCUS_REACH = 3;  // as in crop.py
static_assert(THREADS == 2 * FOCUS_LINES * FOCUS_CELLS, "each thread takes the part of one line that is in one cell");

__device__ __forceinline__ u64 fourth_power(int value) {
  const u32 square = value * value;
  return (u64)square * square;
}

// Adds to each cell's two sums: the fourth powers of the second differences of R + 2G + B, over one step and
// over three. All threads of one block call this.
__device__ __forceinline__ void add_focus_sums(const u8* pixels, const i64* sources, const Window& window, u64* sums) {
  const int step = window.focus_step, length = (window.span / step - 2 * FOCUS_REACH) / FOCUS_CELLS;
  if (length <= 0) return;
  const int line = threadIdx.x % FOCUS_LINES, part = threadIdx.x / FOCUS_LINES % FOCUS_CELLS;
  const bool is_column = threadIdx.x >= THREADS / 2;
  const int across = (2 * line + 1) * window.span / (2 * FOCUS_LINES), along = part * length * step;
  Cursor cursor(pixels, sources, window, is_column ? across : along, is_column ? along : across);
  int grey[2 * FOCUS_REACH + 1] = {};
  u64 fine = 0, coarse = 0;
  for (int n = -2 * FOCUS_REACH; n < length; n++) {
#pragma unroll
    for (int k = 0; k < 2 * FOCUS_REACH; k++) grey[k] = grey[k + 1];
    const u8* pixel = cursor.pixel();
    grey[2 * FOCUS_REACH] = pixel[0] + 2 * pixel[1] + pixel[2];
    cursor.move(is_column ? 0 : step, is_column ? step : 0);
    if (n < 0) continue;
    fine += fourth_power(grey[FOCUS_REACH - 1] - 2 * grey[FOCUS_REACH] + grey[FOCUS_REACH + 1]);
    coarse += fourth_power(grey[0] - 2 * grey[FOCUS_REACH] + grey[2 * FOCUS_REACH]);
  }
  const int band = line / (FOCUS_LINES / FOCUS_CELLS);
  u64* cell = sums + 2 * (is_column ? part * FOCUS_CELLS + band : band * FOCUS_CELLS + part);
  atomicAdd(cell, fine), atomicAdd(cell + 1, coarse);
}

// Past the last of `rows` rows, the run repeats it.
__device__ __forceinline__ void copy_run(Cursor cursor, int rows, int (&run)[RUN][3]) {
#pragma unroll
  for (int n = 0; n < RUN; n++) {
    const u8* pixel = cursor.pixel();
#pragma unroll
    for (int c = 0; c < 3; c++) run[n][c] = pixel[c];
    cursor.down(n + 1 < rows);
  }
}

// One output's row of a resampling table.
struct Taps {
  const int* row;

  __device__ __forceinline__ int first() const { return row[0]; }
  __device__ __forceinline__ int count() const { return row[1]; }
  __device__ __forceinline__ int end() const { return first() + count(); }
  __device__ __forceinline__ int weight(int tap) const { return row[2 + tap]; }
};

// Filters `rows` rows rightwards from the cursor, into one column of the slab. Rows of one source tile
// go several at once, which shares each tap's weight and address and overlaps the loads.
__device__ __forceinline__ void resize_rows(Cursor cursor, int rows, Taps taps, u32* column) {
  while (rows > 0) {
    const int taken = min(min(rows, ROWS_AT_ONCE), cursor.height - cursor.y);
    int sums[ROWS_AT_ONCE][3];
#pragma unroll
    for (int n = 0; n < ROWS_AT_ONCE; n++) sums[n][0] = sums[n][1] = sums[n][2] = HALF;
    Cursor tap = cursor;
    const u8* pixel = tap.pixel();
#pragma unroll 1
    for (int t = 0; t < taps.count(); t++, tap.right(), pixel += 3) {
      if (tap.x == 0) pixel = tap.pixel();
#pragma unroll
      for (int n = 0; n < ROWS_AT_ONCE; n++) {
        const u8* below = pixel + (u32)(3 * cursor.width * min(n, taken - 1));
#pragma unroll
        for (int c = 0; c < 3; c++) sums[n][c] += below[c] * taps.weight(t);
      }
    }
#pragma unroll
    for (int n = 0; n < ROWS_AT_ONCE; n++) {
      u32 packed = 0;
#pragma unroll
      for (int c = 0; c < 3; c++) packed |= clamp_byte(sums[n][c] >> WEIGHT_BITS) << (8 * c);
      if (n < taken) column[n * PATCH] = packed;
    }
    cursor.down(taken), rows -= taken, column += taken * PATCH;
  }
}

// Resizing goes along rows, rounds to bytes, then goes down columns, as Pillow does. Rows pass through
// shared memory a slab at a time, so any scale fits. The run starts at (x, y), in the patch that starts at row top.
__device__ __forceinline__ void resize_run(const u8* pixels, const i64* sources, const Window& window, const int* table,
                                           int size, int top, int x, int y, int (&run)[RUN][3]) {
  __shared__ u32 slab[SLAB_ROWS * PATCH];
  const int lines = THREADS / PATCH, line = threadIdx.x / PATCH;
  u32* column = slab + threadIdx.x % PATCH;
  auto taps_of = [&](int output) { return Taps{table + min(output, size - 1) * window.tap_stride}; };
#pragma unroll
  for (int n = 0; n < RUN; n++) run[n][0] = run[n][1] = run[n][2] = HALF;

  const int end_row = taps_of(top + PATCH - 1).end();
  for (int start = taps_of(top).first(); start < end_row; start += SLAB_ROWS) {
    const int rows = min(SLAB_ROWS, end_row - start);
    const int rows_per_line = ((rows - 1) / (lines * ROWS_AT_ONCE) + 1) * ROWS_AT_ONCE, from = line * rows_per_line;
    if (from < rows) {
      const Cursor cursor(pixels, sources, window, taps_of(x).first(), start + from);
      resize_rows(cursor, min(rows_per_line, rows - from), taps_of(x), column + from * PATCH);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < RUN; n++) {
      const Taps taps = taps_of(y + n);
      const int offset = taps.first() - start, end = min(taps.count(), rows - offset);
#pragma unroll 1
      for (int t = max(0, -offset); t < end; t++) {
        const int packed = column[(offset + t) * PATCH];
#pragma unroll
        for (int c = 0; c < 3; c++) run[n][c] += (packed >> (8 * c) & 255) * taps.weight(t);
      }
    }
    if (start + SLAB_ROWS < end_row) __syncthreads();
  }
#pragma unroll
  for (int n = 0; n < RUN; n++) {
#pragma unroll
    for (int c = 0; c < 3; c++) run[n][c] = clamp_byte(run[n][c] >> WEIGHT_BITS);
  }
}

// background and focus_sums must be zeroed; stains may be null.
extern "C" __launch_bounds__(THREADS, BLOCKS_PER_SM) __global__ void crop(
    const u8* __restrict__ pixels, const i64* __restrict__ sources, const Window* __restrict__ windows,
    const int* __restrict__ taps, const Stain* __restrict__ stains, i64 output_size, u8* __restrict__ images,
    int* background, u64* focus_sums) {
  __shared__ int background_counts[THREADS];
  const int size = output_size;
  const u32 across = (size + PATCH - 1) / PATCH, i = blockIdx.x / (across * across), patch = blockIdx.x % (across * across);
  const int top = patch / across * PATCH, x = patch % across * PATCH + threadIdx.x % PATCH, y = top + threadIdx.x / PATCH * RUN;
  // Threads past the edge repeat its work, so that all reach every barrier, and keep no rows.
  const int rows = x < size ? size - y : 0;
  const Window window = windows[i];
  if (patch == 0 && window.focus_step)
    add_focus_sums(pixels, sources, window, focus_sums + (i64)i * 2 * FOCUS_CELLS * FOCUS_CELLS);

  int run[RUN][3];
  if (window.span == size) copy_run(Cursor(pixels, sources, window, min(x, size - 1), min(y, size - 1)), rows, run);
  else resize_run(pixels, sources, window, taps + window.taps, size, top, x, y, run);

  int found = 0;
#pragma unroll
  for (int n = 0; n < RUN; n++)
    found += n < rows && run[n][0] >= window.cutoff[0] && run[n][1] >= window.cutoff[1] && run[n][2] >= window.cutoff[2];
  background_counts[threadIdx.x] = found;
  if (__syncthreads_count(found) && threadIdx.x == 0) {
    for (int other = 1; other < THREADS; other++) found += background_counts[other];
    atomicAdd(background + i, found);
  }

  if (rows <= 0) return;
  if (stains) apply_stain(stains[i], run);
  u8* out = images + (((i64)i * size + y) * size + x) * 3;
#pragma unroll
  for (int n = 0; n < RUN; n++, out += 3 * size) {
    if (n < rows) out[0] = run[n][0], out[1] = run[n][1], out[2] = run[n][2];
  }
}

// The transform alone, in place, with one Stain an image. One thread a pixel.
extern "C" __global__ void recolour(u8* images, const Stain* __restrict__ stains, i64 pixels_per_image, i64 total) {
  i64 i = thread_index();
  if (i >= total) return;
  int rgb[1][3] = {{images[3 * i], images[3 * i + 1], images[3 * i + 2]}};
  apply_stain(stains[i / pixels_per_image], rgb);
#pragma unroll
  for (int c = 0; c < 3; c++) images[3 * i + c] = rgb[0][c];
}
