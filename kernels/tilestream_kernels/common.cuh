// Put before every .cu file. Kernels use one-dimensional grids, i64 scalars and no warp intrinsics,
// so that the same source compiles for the host in tests.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

__device__ __forceinline__ i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ __forceinline__ int clamp_byte(int value) { return value < 0 ? 0 : value > 255 ? 255 : value; }
