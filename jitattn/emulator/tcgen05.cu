// tcgen05 for Hopper. Tensor memory lies in global memory, and MMAs wait in a queue. GROUP is the kernel's cta_group.
// Work is done by a whole warp or by one thread, never by a part of a warp: syncing on __activemask() hung.

typedef unsigned u32;
typedef unsigned long long u64;
#define API extern "C" __device__ __noinline__
#define LOCAL static __device__
#define REQUIRE(condition, fault) if (!(condition)) fail(fault, __LINE__)
// Other projects' kernels leave tcgen05.wait::ld to the assembler, so with the log on its absence is only reported.
#define LOADED(condition, fault) \
  if (!(condition)) emu_state.logs ? say("fault: %s\n", (u64)fault) : fail(fault, __LINE__)

// A group holds a slot while it has tensor memory. Two blocks on each of 132 SMs never wait for each other's.
enum { LANES = 128, COLUMNS = 512, SLOTS = 288 / GROUP, QUEUE = 256, LINES = 1024, LAGS = 8 };
enum { AT_ISSUE, AT_COMMIT, AT_WAIT };  // the mode: when an MMA runs, from the earliest legal moment to the last
enum { F16, F8, COPY, COMMIT };
enum { LOADS, STORES };
constexpr long long PATIENCE_NS = 4'000'000'000, HELP_NS = 200'000, QUIET_NS = 30'000;
constexpr long long WAIT_NS = 100'000, LATE_NS = 150'000;  // the least that a tcgen05.wait and a late load take

struct Op {
  u64 a, b;
  u32 kind, d, columns, halves;  // what it writes: `halves` has a bit for the lower and the upper 16 lanes of 32
  u32 idesc, a_in_tmem, accumulate;
  u32 folded;                    // 64 rows of a block fill all lanes: the upper 64 have the second half of N
  u32 barrier, ranks;            // of a commit: an offset, and a bit for each block of the cluster
};
struct __align__(16) Memory {
  u32 cells[LANES][COLUMNS];
  // The cells of a tcgen05.ld or st are poisoned until its wait: a bit a column, by warp and half of its lanes.
  volatile u32 poison[2][32][2][COLUMNS / 32];
  volatile u32 poisoners[2];  // a bit for each warp that has any
  volatile u32 owned;         // a bit for each 32 columns
  volatile u32 users;         // a bit for each warp that has allocated, accessed or multiplied
  u32 lags;                   // the waits that its laggard has passed
};
struct __align__(16) Slot {
  Memory of[GROUP];
  float b[256][32];  // the running MMA's B, decoded
  Op queue[QUEUE];
  volatile u32 head, due, tail, arrivals, meetings;
  u32 running, pushing;  // locks
  volatile u64 owner;
  volatile u64 progress, busy;  // the time of the last operation, and of the last use of any kind
  volatile u64 idle;            // how long threads have waited since that operation
  u64 asked;
};
struct Loader { u32 lock, barrier; u64 time; };  // of a warp: its last TMA load
__device__ Slot emu_slots[SLOTS];
__device__ Loader emu_loaders[SLOTS * GROUP][32];
// shim.c sets the first three, and clears the rest and the slots.
struct State { u32 mode, logs, dropped; volatile u32 abandoned; u64 said[LINES]; };
__device__ State emu_state;

#define SPECIAL(type, name, text, constraint) \
  LOCAL type name() { type r; asm volatile("mov.b" text ";" : constraint(r)); return r; }
SPECIAL(u32, lane, "32 %0, %%laneid", "=r")
SPECIAL(u32, rank, "32 %0, %%cluster_ctarank", "=r")
SPECIAL(u32, cluster, "32 %0, %%cluster_nctarank", "=r")
SPECIAL(u64, grid, "64 %0, %%gridid", "=l")
SPECIAL(u64, now, "64 %0, %%globaltimer", "=l")

LOCAL u32 warp() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) / 32; }
LOCAL u32 block() {
  const dim3 at = __clusterIdx(), size = __clusterGridDimInClusters();
  return (at.x + size.x * (at.y + size.y * at.z)) * cluster() + rank();
}
LOCAL u64 identity() { return grid() << 32 | block() / GROUP + 1; }
LOCAL Slot& slot() { return emu_slots[block() / GROUP % SLOTS]; }
LOCAL Memory& own(Slot& s) { return s.of[rank() % GROUP]; }
LOCAL void sync(bool whole_warp) { if (whole_warp) __syncwarp(); }
LOCAL void fence() { GROUP == 1 ? __threadfence_block() : __threadfence(); }  // a pair has two L1 caches
LOCAL long long since(u64 time) { return now() - time; }

LOCAL void exit_if_abandoned() {
  if (!emu_state.dropped || !emu_state.abandoned) return;
  for (const u64 start = now(); since(start) < PATIENCE_NS / 500;) __nanosleep(WAIT_NS);  // outlast copies and the peer
  asm volatile("exit;");
}

LOCAL void pause(u32 nanoseconds) { __nanosleep(nanoseconds), exit_if_abandoned(); }

LOCAL bool try_lock(u32& lock) { const bool won = !atomicExch(&lock, 1); fence(); return won; }
LOCAL void lock(u32& lock) { while (!try_lock(lock)) pause(1000); }
LOCAL void unlock(u32& lock) { fence(); atomicExch(&lock, 0); }

// ---- Reports

// Print a line, unless it has been printed since the settings changed.
LOCAL __noinline__ void say(const char* format, u64 a = 0, u64 b = 0, u64 c = 0, u64 d = 0) {
  constexpr u64 ODD = 0x9e3779b97f4a7c15;
  const u64 key = (((((u64)format * ODD + a) * ODD + b) * ODD + c) * ODD + d) * ODD;
  for (u32 i = 0; i < LINES; i++) {
    u64* entry = &emu_state.said[((key >> 40) + i) % LINES];
    const u64 found = *(volatile u64*)entry == key ? key : atomicCAS(entry, 0, key);
    if (!found) printf(format, a, b, c, d);
    if (!found || found == key) return;
  }
}

// With a wait dropped, a fault is expected. Each thread then exits at its next wait, so the context survives.
LOCAL __noinline__ void fail(const char* fault, u32 line) {
  if (!emu_state.dropped) __assertfail(fault, "tcgen05.cu", line, "emulator", 1);
  if (!atomicExch((u32*)&emu_state.abandoned, 1)) say("fault: %s\n", (u64)fault);
  exit_if_abandoned();
}

// A waiting thread asks this again and again. Long gaps, in which other processes have the GPU, count for little.
LOCAL bool is_stuck(Slot& s) {
  const u64 time = now();
  const u64 gap = min(max((long long)(time - atomicExch(&s.asked, time)), 0ll), 5 * LATE_NS);
  return atomicAdd((u64*)&s.idle, gap) > (emu_state.dropped ? PATIENCE_NS / 50 : PATIENCE_NS);
}

// ---- Shared memory of the cluster. An address has its block's rank above its offset.

LOCAL u32 rank_of(u32 address) { return address >> 24; }
LOCAL u32 offset_of(u32 address) { return address & 0xffffff; }
LOCAL u32 address_in(u32 block_rank, u32 offset) { return block_rank << 24 | offset; }

// Where offset 0 of a member of this block's group lies, as a generic address.
LOCAL const char* shared_of(u32 member) {
  const void* mine = __cvta_shared_to_generic(address_in(rank(), 1024));
  return (const char*)(GROUP == 1 ? mine : __cluster_map_shared_rank(mine, rank() / 2 * 2 + member)) - 1024;
}

LOCAL void arrive(u32 offset, u32 ranks) {
  for (; ranks; ranks &= ranks - 1) {
    const u32 at = address_in(__ffs(ranks) - 1, offset);
    if (rank_of(at) == rank()) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(at) : "memory");
    else asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" :: "r"(at) : "memory");
  }
}

LOCAL void complete(u32 at, u32 bytes) {
  fence();
  if (rank_of(at) == rank())
    asm volatile("mbarrier.complete_tx.shared.b64 [%0], %1;" :: "r"(at), "r"(bytes) : "memory");
  else
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;"
                 :: "r"(at), "r"(bytes) : "memory");
}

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

// A pair's columns are gone once either block has freed them.
LOCAL bool is_allocated(Slot& s, u32 column, u32 count) {
  return s.owner == identity() && column + count <= COLUMNS &&
         !(span(column, count) & ~(s.of[0].owned & s.of[GROUP - 1].owned));
}

// Those of columns 32 * word to 32 * word + 31 that lie in a range.
LOCAL u32 columns_in(u32 word, u32 column, u32 count) {
  const int first = min(max(int(column - 32 * word), 0), 32), end = min(max(int(column + count - 32 * word), 0), 32);
  return (1ull << end) - (1ull << first);
}

// Whether one of `warps` has yet to wait for its `access` to these columns, in these halves of its lanes.
LOCAL __noinline__ bool is_poisoned(Memory& m, u32 access, u32 warps, u32 halves, u32 column, u32 count) {
  u32 found = 0;
  for (warps &= m.poisoners[access]; warps; warps &= warps - 1)
#pragma unroll 1
    for (u32 at = column / 32 * 2; at / 2 * 32 < column + count; at++)
      if (halves >> at % 2 & 1)
        found |= m.poison[access][__ffs(warps) - 1][at % 2][at / 2] & columns_in(at / 2, column, count);
  return found;
}

LOCAL bool is_poisoned(Slot& s, u32 access, u32 halves, u32 column, u32 count) {
  return is_poisoned(s.of[0], access, ~0u, halves, column, count) ||
         (GROUP == 2 && is_poisoned(s.of[GROUP - 1], access, ~0u, halves, column, count));
}

// Whether a queued operation writes these cells, or reads those that are to be stored. A lane checks its share.
LOCAL bool is_in_use(Slot& s, u32 access, u32 halves, u32 column, u32 count) {
  const auto meets = [&](u32 at, u32 n) { return (at & 0xffff) < column + count && column < (at & 0xffff) + n; };
  const u32 head = s.head, tail = s.tail;
  fence();
  bool found = false;
  for (u32 at = head + lane(); int(tail - at) > 0; at += 32) {
    const Op& op = s.queue[at % QUEUE];
    found |= op.halves & halves && (meets(op.d, op.columns) || (access == STORES && op.a_in_tmem && meets(op.a, 8)));
  }
  return found;
}

// One thread of each block in the group comes here. The last to come does `action`, and then all go on.
template <class Action> LOCAL void meet(Slot& s, Action action) {
  __threadfence();
  const u32 ticket = atomicAdd((u32*)&s.arrivals, 1);
  if (ticket % GROUP == GROUP - 1) action(), __threadfence(), atomicAdd((u32*)&s.meetings, 1);
  for (const u64 start = now(); int(s.meetings - ticket / GROUP) <= 0; pause(1000))
    REQUIRE(since(start) < 2 * PATIENCE_NS, "only one block of a pair allocates or frees");
  __threadfence();
}

API void emu_alloc(u32 result, u32 count) {
  Slot& s = slot();
  Memory& m = own(s);
  if (emu_state.logs) say("form: alloc, cta_group::%llu\n", GROUP);
  REQUIRE(cluster() % GROUP == 0, "cta_group::2 in a cluster of an odd size");
  REQUIRE(count >= 32 && count <= COLUMNS && __popc(count) == 1, "tcgen05.alloc of an illegal count");
  if (lane() == 0) {
    while (atomicCAS((u64*)&s.owner, 0, identity()), s.owner != identity()) {
      REQUIRE(!is_stuck(s), "an earlier block never freed its tensor memory");
      pause(10'000);
    }
    __threadfence();
  }
  __syncwarp();
  u32 column = 0;
  while (column < COLUMNS && (m.owned & span(column, count))) column += count;
  REQUIRE(column < COLUMNS, "tcgen05.alloc of more than is free");
  for (u32 e = lane(); e < LANES * count; e += 32) m.cells[e / count][column + e % count] = ~0u;  // NaN
  __syncwarp();
  if (lane() == 0) {
    m.owned = m.owned | span(column, count), m.users = 1u << warp(), m.lags = 0;
    meet(s, [&] { s.idle = 0; });
    *(u32*)__cvta_shared_to_generic(result) = column;
  }
  __syncwarp();
}

// For tcgen05.ld and st: the first cell of the `lanes` x `columns` at `address`, which this poisons.
// A warp's own accesses need no wait between them: they are pipelined, or depend on each other.
API u32* emu_access(u32 access, u32 address, u32 lanes, u32 bits, u32 columns) {
  Slot& s = slot();
  Memory& m = own(s);
  const u32 row = address >> 16, column = address & 0xffff, me = 1u << warp();
  const u32 halves = lanes == 32 ? 3 : 1 << row / 16 % 2, others = 0x11111111u << warp() % 4 & ~me;
  if (emu_state.logs)
    say("form: %s %llux%llub, from lane %llu of 32\n", u64(access ? "st" : "ld"), lanes, bits, row % 32);
  __syncwarp();
  REQUIRE(address == __shfl_sync(~0u, address, 0), "the lanes of a tcgen05.ld or st differ in its address");
  REQUIRE(row / 32 == warp() % 4 && row % lanes == 0, "tcgen05.ld or st outside the warp's own lanes");
  REQUIRE(is_allocated(s, column, columns), "tcgen05.ld or st outside the allocation");
  REQUIRE(!is_in_use(s, access, halves, column, columns), "tcgen05.ld or st before the end of an MMA on its cells");
  if (lane() == 0) {
    s.busy = now();
    REQUIRE(!is_poisoned(m, STORES, others, halves, column, columns),
            "tcgen05.ld or st before the tcgen05.wait::st of its cells");
    LOADED(access == LOADS || !is_poisoned(m, LOADS, others, halves, column, columns),
           "tcgen05.st before the tcgen05.wait::ld of its cells");
    atomicOr((u32*)&m.poisoners[access], me), atomicOr((u32*)&m.users, me);
  }
  __syncwarp();
  exit_if_abandoned();
  volatile u32& word = m.poison[access][warp()][lane() % 2][lane() / 2];
  if (halves >> lane() % 2 & 1) word = word | columns_in(lane() / 2, column, columns);
  return &m.cells[row][column];
}

// It takes its time, so that a warp which was signalled before the wait finds the cells still poisoned.
API void emu_wait(u32 number, u32 access) {
  Slot& s = slot();
  Memory& m = own(s);
  if (emu_state.logs) say("reached: %llu\n", number);
  if (__any_sync(~0u, number != emu_state.dropped && s.owner == identity() && m.poisoners[access] >> warp() & 1)) {
    for (const u64 start = now(); since(start) < WAIT_NS; __nanosleep(QUIET_NS / 4))
      if (lane() == 0) s.busy = now();
    __syncwarp();
    m.poison[access][warp()][lane() % 2][lane() / 2] = 0;
    if (lane() == 0) atomicAnd((u32*)&m.poisoners[access], ~(1u << warp()));
    fence();
  }
  __syncwarp();
}

// ---- The queue

LOCAL float decode(const void* p, u32 bytes, u32 format) {
  u32 bits = bytes == 2 ? *(const unsigned short*)p : *(const unsigned char*)p;
  if (bytes == 2 && format == 1) return __uint_as_float(bits << 16);  // bf16
  if (bytes == 1 && format == 1) bits <<= 8;                          // e5m2
  if (bytes == 1 && format == 0) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"((unsigned short)bits));
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

// D = A B^T, or D += A B^T. Each block of the group has its own rows of A and D, and gives its share of B.
template <u32 BYTES> LOCAL void multiply(Slot& s, const Op op, bool whole_warp) {
  constexpr u32 K = 32 / BYTES;
  const u32 me = whole_warp ? lane() : 0, size = whole_warp ? 32 : 1;
  const Idesc i(op.idesc);
  const u32 share = i.n / GROUP, lanes = op.halves == 3 ? 128 : 64;
#pragma unroll 1
  for (u32 member = 0; member < GROUP; member++) {
    const char* smem = shared_of(member);
    for (u32 n = me; n < share; n += size) {
      float b[K];
#pragma unroll
      for (u32 k = 0; k < K; k++) b[k] = decode(smem + smem_address(op.b, i.b_mn, BYTES, n, k), BYTES, i.b_format);
#pragma unroll
      for (u32 k = 0; k < K; k++) s.b[member * share + n][k] = b[k];
    }
  }
  sync(whole_warp);
#pragma unroll 1
  for (u32 e = me; e < GROUP * lanes; e += size) {
    const u32 member = e / lanes, m = e % lanes, row = lanes == 64 ? m / 16 * 32 + m % 16 + (op.d >> 16) : m;
    const char* smem = shared_of(member);
    u32* cells = s.of[member].cells[row];
    float a[K];
#pragma unroll
    for (u32 k = 0; k < K; k++)
      a[k] = decode(op.a_in_tmem ? (const char*)&cells[op.a & 0xffff] + k * BYTES
                                 : smem + smem_address(op.a, i.a_mn, BYTES, op.folded ? m % 64 : m, k),
                    BYTES, i.a_format);
    float* d = (float*)&cells[op.d & 0xffff];
    const auto b = s.b + (op.folded ? m / 64 * op.columns : 0);
#pragma unroll 1
    for (u32 n = 0; n < op.columns; n += 8) {
      float sum[8];
      for (u32 j = 0; j < 8; j++) sum[j] = op.accumulate ? d[n + j] : 0;
      for (u32 j = 0; j < 8; j++)
        for (u32 k = 0; k < K; k++) sum[j] += a[k] * b[n + j][k];
      for (u32 j = 0; j < 8; j++) d[n + j] = sum[j];
    }
  }
}

// tcgen05.cp.128x256b, in each block of the group.
LOCAL void copy(Slot& s, const Op op, bool whole_warp) {
#pragma unroll 1
  for (u32 e = whole_warp ? lane() : 0; e < GROUP * LANES * op.columns; e += whole_warp ? 32 : 1) {
    const u32 column = e % op.columns, row = e / op.columns % LANES, member = e / op.columns / LANES;
    const char* from = shared_of(member) + smem_address(op.a, false, 4, row, column);
    s.of[member].cells[row][op.d + column] = *(const u32*)from;
  }
}

// Run the queue, in order, up to `end` or past one commit. The caller holds `running`.
LOCAL __noinline__ void run(Slot& s, u32 end, bool whole_warp) {
  const bool leader = !whole_warp || lane() == 0;
  fence();
  u32 at = s.head;
  sync(whole_warp);
  for (; int(end - at) > 0; at++) {
    exit_if_abandoned();
    const Op op = s.queue[at % QUEUE];
    if (op.kind == F16) multiply<2>(s, op, whole_warp);
    if (op.kind == F8) multiply<1>(s, op, whole_warp);
    if (op.kind == COPY) copy(s, op, whole_warp);
    fence();
    sync(whole_warp);
    if (leader) s.head = at + 1, s.busy = s.progress = now(), s.idle = 0;
    if (leader && op.kind == COMMIT) arrive(op.barrier, op.ranks);
    if (op.kind == COMMIT) break;
  }
  sync(whole_warp);
}

// A thread is ten times slower than a warp, so it leaves the queue to any warp that is waiting, if one comes soon.
LOCAL __noinline__ void drain(Slot& s) {
  const u32 end = s.tail;
  atomicMax((u32*)&s.due, end);
  for (const u64 start = now(); int(end - s.head) > 0; pause(1000))
    if (since(start) > HELP_NS && since(s.progress) > HELP_NS && try_lock(s.running))
      run(s, end, false), unlock(s.running);
}

LOCAL void push(Slot& s, const Op& op, bool run_now) {
  atomicOr((u32*)&own(s).users, 1u << warp());
  lock(s.pushing);
  if (s.tail - s.head >= QUEUE) drain(s);
  s.queue[s.tail % QUEUE] = op;
  fence();
  s.tail = s.tail + 1;
  unlock(s.pushing);
  if (run_now) drain(s);
}

LOCAL void say_operand(const char* name, u64 descriptor, u32 mn_major, u32 kind) {
  const u32 swizzle = field(descriptor, 62, 2);
  say("form: %s in shared memory, %llu bits, %s-major, swizzle %llu\n", (u64)name, kind == F16 ? 16 : 8,
      u64(mn_major ? "MN" : "K"), swizzle ? 256 >> swizzle : 0);
}

LOCAL const char* type_name(u32 kind, u32 format) {
  return kind == F16 ? (format ? "bf16" : "f16") : (format ? "e5m2" : "e4m3");
}

API void emu_mma(u32 kind, u32 ws, u32 d, u32 a_in_tmem, u64 a, u64 b, u32 idesc, u32 disabled_lanes, u32 accumulate) {
  Slot& s = slot();
  const Idesc i(idesc);
  const u32 rows = i.m / GROUP, folded = rows == 64 && (GROUP == 2 || ws), sparse_lanes = rows == 64 && !folded;
  const u32 column = d & 0xffff, columns = i.n >> folded, halves = sparse_lanes ? 1 << (d >> 20) : 3;
  if (emu_state.logs) {
    say("form: mma %s, M = %llu, A in %s memory, from lane %llu\n",
        u64(ws ? "ws" : GROUP == 1 ? "cta_group::1" : "cta_group::2"), i.m,
        u64(a_in_tmem ? "tensor" : "shared"), d >> 16);
    say("form: mma of %s by %s\n", (u64)type_name(kind, i.a_format), (u64)type_name(kind, i.b_format));
    if (a_in_tmem) say("form: A in tensor memory, %llu bits\n", kind == F16 ? 16 : 8);
    else say_operand("A", a, i.a_mn, kind);
    say_operand("B", b, i.b_mn, kind);
  }
  REQUIRE(i.supported && !disabled_lanes, "tcgen05.mma of a kind that is not emulated");
  REQUIRE((rows == 64 || rows == 128) && i.n && i.n <= 256 && i.n % (ws ? 64 : 8 * GROUP) == 0,
          "tcgen05.mma of an illegal shape");
  REQUIRE((d >> 16 == 0 || (sparse_lanes && d >> 16 == 16)) && is_allocated(s, column, columns),
          "tcgen05.mma with D outside the allocation");
  REQUIRE(!a_in_tmem || (!i.a_mn && a >> 16 == d >> 16 && is_allocated(s, a & 0xffff, 8)),
          "tcgen05.mma with A transposed in tensor memory, or outside the allocation");
  REQUIRE((a_in_tmem || is_supported(a)) && is_supported(b), "a shared-memory descriptor that is not emulated");
  LOADED(!is_poisoned(s, LOADS, halves, column, columns), "tcgen05.mma before the tcgen05.wait::ld of D");
  REQUIRE(!is_poisoned(s, STORES, halves, column, columns) &&
          !(a_in_tmem && is_poisoned(s, STORES, halves, a & 0xffff, 8)),
          "tcgen05.mma before the tcgen05.wait::st of A or D");
  push(s, {a, b, kind, d, columns, halves, idesc, a_in_tmem, accumulate, folded}, emu_state.mode == AT_ISSUE);
}

API void emu_copy(u32 d, u64 descriptor) {
  Slot& s = slot();
  if (emu_state.logs) say("form: cp 128x256b, cta_group::%llu\n", GROUP);
  REQUIRE(d >> 16 == 0 && is_allocated(s, d, 8), "tcgen05.cp outside the allocation");
  REQUIRE(is_supported(descriptor), "a shared-memory descriptor that is not emulated");
  LOADED(!is_poisoned(s, LOADS, 3, d, 8), "tcgen05.cp before a tcgen05.wait::ld");
  REQUIRE(!is_poisoned(s, STORES, 3, d, 8), "tcgen05.cp before a tcgen05.wait::st");
  push(s, {descriptor, 0, COPY, d, 8, 3}, emu_state.mode == AT_ISSUE);
}

// `multicast` has a bit for each block that the commit reaches, or none if it reaches only `barrier`.
API void emu_commit(u32 barrier, u32 multicast) {
  Slot& s = slot();
  const u32 ranks = multicast ? multicast : 1 << rank_of(barrier), group = (1 << GROUP) - 1 << rank() / GROUP * GROUP;
  if (emu_state.logs) say("form: commit, cta_group::%llu%s\n", GROUP, u64(multicast ? ", multicast" : ""));
  REQUIRE(!(ranks >> cluster()), "tcgen05.commit to a block outside the cluster");
  if (s.owner != identity()) return arrive(offset_of(barrier), ranks);
  Op op{};
  op.kind = COMMIT, op.barrier = offset_of(barrier), op.ranks = ranks;
  push(s, op, emu_state.mode != AT_WAIT || ranks & ~group);  // other groups do not watch this queue
}

// A thread is waiting on `barrier`, so the first commit to it is due.
LOCAL void demand(Slot& s, u32 barrier) {
  const u32 head = s.head, tail = s.tail;
  if (head == tail || s.due == tail) return;
  fence();
  for (u32 at = head; int(tail - at) > 0; at++)
    if (const Op& op = s.queue[at % QUEUE];
        op.kind == COMMIT && op.barrier == offset_of(barrier) && op.ranks >> rank() & 1)
      return (void)atomicMax((u32*)&s.due, at + 1);
}

// With early MMAs, data comes only once all that can go on without it has done so. One block of a pair is the later.
LOCAL __noinline__ void dawdle() {
  Slot& s = slot();
  const long long least = GROUP == 2 && (block() ^ block() / 2) % 2 ? 3 * LATE_NS : LATE_NS;
  for (const u64 start = now();
       since(start) < least || (s.owner == identity() && (s.head != s.tail || since(s.busy) < 2 * QUIET_NS));)
    pause(QUIET_NS / 2);
}

// With late MMAs, one warp of each group lags: after its first waits, all others go as far as they can without it.
// The groups take the warps in turn, from the last one of the last block.
LOCAL __noinline__ void lag() {
  Slot& s = slot();
  const u32 warps = blockDim.x * blockDim.y * blockDim.z / 32, turn = block() / GROUP;
  if (warp() != warps - 1 - turn / GROUP % warps || rank() % GROUP != GROUP - 1 - turn % GROUP) return;
  if (!__any_sync(~0u, lane() == 0 && s.owner == identity() && own(s).lags++ < LAGS)) return;
  for (const u64 start = now(); since(start) < 2 * LATE_NS || (s.owner == identity() && since(s.busy) < 2 * LATE_NS);)
    pause(QUIET_NS / 2);
}

// After a try_wait on `barrier`: whether the wait is over. If not, help with the queue. Late MMAs run only while the
// group is quiet, so that each warp that can go on without them has done so.
API u64 emu_poll(u32 number, u32 barrier, u32 done) {
  const bool whole_warp = __activemask() == ~0u, leader = !whole_warp || lane() == 0;
  if (emu_state.logs) say("reached: %llu\n", number);
  exit_if_abandoned();
  if (number == emu_state.dropped) return 1;
  Slot& s = slot();
  if (whole_warp ? __any_sync(~0u, done) : done) {
    // A warp that keeps out of tensor memory has waited in order to bring data.
    if (emu_state.mode == AT_ISSUE && !(own(s).users >> warp() & 1)) dawdle();
    if (emu_state.mode == AT_WAIT && whole_warp) lag();
    sync(whole_warp);
    return done;
  }
  u32 end = 0;
  if (leader && s.owner == identity()) {
    const bool deadlock = is_stuck(s) && s.owner == identity();
    if (deadlock && !emu_state.dropped) {
      printf("deadlock: warp %u of block %u waits on the mbarrier at %#x\n", warp(), block(), barrier);
      for (int i = 0; i < 200; i++) __nanosleep(1'000'000);  // let the other warps speak
    }
    REQUIRE(!deadlock, "deadlock");
    if (emu_state.mode == AT_WAIT) demand(s, barrier);
    const bool may = emu_state.mode == AT_WAIT ? since(s.busy) > (whole_warp ? QUIET_NS : HELP_NS) : whole_warp;
    if (may && int(s.due - s.head) > 0 && try_lock(s.running))
      if (!(end = s.owner == identity() ? s.due : 0)) unlock(s.running);
  }
  sync(whole_warp);
  if (whole_warp) end = __shfl_sync(~0u, end, 0);
  exit_if_abandoned();
  if (!end) return __nanosleep(2000), sync(whole_warp), 0;
  run(s, end, whole_warp);
  if (leader) unlock(s.running);
  sync(whole_warp);
  return 0;
}

API void emu_dealloc(u32 column, u32 count) {
  Slot& s = slot();
  Memory& m = own(s);
  REQUIRE(s.owner == identity() && column + count <= COLUMNS && !(span(column, count) & ~m.owned),
          "tcgen05.dealloc outside the allocation");
  __syncwarp();
  if (lane() == 0) {
    LOADED(!is_poisoned(s, LOADS, 3, column, count), "tcgen05.dealloc before a tcgen05.wait::ld");
    REQUIRE(!is_poisoned(s, STORES, 3, column, count), "tcgen05.dealloc before a tcgen05.wait::st");
    m.owned = m.owned & ~span(column, count);
    meet(s, [&] {
      drain(s);
      if (m.owned) return;
      lock(s.running);
      for (Memory& each : s.of)  // what a fault that was only reported has left
        if (each.poisoners[LOADS])
          memset((void*)each.poison[LOADS], 0, sizeof each.poison[LOADS]), each.poisoners[LOADS] = 0;
      s.idle = 0;
      __threadfence();
      s.owner = 0;
      unlock(s.running);
    });
  }
  __syncwarp();
}

// ---- Loads

LOCAL Loader& loader() { return emu_loaders[block() % (SLOTS * GROUP)][warp()]; }

// Before a TMA load. A burst is delayed once.
API void emu_loading(u32 barrier) {
  if (emu_state.mode != AT_ISSUE) return;
  Loader& last = loader();
  if (last.barrier != barrier || since(last.time) > QUIET_NS) dawdle();
  last.barrier = barrier, last.time = now();
}

// Hopper's TMA signals only the block that it writes to. So a load for the peer's barrier completes on a relay, in
// the kilobyte of shared memory that is reserved for the system, and its thread passes the bytes on.
LOCAL u32 relay() { return address_in(rank(), 512 + 8 * warp()); }

// The bytes of a tiled tensor map's box. The map has its rank and type in word 2, and its box from byte 55.
LOCAL u32 box_bytes(const unsigned char* map) {
  constexpr u64 SIZES = 0x28442884421;  // a hexadecimal digit for each type, from the right
  const u32 word = ((const u32*)map)[2];
  u32 bytes = SIZES >> 4 * field(word, 7, 4) & 15;
  for (u32 i = 0; i <= field(word, 4, 3); i++) bytes *= map[55 + i] + 1;
  return bytes;
}

// Before a TMA load with cta_group::2: the barrier that it is to use.
API u64 emu_begin_relay(u32 to, u32 barrier, u64 map) {
  if (emu_state.logs) say("form: TMA, cta_group::2\n");
  if (rank_of(to) == rank_of(barrier)) return barrier;
  REQUIRE(rank_of(to) == rank() && rank_of(barrier) == (rank() ^ 1), "TMA with a barrier outside the pair");
  lock(loader().lock);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster; fence.proxy.async;"
               "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :: "r"(relay()), "r"(box_bytes((const unsigned char*)map)) : "memory");
  return relay();
}

API void emu_end_relay(u32 to, u32 barrier, u64 map) {
  if (rank_of(to) == rank_of(barrier)) return;
  u32 done = 0;
  for (const u64 start = now(); !done && since(start) < PATIENCE_NS;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(relay()) : "memory");
  REQUIRE(done, "a TMA load for the peer's barrier never completed");
  asm volatile("mbarrier.inval.shared.b64 [%0];" :: "r"(relay()) : "memory");
  unlock(loader().lock);
  complete(barrier, box_bytes((const unsigned char*)map));
}

// clusterlaunchcontrol.try_cancel, which here never takes another cluster's work.
API void emu_try_cancel(u32 barrier, u32 to_all) {
  for (u32 each = 0; each < cluster(); each++)
    if (to_all || each == rank()) complete(address_in(each, offset_of(barrier)), 16);
}
