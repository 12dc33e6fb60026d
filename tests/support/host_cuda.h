// Enough of CUDA to run our kernels on the host. Blocks run one after another. The threads of a block
// that uses barriers are fibers, resumed in alternating order so that a missing barrier shows.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __constant__ const
#define __shared__ static
#define __launch_bounds__(...)
#define __logf logf
#define __expf expf
#define __popc __builtin_popcount
#define __clz __builtin_clz
#define __ffsll __builtin_ffsll
using std::max;
using std::min;

struct alignas(16) int4 { int x, y, z, w; };
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
template <class T>
T atomicAdd(T* address, T value) { return (*address += value) - value; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace host {
const int MAX_THREADS = 256, STACK_BYTES = 1 << 16;
struct Context { void* words[5]; };
static Context scheduler, fibers[MAX_THREADS];
static bool finished[MAX_THREADS];
static int votes, counted_votes;
static void (*body)();
static long long* words;

// swapcontext would make a system call at every switch, and AddressSanitizer would clear the fiber's stack each time.
#define SWITCHES __attribute__((noipa, no_sanitize("address"))) static void
SWITCHES resume(Context& context) { __builtin_longjmp(context.words, 1); }
SWITCHES switch_context(Context& from, Context& to) {
  if (!__builtin_setjmp(from.words)) resume(to);
}

static void run_fiber() {
  for (;;) {
    switch_context(fibers[threadIdx.x], scheduler);
    body();
    finished[threadIdx.x] = true;
  }
}

SWITCHES start_fiber() {
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = malloc(STACK_BYTES), start.uc_stack.ss_size = STACK_BYTES;
  makecontext(&start, run_fiber, 0);
  if (!__builtin_setjmp(scheduler.words)) setcontext(&start);
}

static void run_block() {
  unsigned threads = blockDim.x;
  std::fill_n(finished, threads, false);
  threadIdx.x = votes = 0;
  switch_context(scheduler, fibers[0]);
  if (finished[0]) {  // no barrier: the other threads need no fibers
    for (threadIdx.x = 1; threadIdx.x < threads; threadIdx.x++) body();
    return;
  }
  for (unsigned round = 0;; round++) {
    for (unsigned n = round ? 0 : 1; n < threads; n++) {
      threadIdx.x = round && (round + blockIdx.x) % 2 ? threads - 1 - n : n;
      switch_context(scheduler, fibers[threadIdx.x]);
    }
    unsigned done = std::count(finished, finished + threads, true);
    if (done == threads) return;
    if (done) abort();  // some threads left while others wait at a barrier
    counted_votes = std::exchange(votes, 0);
  }
}

template <class... A, std::size_t... I>
void call(void (*kernel)(A...), std::index_sequence<I...>) {
  static_assert(((std::is_pointer_v<A> || std::is_same_v<A, long long>) && ...), "launchers pass pointers and i64");
  kernel((A)words[I]...);
}

template <class... A>
constexpr std::size_t arity(void (*)(A...)) { return sizeof...(A); }

template <auto kernel>
int launch(int blocks, int threads, long long* arguments, int count) {
  if (count != arity(kernel) || threads > MAX_THREADS) return 1;
  if (!body)
    for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; threadIdx.x++) start_fiber();
  words = arguments, blockDim.x = threads;
  body = [] { call(kernel, std::make_index_sequence<arity(kernel)>{}); };
  for (blockIdx.x = 0; blockIdx.x < (unsigned)blocks; blockIdx.x++) run_block();
  return 0;
}
}  // namespace host

inline int __syncthreads_count(int vote) {
  host::votes += vote != 0;
  host::switch_context(host::fibers[threadIdx.x], host::scheduler);
  return host::counted_votes;
}
inline void __syncthreads() { __syncthreads_count(0); }

#define EXPORT(kernel)                                                                     \
  extern "C" int launch_##kernel(int blocks, int threads, long long* words, int count) {   \
    return host::launch<kernel>(blocks, threads, words, count);                            \
  }
