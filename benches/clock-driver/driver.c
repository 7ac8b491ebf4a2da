/* A libcuda.so.1 that runs nothing and keeps time as an H200 was measured to. docs/performance.md has the calibration.
 *
 * A kernel whose name begins with `spin` lasts as many nanoseconds as its first argument says; any other lasts none.
 * A copy lasts as long as its bytes would take, and moves nothing.
 * When work will end is worked out as it is queued, so a query only reads the clock and the "device" takes no CPU.
 * Written flags are the exception: a child process delivers them, so that its CPU time is not the caller's.
 */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t ns;
enum { OK = 0, INVALID = 1, NO_MEMORY = 2, NOT_READY = 600, UNSUPPORTED = 801 };

/* Host time spent inside a call. The first four are spent under the driver's one lock. */
enum { LAUNCH = 3700, RECORD = 300, WRITE = 600, HOST_FUNCTION = 17000, QUERY_PENDING = 300, QUERY_DONE = 1400 };
/* Device time: from a launch to its start, between two kernels, and added by a timed event or flag, or by a callback. */
enum { LATENCY = 4700, GAP = 1300, STAMP = 2000, CALLBACK = 50000 };
/* Bytes a microsecond: to and from pinned memory, and within the device. */
enum { BUS = 53000, MEMORY = 2000000 };
enum { QUEUES = 8, DEPTH = 1021, RING = 1 << 14, PINNED = 1 << 30 };

typedef struct { ns end; int queue; uint64_t launches; ns ends[DEPTH]; } Stream;
typedef struct { _Atomic ns end; int timed, sleeps; } Event;
typedef struct { int spins; } Kernel;
typedef struct { int grid[3], block[3], bytes; void *stream; } Config;
typedef struct { ns at; void *target; uint64_t value; int bytes; } Flag;
typedef struct Call { ns at; void (*plain)(void *); void (*full)(void *, int, void *); void *stream, *data; struct Call *next; } Call;

/* Shared with the child. Each hardware queue's flags land in order. */
static struct { _Atomic uint32_t bell, asleep; struct { _Atomic uint64_t head, tail; Flag flags[RING]; } rings[QUEUES]; } *shared;
static char *pinned;
static _Atomic size_t pinned_used;

static pthread_mutex_t lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, calls_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t calls_bell;
static Call *calls;
static ns queue_free[QUEUES];
static Stream null_stream;
static __thread void *current;
static __thread int capture_mode;
static int context;

static ns now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1000000000ull + t.tv_nsec; }
static struct timespec timespec(ns t) { return (struct timespec){t / 1000000000, t % 1000000000}; }
static ns spin_until(ns end) { ns t; while ((t = now()) < end) {} return t; }
static ns later(ns a, ns b) { return a > b ? a : b; }
static Stream *stream(void *raw) { return (uintptr_t)raw > 2 ? raw : &null_stream; }
static ns enter(ns cost) { pthread_mutex_lock(&lock); return spin_until(now() + cost); }
static int leave(void) { return pthread_mutex_unlock(&lock); }

/* When a stream's next entry starts. One that must wait for the stream holds its hardware queue until then. */
static ns next_start(Stream *s, ns t) {
  if (s->end <= t)
    for (int q = 0; q < QUEUES; q++)
      if (queue_free[q] < queue_free[s->queue]) s->queue = q;
  return queue_free[s->queue] = later(later(t + LATENCY, queue_free[s->queue]), s->end);
}

static void deliver_flags(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_TIMERSLACK, 1);
  for (;;) {
    uint32_t bell = shared->bell;
    ns t = now(), next = t + 1000000000;
    for (int q = 0; q < QUEUES; q++)
      for (; shared->rings[q].head < shared->rings[q].tail; shared->rings[q].head++) {
        Flag *flag = &shared->rings[q].flags[shared->rings[q].head % RING];
        if (flag->at > t) { next = flag->at < next ? flag->at : next; break; }
        memcpy(flag->target, &flag->value, flag->bytes);
      }
    /* Wakes early by more than a wake-up costs, so that a flag is on time. */
    ns early = 60000 + (next - t) / 16;
    if (next - t <= early + 20000) continue;
    struct timespec nap = timespec(next - t - early);
    shared->asleep = 1;
    syscall(SYS_futex, &shared->bell, FUTEX_WAIT, bell, &nap, 0, 0);
    shared->asleep = 0;
  }
}

static void *run_calls(void *unused) {
  prctl(PR_SET_TIMERSLACK, 1);
  for (pthread_mutex_lock(&calls_lock);;) {
    Call *call = calls;
    if (!call) { pthread_cond_wait(&calls_bell, &calls_lock); continue; }
    if (call->at > now()) { struct timespec at = timespec(call->at); pthread_cond_timedwait(&calls_bell, &calls_lock, &at); continue; }
    calls = call->next;
    pthread_mutex_unlock(&calls_lock);
    call->plain ? call->plain(call->data) : call->full(call->stream, OK, call->data);
    free(call);
    pthread_mutex_lock(&calls_lock);
  }
  return unused;
}

__attribute__((constructor)) static void start(void) {
  int both = PROT_READ | PROT_WRITE, kind = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
  shared = mmap(0, sizeof *shared, both, kind, -1, 0);
  pinned = mmap(0, PINNED, both, kind, -1, 0);
  if (fork() == 0) { close(1); close(2); deliver_flags(); }
  pthread_condattr_t clock;
  pthread_condattr_init(&clock);
  pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
  pthread_cond_init(&calls_bell, &clock);
  pthread_t thread;
  pthread_create(&thread, 0, run_calls, 0);
}

static int queue_work(void *raw, ns length) {
  Stream *s = stream(raw);
  spin_until(s->ends[s->launches % DEPTH]);
  ns t = enter(LAUNCH);
  s->end = s->ends[s->launches++ % DEPTH] = next_start(s, t) + (s->end > t ? GAP : 0) + length;
  return leave();
}
static ns length_of(Kernel *k, void **args) { return k->spins ? *(ns *)args[0] : 0; }
int cuLaunchKernel(Kernel *k, int gx, int gy, int gz, int bx, int by, int bz, int bytes, void *s, void **args, void *extra) { return queue_work(s, length_of(k, args)); }
int cuLaunchKernelEx(Config *c, Kernel *k, void **args, void *extra) { return queue_work(c->stream, length_of(k, args)); }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes, void *s) { return queue_work(s, bytes * 1000 / BUS); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes, void *s) { return queue_work(s, bytes * 1000 / BUS); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t bytes, void *s) { return queue_work(s, bytes * 1000 / MEMORY); }
int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, void *s) { return queue_work(s, bytes * 1000 / MEMORY); }

static int write_flag(void *raw, void *target, uint64_t value, int bytes) {
  Stream *s = stream(raw);
  ns t = enter(WRITE);
  s->end = next_start(s, t) + STAMP;
  shared->rings[s->queue].flags[shared->rings[s->queue].tail % RING] = (Flag){s->end, target, value, bytes};
  shared->rings[s->queue].tail++;
  leave();
  shared->bell++;
  if (shared->asleep) syscall(SYS_futex, &shared->bell, FUTEX_WAKE, 1, 0, 0, 0);
  return OK;
}
int cuStreamWriteValue32_v2(void *s, void *target, uint32_t value, int flags) { return write_flag(s, target, value, 4); }
int cuStreamWriteValue64_v2(void *s, void *target, uint64_t value, int flags) { return write_flag(s, target, value, 8); }

static int queue_call(Call call) {
  Stream *s = stream(call.stream);
  ns t = enter(HOST_FUNCTION);
  call.at = next_start(s, t);
  s->end = call.at + (call.at > t + LATENCY ? CALLBACK : 0);
  leave();
  pthread_mutex_lock(&calls_lock);
  Call **place = &calls;
  while (*place && (*place)->at <= call.at) place = &(*place)->next;
  call.next = *place;
  *place = memcpy(malloc(sizeof call), &call, sizeof call);
  if (place == &calls) pthread_cond_signal(&calls_bell);
  return pthread_mutex_unlock(&calls_lock);
}
int cuLaunchHostFunc(void *s, void (*f)(void *), void *data) { return queue_call((Call){.plain = f, .stream = s, .data = data}); }
int cuStreamAddCallback(void *s, void (*f)(void *, int, void *), void *data, int flags) { return queue_call((Call){.full = f, .stream = s, .data = data}); }

int cuEventRecord(Event *e, void *raw) {
  Stream *s = stream(raw);
  ns t = enter(RECORD);
  if (e->timed) s->end = next_start(s, t) + STAMP;
  e->end = s->end;
  return leave();
}
int cuStreamWaitEvent(void *raw, Event *e, int flags) {
  Stream *s = stream(raw);
  ns t = enter(RECORD);
  s->end = later(s->end, e->end);
  s->end = next_start(s, t);
  return leave();
}

static int query(ns end) { ns t = now(); spin_until(t + (t < end ? QUERY_PENDING : QUERY_DONE)); return t < end ? NOT_READY : OK; }
static int block(ns end) { return query(spin_until(end)); }
int cuEventQuery(Event *e) { return query(e->end); }
int cuStreamQuery(void *s) { return query(stream(s)->end); }
int cuEventSynchronize(Event *e) {
  /* An event with BLOCKING_SYNC costs the host's own wake-up here. The GPU's interrupt is not modelled. */
  struct timespec end = timespec(e->end);
  if (e->sleeps && now() < e->end) { prctl(PR_SET_TIMERSLACK, 1); clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, 0); prctl(PR_SET_TIMERSLACK, 0); }
  return block(e->end);
}
int cuStreamSynchronize(void *s) { return block(stream(s)->end); }
int cuEventElapsedTime_v2(float *ms, Event *a, Event *b) { *ms = (int64_t)(b->end - a->end) / 1e6; return now() < later(a->end, b->end) ? NOT_READY : OK; }

int cuEventCreate(Event **e, int flags) { *e = calloc(1, sizeof **e); (*e)->timed = !(flags & 2); (*e)->sleeps = flags & 1; return OK; }
int cuStreamCreate(Stream **s, int flags) { *s = calloc(1, sizeof **s); return OK; }
int cuStreamCreateWithPriority(Stream **s, int flags, int priority) { return cuStreamCreate(s, flags); }
int cuMemAllocAsync(void **p, size_t bytes, void *s) { return (*p = aligned_alloc(256, (bytes + 255) & ~255ul)) ? OK : NO_MEMORY; }
int cuMemHostAlloc(void **p, size_t bytes, int flags) {
  size_t at = atomic_fetch_add(&pinned_used, (bytes + 4095) & ~4095ul);
  *p = pinned + at;
  return at + bytes <= PINNED ? OK : NO_MEMORY;
}
int cuModuleGetFunction(Kernel **k, void *module, const char *name) { *k = malloc(sizeof **k); (*k)->spins = !strncmp(name, "spin", 4); return OK; }
int cuDeviceGetName(char *name, int room, int device) { strncpy(name, "clock driver", room); return OK; }
int cuMemGetInfo_v2(size_t *spare, size_t *total) { *spare = *total = 8ul << 30; return OK; }
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode; *mode = old; return OK; }
int cuCtxSetCurrent(void *c) { current = c; return OK; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return OK; }
int cuGetErrorString(int code, const char **text) { *text = "refused by the clock driver"; return OK; }
int cuGetErrorName(int code, const char **text) { return cuGetErrorString(code, text); }
int cuDeviceGetAttribute(int *value, int which, int device) {
  switch (which) {
    case 5: *value = 0x7fffffff; break; /* the grid's limits */
    case 6: case 7: *value = 65535; break;
    case 16: *value = 132; break;       /* multiprocessors */
    case 75: *value = 9; break;         /* compute capability 9.0 */
    case 76: *value = 0; break;
    case 97: *value = 232448; break;    /* shared memory */
    default: *value = 1;
  }
  return OK;
}
int cuFuncGetAttribute(int *value, int which, void *f) { *value = which == 0 ? 1024 : 0; return OK; }

#define GIVES(name, type, value) int name(type *out) { *out = value; return OK; }
GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGet, int, 0) GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceTotalMem_v2, size_t, 8ul << 30) GIVES(cuCtxGetCurrent, void *, current) GIVES(cuDevicePrimaryCtxRetain, void *, &context)
GIVES(cuDeviceGetMemPool, void *, &context) GIVES(cuModuleLoadData, void *, &context) GIVES(cuModuleLoadDataEx, void *, &context)
int cuStreamIsCapturing(void *s, int *status) { *status = 0; return OK; }
int cuMemHostGetDevicePointer_v2(void **out, void *p) { *out = p; return OK; }

#define FREES(name) int name(void *p) { free(p); return OK; }
FREES(cuEventDestroy_v2) FREES(cuStreamDestroy_v2) FREES(cuMemFreeAsync)
#define ANSWERS(code, name) int name() { return code; }
ANSWERS(OK, cuInit) ANSWERS(OK, cuDevicePrimaryCtxRelease_v2) ANSWERS(OK, cuCtxSynchronize) ANSWERS(OK, cuFuncSetAttribute)
ANSWERS(OK, cuModuleUnload) ANSWERS(OK, cuMemFreeHost) ANSWERS(OK, cuMemPoolTrimTo)
/* What a clock cannot model. NVRTC 13 calls the first without checking that it exists. */
ANSWERS(UNSUPPORTED, cuGetExportTable)
ANSWERS(UNSUPPORTED, cuStreamWaitValue32_v2) ANSWERS(UNSUPPORTED, cuStreamBeginCapture_v2) ANSWERS(UNSUPPORTED, cuStreamEndCapture)
ANSWERS(UNSUPPORTED, cuGraphDestroy) ANSWERS(UNSUPPORTED, cuGraphExecDestroy) ANSWERS(UNSUPPORTED, cuGraphInstantiateWithFlags)
ANSWERS(UNSUPPORTED, cuGraphLaunch) ANSWERS(UNSUPPORTED, cuIpcGetEventHandle) ANSWERS(UNSUPPORTED, cuIpcOpenEventHandle)
