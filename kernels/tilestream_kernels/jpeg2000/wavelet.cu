// JPEG 2000 wavelet coefficients to RGB (T.800 Annexes F and G), for images whose origin is (0, 0).
//
//   synthesise_bands   one level of the inverse transform: four bands to the next level's LL
//   synthesise_pixels  the last level and the colour transform, so that no full-size plane is ever stored
//
// A thread block builds one patch of all three components: along the rows into shared memory, then down
// the columns in registers. The 5/3 transform also runs on floats, which hold its integers exactly.

#define PATCH_WIDTH 64
#define PATCH_HEIGHT 32
#define RUN 8     // samples that a thread makes at a time
#define MARGIN 4  // coefficients that it needs on either side of them
#define SPAN (RUN + 2 * MARGIN)
#define THREADS (PATCH_WIDTH * PATCH_HEIGHT / RUN)

enum Storage { EMPTY, SHORT, FLOAT, SYNTHESISED };
enum Colour { RGB, TRANSFORMED, YCBCR };
enum Orientation { LL, HL, LH, HH };

// `BAND` in headers.py.
struct alignas(16) Band {
  i64 samples;  // byte offset among the coefficients, or among the synthesised bands
  float step;
  short width, height;
  u8 storage, reversible;
  u8 for_the_host[14];
};

// `PATCH` in schedule.py.
struct alignas(16) Patch {
  i64 pixels;
  int bands[3];  // the first of each component's four, or -1 if it has no level this deep
  short x, y;
  u8 shift_x, shift_y, colour;
};

// A patch of one component with its upper and lower margins. The odd length spreads columns over the banks.
typedef float Rows[PATCH_HEIGHT + 2 * MARGIN][PATCH_WIDTH + 1];

// One component at one level. A side with no high-pass samples is not transformed.
struct Level {
  const Band* bands;
  int width, height, shift_x, shift_y;
  bool splits_x, splits_y, reversible;

  __device__ __forceinline__ Level(const Patch& patch, int component, const Band* all_bands) {
    bands = all_bands + patch.bands[component];
    width = bands[LL].width + bands[HL].width, height = bands[LL].height + bands[LH].height;
    shift_x = component ? patch.shift_x : 0, shift_y = component ? patch.shift_y : 0;
    splits_x = bands[HL].width, splits_y = bands[LH].height, reversible = bands[LL].reversible;
  }
};

// Whole-sample symmetric extension of 0..n-1, for n >= 2. It keeps the parity of i.
__device__ __forceinline__ int mirror(int i, int n) {
  while ((u32)i >= (u32)n) i = i < 0 ? -i : 2 * (n - 1) - i;
  return i;
}

// v holds interleaved coefficients, low-pass first, of which v[0] is not used. The middle RUN become samples.
__device__ __forceinline__ void lift(float (&v)[SPAN], bool reversible) {
  if (reversible) {
#pragma unroll
    for (int i = MARGIN; i <= MARGIN + RUN; i += 2) v[i] -= floorf((v[i - 1] + v[i + 1] + 2) * 0.25f);
#pragma unroll
    for (int i = MARGIN + 1; i < MARGIN + RUN; i += 2) v[i] += floorf((v[i - 1] + v[i + 1]) * 0.5f);
    return;
  }
  // The high gain is 1 / K as OpenJPEG rounds it, which brings the result closest to OpenSlide's.
  const float low_gain = 1.230174105f, high_gain = 13318.0f / 16384;
  const float weights[4] = {0.443506852f, 0.882911075f, -0.052980118f, -1.586134342f};
#pragma unroll
  for (int i = 1; i < SPAN; i++) v[i] *= i & 1 ? high_gain : low_gain;
#pragma unroll
  for (int step = 0; step < 4; step++)
#pragma unroll
    for (int i = 2 + step; i < SPAN - 1 - step; i += 2) v[i] -= weights[step] * (v[i - 1] + v[i + 1]);
}

// Fills the places in v of one parity, for the run that starts at sample x.
template <int PARITY, class T>
__device__ __forceinline__ void load_run(const T* row, float step, int x, const Level& level, float (&v)[SPAN]) {
  if (!level.splits_x) {
#pragma unroll
    for (int k = 0; k < RUN; k++) v[MARGIN + k] = step * row[min(x + k, level.width - 1)];
    return;
  }
#pragma unroll
  for (int k = 2 - PARITY; k < SPAN; k += 2) {
    // Only the margins need a true reflection. What lies further out affects no sample of the image.
    int i = abs(x + k - MARGIN);
    i = level.width > MARGIN ? max(min(i, 2 * (level.width - 1) - i), PARITY) : mirror(i, level.width);
    v[k] = step * row[i >> 1];
  }
}

struct Sources {
  const Band* bands;
  const u8 *coefficients, *synthesised;

  template <int PARITY>
  __device__ __forceinline__ void load(const Band& band, int x, int y, const Level& level, float (&v)[SPAN]) const {
    const u8* samples = (band.storage == SYNTHESISED ? synthesised : coefficients) + band.samples;
    if (band.storage == SHORT) load_run<PARITY>((const short*)samples + y * band.width, band.step, x, level, v);
    else if (band.storage != EMPTY) load_run<PARITY>((const float*)samples + y * band.width, band.step, x, level, v);
  }
};

__device__ __forceinline__ void synthesise_rows(const Patch& patch, const Sources& sources, Rows* rows) {
  const int runs_across = PATCH_WIDTH / RUN, runs = runs_across * (PATCH_HEIGHT + 2 * MARGIN);
#pragma unroll 1
  for (int i = threadIdx.x; i < 3 * runs; i += THREADS) {
    int component = i / runs, row = i % runs / runs_across, column = i % runs_across * RUN;
    if (patch.bands[component] < 0) continue;
    const Level level(patch, component, sources.bands);
    int x = (patch.x >> level.shift_x) + column, y = (patch.y >> level.shift_y) + row - MARGIN;
    bool in_patch = column < PATCH_WIDTH >> level.shift_x && row < (PATCH_HEIGHT >> level.shift_y) + 2 * MARGIN;
    if (!in_patch || x >= level.width || y >= level.height + MARGIN) continue;

    y = level.splits_y ? mirror(y, level.height) : max(min(y, level.height - 1), 0);
    const Band* pair = level.bands + (level.splits_y && y & 1 ? LH : LL);
    float v[SPAN] = {};
    sources.load<0>(pair[0], x, y >> level.splits_y, level, v);
    sources.load<1>(pair[1], x, y >> level.splits_y, level, v);
    if (level.reversible) {
#pragma unroll
      for (int k = 1; k < SPAN; k++) v[k] = truncf(v[k]);
    }
    if (level.splits_x) lift(v, level.reversible);
#pragma unroll
    for (int k = 0; k < RUN; k++) rows[component][row][column + k] = v[MARGIN + k];
  }
}

// The run from row y of a patch, which is even. Rows that nobody wrote reach only samples that nobody uses.
__device__ __forceinline__ void synthesise_column(const Rows& rows, int x, int y, const Level& level,
                                                  float (&v)[SPAN]) {
#pragma unroll
  for (int k = 1; k < SPAN; k++) v[k] = rows[y + k][x];
  if (level.splits_y) lift(v, level.reversible);
}

extern "C" __launch_bounds__(THREADS) __global__ void synthesise_bands(
    const Patch* __restrict__ patches, i64 first, const Band* __restrict__ bands, const u8* __restrict__ coefficients,
    u8* synthesised) {
  __shared__ Rows rows[3];
  const Patch& patch = patches[first + blockIdx.x];
  synthesise_rows(patch, {bands, coefficients, synthesised}, rows);
  __syncthreads();

  int column = threadIdx.x % PATCH_WIDTH, row = threadIdx.x / PATCH_WIDTH * RUN;
  for (int component = 0; component < 3; component++) {
    if (patch.bands[component] < 0) continue;
    const Level level(patch, component, bands);
    int x = (patch.x >> level.shift_x) + column, y = (patch.y >> level.shift_y) + row;
    bool in_patch = column < PATCH_WIDTH >> level.shift_x && row < PATCH_HEIGHT >> level.shift_y;
    if (!in_patch || x >= level.width || y >= level.height) continue;

    float v[SPAN];
    synthesise_column(rows[component], column, row, level, v);
    float* out = (float*)(synthesised + level.bands[4 + LL].samples) + y * level.width + x;
#pragma unroll
    for (int k = 0; k < RUN; k++)
      if (y + k < level.height) out[k * level.width] = v[MARGIN + k];
  }
}

// Samples are centred on zero.
__device__ __forceinline__ float round_sample(float value) { return fminf(fmaxf(rintf(value), -128.0f), 127.0f); }

// A container's YCbCr is converted from bytes, as any decoder would hand it over. The stream's own is not rounded.
__device__ __forceinline__ void store_pixel(float y, float cb, float cr, int colour, bool reversible, u8* out) {
  if (colour == YCBCR) y = round_sample(y), cb = round_sample(cb), cr = round_sample(cr);
  float rgb[3] = {y, cb, cr};
  if (colour == TRANSFORMED && reversible) {
    rgb[1] = y - floorf((cb + cr) * 0.25f), rgb[0] = cr + rgb[1], rgb[2] = cb + rgb[1];
  } else if (colour != RGB) {
    rgb[0] = y + 1.402f * cr, rgb[1] = y - 0.34413f * cb - 0.71414f * cr, rgb[2] = y + 1.772f * cb;
  }
#pragma unroll
  for (int channel = 0; channel < 3; channel++) out[channel] = (u8)((int)round_sample(rgb[channel]) + 128);
}

// Subsampled chroma is repeated, as OpenSlide does it.
extern "C" __launch_bounds__(THREADS) __global__ void synthesise_pixels(
    const Patch* __restrict__ patches, i64 first, const Band* __restrict__ bands, const u8* __restrict__ coefficients,
    const u8* __restrict__ synthesised, u8* __restrict__ pixels) {
  __shared__ Rows rows[3];
  const Patch& patch = patches[first + blockIdx.x];
  synthesise_rows(patch, {bands, coefficients, synthesised}, rows);
  __syncthreads();

  const Level luma(patch, 0, bands);
  int column = threadIdx.x % PATCH_WIDTH, row = threadIdx.x / PATCH_WIDTH * RUN;
  int x = patch.x + column, y = patch.y + row;
  if (x >= luma.width || y >= luma.height) return;
  float v[3][SPAN];
#pragma unroll
  for (int component = 0; component < 3; component++) {
    const Level level(patch, component, bands);
    synthesise_column(rows[component], column >> level.shift_x, row >> level.shift_y, level, v[component]);
    if (level.shift_y) {
#pragma unroll
      for (int k = RUN - 1; k > 0; k--) v[component][MARGIN + k] = v[component][MARGIN + k / 2];
    }
  }
  u8* out = pixels + patch.pixels + 3 * (y * luma.width + x);
#pragma unroll
  for (int k = 0; k < RUN; k++)
    if (y + k < luma.height)
      store_pixel(v[0][MARGIN + k], v[1][MARGIN + k], v[2][MARGIN + k], patch.colour, luma.reversible,
                  out + 3 * k * luma.width);
}
