// tcgen05 with cta_group::1, for Hopper. Tensor memory lies in global memory, and MMAs wait in a queue.
// Work is done by a whole warp or by one thread, never by a part of a warp: syncing on __activemask() hung.

typedef unsigned u32;
typedef unsigned long long u64;
#define API extern "C" __device__ __noinline__
#define LOCAL static __device__
#define REQUIRE(condition, fault) \
  if (!(condition)) __assertfail(fault, "tcgen05.cu", __LINE__, "emulator", 1)

// A block holds a slot while it has tensor memory. Two blocks on each of 132 SMs never wait for each other's.
enum { LANES = 128, COLUMNS = 512, SLOTS = 288, QUEUE = 256 };
enum { AT_ISSUE, AT_COMMIT, AT_WAIT };  // the mode: when an MMA runs, from the earliest legal moment to the last
enum { F16, F8, COMMIT };
enum { LOADS, STORES };
constexpr long long PATIENCE_NS = 4'000'000'000, HELP_NS = 200'000;

struct Op { u64 a, b; u32 kind, d, idesc, a_in_tmem, accumulate, barrier; };
struct __align__(16) Slot {
  u32 tmem[LANES][COLUMNS];
  float b[256][32];  // the running MMA's B, decoded
  Op queue[QUEUE];
  // The cells of a tcgen05.ld or st are poisoned until its wait: a bit a column, by warp and half of its lanes.
  volatile u32 poison[2][32][2][COLUMNS / 32];
  volatile u32 poisoners[2];       // a bit for each warp that has any
  volatile u32 head, tail, owned;  // owned: a bit for each 32 columns
  u32 running, pushing;            // locks
  volatile u64 owner, progress;    // progress: the time of the last operation
};
__device__ Slot emu_slots[SLOTS];
__device__ u32 emu_mode;  // shim.c sets it

LOCAL u32 lane() { u32 r; asm("mov.u32 %0, %%laneid;" : "=r"(r)); return r; }
LOCAL u32 cluster() { u32 r; asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(r)); return r; }
LOCAL u64 grid() { u64 r; asm("mov.u64 %0, %%gridid;" : "=l"(r)); return r; }
LOCAL u64 now() { u64 r; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(r)); return r; }
LOCAL u32 warp() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) / 32; }
LOCAL u32 block() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
LOCAL u64 identity() { return grid() << 32 | block() + 1; }
LOCAL Slot& slot() { return emu_slots[block() % SLOTS]; }
LOCAL void sync(bool whole_warp) { if (whole_warp) __syncwarp(); }
LOCAL bool is_stuck(Slot& s) { const u64 last = s.progress; return last && (long long)(now() - last) > PATIENCE_NS; }
LOCAL void arrive(u32 at) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(at) : "memory"); }

// ---- The two descriptors of tcgen05.mma

LOCAL u32 field(u64 word, u32 first, u32 count) { return word >> first & ((1u << count) - 1); }

struct Idesc {
  u32 a_format, b_format, a_mn, b_mn, n, m, supported;
  __device__ Idesc(u32 w)
      : a_format(field(w, 7, 3)), b_format(field(w, 10, 3)), a_mn(field(w, 15, 1)), b_mn(field(w, 16, 1)),
        n(field(w, 17, 6) * 8), m(field(w, 24, 5) * 16),
        // Dense, an fp32 accumulator, no negation or shift, and the reserved bits clear.
        supported(field(w, 2, 5) == 4 && a_format < 2 && b_format < 2 && !field(w, 13, 2) &&
                  !field(w, 23, 1) && !field(w, 29, 3)) {}
};

// Version 1, no base offset, a relative leading offset, and a swizzle of 16-byte atoms or none.
LOCAL bool is_supported(u64 descriptor) { return field(descriptor, 46, 16) == 1; }

// Where element (mn, k) of an operand lies in shared memory.
LOCAL u32 smem_address(u64 descriptor, bool mn_major, u32 bytes, u32 mn, u32 k) {
  const u32 start = field(descriptor, 0, 14) * 16, leading = field(descriptor, 16, 14) * 16;
  const u32 stride = field(descriptor, 32, 14) * 16, swizzle = field(descriptor, 62, 2);
  const u32 log_width = swizzle ? 8 - swizzle : 4, width = 1u << log_width;
  // An atom is 8 rows of `width` bytes. x runs along a row, and y across the rows.
  const u32 x = (mn_major ? mn : k) * bytes, y = mn_major ? k : mn;
  const bool swapped = mn_major && !swizzle;
  const u32 address = start + x % width + y % 8 * width + (x >> log_width) * (swapped ? stride : leading) +
                      y / 8 * (swapped ? leading : stride);
  return address ^ (address >> 3 & (width - 16));  // of the address itself, and not of the offset
}

// ---- Tensor memory

LOCAL u32 span(u32 column, u32 count) { return (2u << (column + count - 1) / 32) - (1u << column / 32); }

LOCAL bool is_allocated(Slot& s, u32 column, u32 count) {
  return s.owner == identity() && column + count <= COLUMNS && !(span(column, count) & ~s.owned);
}

// Those of columns 32 * word to 32 * word + 31 that lie in a range.
LOCAL u32 columns_in(u32 word, u32 column, u32 count) {
  const int first = min(max(int(column - 32 * word), 0), 32), end = min(max(int(column + count - 32 * word), 0), 32);
  return (1ull << end) - (1ull << first);
}

// Whether one of `warps` has yet to wait for its `access` to these columns, in these halves of its lanes.
LOCAL __noinline__ bool is_poisoned(Slot& s, u32 access, u32 warps, u32 halves, u32 column, u32 count) {
  u32 found = 0;
  for (warps &= s.poisoners[access]; warps; warps &= warps - 1)
#pragma unroll 1
    for (u32 at = column / 32 * 2; at / 2 * 32 < column + count; at++)
      if (halves >> at % 2 & 1)
        found |= s.poison[access][__ffs(warps) - 1][at % 2][at / 2] & columns_in(at / 2, column, count);
  return found;
}

API void emu_alloc(u32 result, u32 count) {
  Slot& s = slot();
  REQUIRE(cluster() == 1, "clusters are not emulated");
  REQUIRE(count >= 32 && count <= COLUMNS && __popc(count) == 1, "tcgen05.alloc of an illegal count");
  if (lane() == 0 && s.owner != identity()) {
    while (atomicCAS((u64*)&s.owner, 0, identity())) {
      REQUIRE(!is_stuck(s), "an earlier block never freed its tensor memory");
      __nanosleep(10'000);
    }
    __threadfence();
  }
  __syncwarp();
  u32 column = 0;
  while (column < COLUMNS && (s.owned & span(column, count))) column += count;
  REQUIRE(column < COLUMNS, "tcgen05.alloc of more than is free");
  for (u32 e = lane(); e < LANES * count; e += 32) s.tmem[e / count][column + e % count] = ~0u;  // NaN
  __syncwarp();
  if (lane() == 0) {
    s.owned = s.owned | span(column, count), s.progress = now();
    *(u32*)__cvta_shared_to_generic(result) = column;
  }
  __syncwarp();
}

// For tcgen05.ld and st: the first cell of the `lanes` x `columns` at `address`, which this poisons.
// A warp's own accesses need no wait between them: they are pipelined, or depend on each other.
API u32* emu_access(u32 access, u32 address, u32 lanes, u32 columns) {
  Slot& s = slot();
  const u32 row = address >> 16, column = address & 0xffff, me = 1u << warp();
  const u32 halves = lanes == 32 ? 3 : 1 << row / 16 % 2, others = 0x11111111u << warp() % 4 & ~me;
  REQUIRE(address == __shfl_sync(~0u, address, 0), "the lanes of a tcgen05.ld or st differ in its address");
  REQUIRE(row / 32 == warp() % 4 && row % lanes == 0, "tcgen05.ld or st outside the warp's own lanes");
  REQUIRE(is_allocated(s, column, columns), "tcgen05.ld or st outside the allocation");
  if (lane() == 0) {
    REQUIRE(!is_poisoned(s, STORES, others, halves, column, columns),
            "tcgen05.ld or st before the tcgen05.wait::st of its cells");
    REQUIRE(access == LOADS || !is_poisoned(s, LOADS, others, halves, column, columns),
            "tcgen05.st before the tcgen05.wait::ld of its cells");
    atomicOr((u32*)&s.poisoners[access], me);
  }
  __syncwarp();
  volatile u32& word = s.poison[access][warp()][lane() % 2][lane() / 2];
  if (halves >> lane() % 2 & 1) word = word | columns_in(lane() / 2, column, columns);
  return &s.tmem[row][column];
}

// It takes its time, so that a warp which was signalled before the wait finds the cells still poisoned.
API void emu_wait(u32 access) {
  Slot& s = slot();
  if (__any_sync(~0u, s.owner == identity() && s.poisoners[access] >> warp() & 1)) {
    __nanosleep(100'000);
    s.poison[access][warp()][lane() % 2][lane() / 2] = 0;
    if (lane() == 0) atomicAnd((u32*)&s.poisoners[access], ~(1u << warp()));
    __threadfence_block();
  }
  __syncwarp();
}

// ---- The MMA

LOCAL float decode(const void* p, u32 bytes, u32 format) {
  u32 bits = bytes == 2 ? *(const unsigned short*)p : *(const unsigned char*)p;
  if (bytes == 2 && format == 1) return __uint_as_float(bits << 16);  // bf16
  if (bytes == 1 && format == 1) bits <<= 8;                          // e5m2
  if (bytes == 1 && format == 0) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"((unsigned short)bits));
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

// D = A B^T, or D += A B^T
template <u32 BYTES> LOCAL void multiply(Slot& s, const Op op, bool whole_warp) {
  constexpr u32 K = 32 / BYTES;
  const u32 me = whole_warp ? lane() : 0, size = whole_warp ? 32 : 1;
  const Idesc i(op.idesc);
  const auto smem = [](u32 address) { return (const char*)__cvta_shared_to_generic(address); };
  for (u32 e = me; e < i.n * K; e += size)
    s.b[e / K][e % K] = decode(smem(smem_address(op.b, i.b_mn, BYTES, e / K, e % K)), BYTES, i.b_format);
  sync(whole_warp);
  for (u32 m = me; m < i.m; m += size) {
    const u32 row = i.m == 64 ? m / 16 * 32 + m % 16 : m;
    float a[K];
#pragma unroll
    for (u32 k = 0; k < K; k++)
      a[k] = decode(op.a_in_tmem ? (const char*)&s.tmem[(op.a >> 16) + row][op.a & 0xffff] + k * BYTES
                                 : smem(smem_address(op.a, i.a_mn, BYTES, m, k)), BYTES, i.a_format);
    float* d = (float*)&s.tmem[(op.d >> 16) + row][op.d & 0xffff];
#pragma unroll 1
    for (u32 n = 0; n < i.n; n += 8) {
      float sum[8];
      for (u32 j = 0; j < 8; j++) sum[j] = op.accumulate ? d[n + j] : 0;
      for (u32 j = 0; j < 8; j++)
        for (u32 k = 0; k < K; k++) sum[j] += a[k] * s.b[n + j][k];
      for (u32 j = 0; j < 8; j++) d[n + j] = sum[j];
    }
  }
}

// Run the queue, in order, up to `end`. The caller holds `running`.
LOCAL __noinline__ void run(Slot& s, u32 end, bool whole_warp) {
  const bool leader = !whole_warp || lane() == 0;
  for (u32 at = s.head; at != end; at++) {
    const Op op = s.queue[at % QUEUE];
    if (op.kind == F16) multiply<2>(s, op, whole_warp);
    if (op.kind == F8) multiply<1>(s, op, whole_warp);
    __threadfence_block();
    sync(whole_warp);
    if (leader && op.kind == COMMIT) arrive(op.barrier);
    if (leader) s.head = at + 1, s.progress = now();
  }
  sync(whole_warp);
}

LOCAL bool try_lock(u32& lock) { const bool won = !atomicExch(&lock, 1); __threadfence_block(); return won; }
LOCAL void lock(u32& lock) { while (!try_lock(lock)) __nanosleep(1000); }
LOCAL void unlock(u32& lock) { __threadfence_block(); atomicExch(&lock, 0); }

// A thread is ten times slower than a warp, so it first leaves the queue to any warp that is waiting.
LOCAL void drain(Slot& s) {
  for (const u64 start = now(); s.head != s.tail && now() - start < HELP_NS;) __nanosleep(1000);
  lock(s.running);
  run(s, s.tail, false);
  unlock(s.running);
}

LOCAL void push(Slot& s, const Op& op, bool run_now) {
  lock(s.pushing);
  if (s.tail - s.head == QUEUE) drain(s);
  s.queue[s.tail % QUEUE] = op;
  __threadfence_block();
  s.tail = s.tail + 1;
  unlock(s.pushing);
  if (run_now) drain(s);
}

API void emu_mma(u32 kind, u32 d, u32 a_in_tmem, u64 a, u64 b, u32 idesc, u32 disabled_lanes, u32 accumulate) {
  Slot& s = slot();
  const Idesc i(idesc);
  const u32 column = d & 0xffff, halves = i.m == 128 ? 3 : 1 << (d >> 20);
  REQUIRE(i.supported && !disabled_lanes, "tcgen05.mma of a kind that is not emulated");
  REQUIRE((i.m == 64 || i.m == 128) && i.n && i.n <= 256 && i.n % (i.m / 8) == 0, "tcgen05.mma of an illegal shape");
  REQUIRE((d >> 16 == 0 || (i.m == 64 && d >> 16 == 16)) && is_allocated(s, column, i.n),
          "tcgen05.mma with D outside the allocation");
  REQUIRE(!a_in_tmem || (!i.a_mn && a >> 16 == d >> 16 && is_allocated(s, a & 0xffff, 8)),
          "tcgen05.mma with A transposed in tensor memory, or outside the allocation");
  REQUIRE((a_in_tmem || is_supported(a)) && is_supported(b), "a shared-memory descriptor that is not emulated");
  REQUIRE(!is_poisoned(s, LOADS, ~0u, halves, column, i.n), "tcgen05.mma before the tcgen05.wait::ld of D");
  REQUIRE(!is_poisoned(s, STORES, ~0u, halves, column, i.n) &&
          !(a_in_tmem && is_poisoned(s, STORES, ~0u, halves, a & 0xffff, 8)),
          "tcgen05.mma before the tcgen05.wait::st of A or D");
  push(s, {a, b, kind, d, idesc, a_in_tmem, accumulate}, emu_mode == AT_ISSUE);
}

API void emu_commit(u32 barrier) {
  Slot& s = slot();
  if (s.owner != identity()) return arrive(barrier);
  push(s, {0, 0, COMMIT, 0, 0, 0, 0, barrier}, emu_mode != AT_WAIT);
}

LOCAL bool is_due(const Op& op, u32 awaited) {
  return emu_mode == AT_ISSUE || (op.kind == COMMIT && (emu_mode == AT_COMMIT || op.barrier == awaited));
}

// Where the queue's first operation that is due ends, or 0. It is only a hint unless the caller holds `running`.
LOCAL u32 end_of_due(Slot& s, u32 awaited) {
  const u32 head = s.head, tail = s.tail;
  __threadfence_block();
  if (s.owner == identity())
    for (u32 at = head; int(tail - at) > 0; at++)
      if (is_due(s.queue[at % QUEUE], awaited)) return at + 1;
  return 0;
}

// A try_wait on `barrier` has just failed. Run the queue up to the first operation that is due.
API void emu_waiting(u32 barrier) {
  Slot& s = slot();
  const bool whole_warp = __activemask() == ~0u, leader = !whole_warp || lane() == 0;
  u32 end = 0;
  if (leader && s.owner == identity()) {
    const bool deadlock = is_stuck(s) && s.owner == identity();
    if (deadlock) {
      printf("deadlock: warp %u of block %u waits on the mbarrier at %#x\n", warp(), block(), barrier);
      for (int i = 0; i < 200; i++) __nanosleep(1'000'000);  // let the other warps speak
    }
    REQUIRE(!deadlock, "deadlock");
    // Warps wake in step, so one with nothing to run could win the lock every time, and starve one that has.
    if ((emu_mode == AT_WAIT || whole_warp) && s.head != s.tail && end_of_due(s, barrier) && try_lock(s.running))
      if (!(end = end_of_due(s, barrier))) unlock(s.running);
  }
  if (leader && !end) __nanosleep(2000);
  sync(whole_warp);
  if (whole_warp) end = __shfl_sync(~0u, end, 0);
  if (!end) return;
  run(s, end, whole_warp);
  if (leader) unlock(s.running);
  sync(whole_warp);
}

// Before a TMA load. With early MMAs loads are late, or the slow MMAs would hide a missing wait for one.
API void emu_loading() { if (emu_mode == AT_ISSUE) __nanosleep(1'000'000); }

API void emu_dealloc(u32 column, u32 count) {
  Slot& s = slot();
  REQUIRE(is_allocated(s, column, count), "tcgen05.dealloc outside the allocation");
  __syncwarp();
  if (lane() == 0) {
    REQUIRE(!is_poisoned(s, LOADS, ~0u, 3, column, count) && !is_poisoned(s, STORES, ~0u, 3, column, count),
            "tcgen05.dealloc before a tcgen05.wait");
    drain(s);
    if (const u32 left = s.owned & ~span(column, count); s.owned = left, !left) {
      s.progress = 0;
      __threadfence();
      s.owner = 0;
    }
  }
  __syncwarp();
}
