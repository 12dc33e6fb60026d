// Cuts square windows out of decoded source tiles; resizes, measures background and recolours on the way.

// One row of the launcher's table, which has checked every range in it.
struct Window {
  int x, y;  // within its first source tile
  int span;  // source pixels a side
  int tile_width, tile_height;
  int sources, columns;  // its source tiles in row order: where they start in the list, and how many make a row
  int taps, tap_stride;  // its resampling table
  int cutoff[3];         // a pixel at least this bright in every channel is background
};

// A Vahadane transform. With two stains the non-negative lasso has a closed form.
struct Stain {
  float source[2][3];  // unit vectors
  float target[2][3];  // each times its concentration gain
  float log_glass[3];
  float sparsity;  // negative: leave the pixels as they are
};

__device__ __forceinline__ void apply_stain(const Stain& stain, int* rgb) {
  if (stain.sparsity < 0) return;
  float along_h = -stain.sparsity, along_e = -stain.sparsity, cosine = 0;
#pragma unroll
  for (int c = 0; c < 3; c++) {
    float density = fmaxf(stain.log_glass[c] - __logf(max(rgb[c], 1)), 0.f);
    along_h += stain.source[0][c] * density, along_e += stain.source[1][c] * density;
    cosine += stain.source[0][c] * stain.source[1][c];
  }
  float scale = 1.f / (1.f - cosine * cosine);
  // Where the other stain's share is negative, `along` is the smaller value and the right one.
  float h = fmaxf(fminf((along_h - cosine * along_e) * scale, along_h), 0.f);
  float e = fmaxf(fminf((along_e - cosine * along_h) * scale, along_e), 0.f);
#pragma unroll
  for (int c = 0; c < 3; c++) rgb[c] = (int)(255.f * __expf(-h * stain.target[0][c] - e * stain.target[1][c]) + .5f);
}

// Walks rightwards along one row of a window, across its source tiles.
struct Row {
  const u8* pixels;
  const i64* source;  // where the current tile starts in pixels
  int x, width, row_start;

  __device__ __forceinline__ Row(const u8* all, const i64* sources, const Window& window, int from_x, int y) {
    from_x += window.x, y += window.y;
    int column = from_x / window.tile_width, row = y / window.tile_height;
    pixels = all, source = sources + window.sources + row * window.columns + column;
    width = window.tile_width, x = from_x - column * width, row_start = (y - row * window.tile_height) * width;
  }

  __device__ __forceinline__ void next(int* rgb) {
    const u8* pixel = pixels + *source + 3 * (row_start + x);
#pragma unroll
    for (int c = 0; c < 3; c++) rgb[c] = pixel[c];
    if (++x == width) x = 0, source++;
  }
};

const int PATCH_WIDTH = 32, PATCH_HEIGHT = 8, SLAB_ROWS = 32, WEIGHT_BITS = 22, HALF = 1 << (WEIGHT_BITS - 1);

// One thread an output pixel, one block a 32 x 8 patch. background must be zeroed; stains may be null.
// Resizing goes along rows, rounds to bytes, then goes down columns, as Pillow does. Rows pass through
// shared memory a slab at a time, so any scale fits.
extern "C" __global__ void cut(const u8* __restrict__ pixels, const i64* __restrict__ sources,
                               const Window* __restrict__ windows, const int* __restrict__ taps,
                               const Stain* __restrict__ stains, i64 output_size, u8* __restrict__ images,
                               int* background) {
  __shared__ u32 slab[SLAB_ROWS][PATCH_WIDTH];
  const int size = output_size, across = (size + PATCH_WIDTH - 1) / PATCH_WIDTH;
  const u32 patches = across * ((size + PATCH_HEIGHT - 1) / PATCH_HEIGHT), i = blockIdx.x / patches;
  const int patch = blockIdx.x % patches, lane = threadIdx.x % PATCH_WIDTH, line = threadIdx.x / PATCH_WIDTH;
  const int top = patch / across * PATCH_HEIGHT;
  const bool inside = patch % across * PATCH_WIDTH + lane < size && top + line < size;
  // Threads past the edge repeat its work, so that all reach every barrier.
  const int x = min(patch % across * PATCH_WIDTH + lane, size - 1), y = min(top + line, size - 1);
  const Window window = windows[i];

  int rgb[3];
  if (window.span == size) {
    Row(pixels, sources, window, x, y).next(rgb);
  } else {
    const int* table = taps + window.taps;
    const int *x_taps = table + x * window.tap_stride, *y_taps = table + y * window.tap_stride;
    const int* bottom_taps = table + min(top + PATCH_HEIGHT - 1, size - 1) * window.tap_stride;
    const int end_row = bottom_taps[0] + bottom_taps[1];
    int sum[3] = {HALF, HALF, HALF};
    for (int start = table[top * window.tap_stride]; start < end_row; start += SLAB_ROWS) {
      const int end = min(start + SLAB_ROWS, end_row);
      for (int row = start + line; row < end; row += PATCH_HEIGHT) {
        Row source(pixels, sources, window, x_taps[0], row);
        int row_sum[3] = {HALF, HALF, HALF};
        for (int t = 0; t < x_taps[1]; t++) {
          source.next(rgb);
#pragma unroll
          for (int c = 0; c < 3; c++) row_sum[c] += rgb[c] * x_taps[2 + t];
        }
        u32 packed = 0;
#pragma unroll
        for (int c = 0; c < 3; c++) packed |= clamp_byte(row_sum[c] >> WEIGHT_BITS) << (8 * c);
        slab[row - start][lane] = packed;
      }
      __syncthreads();
      for (int row = max(start, y_taps[0]); row < min(end, y_taps[0] + y_taps[1]); row++) {
        int packed = slab[row - start][lane], weight = y_taps[2 + row - y_taps[0]];
#pragma unroll
        for (int c = 0; c < 3; c++) sum[c] += (packed >> (8 * c) & 255) * weight;
      }
      __syncthreads();
    }
#pragma unroll
    for (int c = 0; c < 3; c++) rgb[c] = clamp_byte(sum[c] >> WEIGHT_BITS);
  }

  bool is_background = rgb[0] >= window.cutoff[0] && rgb[1] >= window.cutoff[1] && rgb[2] >= window.cutoff[2];
  int found = __syncthreads_count(inside && is_background);
  if (threadIdx.x == 0 && found) atomicAdd(background + i, found);
  if (!inside) return;
  if (stains) apply_stain(stains[i], rgb);
#pragma unroll
  for (int c = 0; c < 3; c++) images[(((i64)i * size + y) * size + x) * 3 + c] = rgb[c];
}

// The transform alone, in place, with one Stain an image. One thread a pixel.
extern "C" __global__ void recolour(u8* images, const Stain* __restrict__ stains, i64 pixels_per_image, i64 total) {
  i64 i = thread_index();
  if (i >= total) return;
  int rgb[3] = {images[3 * i], images[3 * i + 1], images[3 * i + 2]};
  apply_stain(stains[i / pixels_per_image], rgb);
#pragma unroll
  for (int c = 0; c < 3; c++) images[3 * i + c] = rgb[c];
}
