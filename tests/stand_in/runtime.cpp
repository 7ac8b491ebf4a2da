#include "runtime.h"

#include <setjmp.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>

namespace stand_in {
__thread Place place;

namespace {
constexpr size_t STACK = 64 * 1024 + 64;  // The odd part spreads the stacks over the cache.

// ucontext only starts a fibre: its switches make a system call, and those of _longjmp do not.
struct Fibre {
  jmp_buf resume;
  uint3 index;
  unsigned long long offered;
};

struct Launch {
  Body* body;
  const void* const* args;
  jmp_buf trapped, host;
  Fibre* fibres;
  unsigned count, current, alive, arrived, generation;
  unsigned running[32], waiting[32];  // A bit for each lane of each warp.
};

__thread Launch* launch;

bool is_running(unsigned i) { return launch->running[i / 32] >> i % 32 & 1; }

void enter(jmp_buf from, unsigned next) {
  if (_setjmp(from)) return;
  launch->current = next;
  place.thread = launch->fibres[next].index;
  _longjmp(launch->fibres[next].resume, 1);
}

// Lets the next running thread go on, among `count` from `first`.
void yield(unsigned first, unsigned count) {
  unsigned next = launch->current;
  do next = next + 1 == first + count ? first : next + 1;
  while (!is_running(next));
  enter(launch->fibres[launch->current].resume, next);
}

void fibre_main() {
  Launch& l = *launch;
  const unsigned self = l.current;
  if (!_setjmp(l.fibres[self].resume)) _longjmp(l.host, 1);
  for (;;) {
    l.body(l.args);
    l.running[self / 32] &= ~(1u << self % 32);
    if (--l.alive > 0) yield(0, l.count);
    else if (!_setjmp(l.fibres[self].resume)) _longjmp(l.host, 1);
  }
}

void start_fibre(unsigned i, char* stack) {
  const uint3 size = place.shape.block;
  launch->fibres[i].index = {i % size.x, i / size.x % size.y, i / size.x / size.y};
  launch->current = i;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK;
  context.uc_link = nullptr;
  makecontext(&context, fibre_main, 0);
  if (!_setjmp(launch->host)) setcontext(&context);
}

void run_block() {
  Launch& l = *launch;
  if (!l.fibres) return l.body(l.args);
  for (unsigned i = 0; i < l.count; i++) l.running[i / 32] |= 1u << i % 32;
  l.alive = l.count;
  enter(l.host, 0);
}

bool run_grid() {
  if (_setjmp(launch->trapped)) return false;
  const uint3 grid = place.shape.grid;
  for (unsigned z = 0; z < grid.z; z++)
    for (unsigned y = 0; y < grid.y; y++)
      for (unsigned x = 0; x < grid.x; x++) {
        place.block = {x, y, z};
        run_block();
      }
  return true;
}
}  // namespace

bool run(const Shape& shape, bool fibres, Body* body, const void* const* args) {
  Launch l = {body, args};
  launch = &l;
  place.shape = shape;
  l.count = shape.block.x * shape.block.y * shape.block.z;
  char* stacks = nullptr;
  if (fibres) {
    l.fibres = (Fibre*)malloc(l.count * sizeof(Fibre));
    stacks = (char*)malloc(l.count * STACK);
    for (unsigned i = 0; i < l.count; i++) start_fibre(i, stacks + i * STACK);
  }
  const bool ended = run_grid();
  free(l.fibres);
  free(stacks);
  return ended;
}

void trap() { _longjmp(launch->trapped, 1); }

// As on a GPU, threads that have returned are not waited for.
void sync_block() {
  Launch& l = *launch;
  const unsigned generation = l.generation;
  for (l.arrived++; l.generation == generation && l.arrived < l.alive;) yield(0, l.count);
  if (l.generation == generation) l.generation++, l.arrived = 0;
}

void sync_warp(unsigned mask) {
  Launch& l = *launch;
  const unsigned warp = l.current / 32, self = 1u << lane();
  for (l.waiting[warp] |= self; l.waiting[warp] & self;) {
    if (mask & l.running[warp] & ~l.waiting[warp]) yield(warp * 32, 32);
    else l.waiting[warp] &= ~(mask | self);
  }
}

int lane() { return launch->current % 32; }

unsigned long long exchange(unsigned mask, unsigned long long bits, int from) {
  Launch& l = *launch;
  l.fibres[l.current].offered = bits;
  sync_warp(mask);
  const unsigned source = l.current / 32 * 32 + from;
  if (is_running(source)) bits = l.fibres[source].offered;
  sync_warp(mask);
  return bits;
}

long long nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

void nap(unsigned nanoseconds) {
  const timespec length = {0, nanoseconds < 1000000 ? nanoseconds : 1000000};
  nanosleep(&length, nullptr);
}
}  // namespace stand_in
