// Which rank may use each of a host's cores. engine/devices/core_table.py lays this out in shared memory.
//
// A rank may always run on a core that it owns. It may borrow another's core while nobody holds that core's
// lease. The owner takes the lease back by overwriting it, so it never waits for a borrower, and the borrower
// leaves when its task ends. A lease expires, so a rank that has died or frozen keeps no core idle.
//
// There is one exception. An urgent decode step may take a prefill rank's core, whose owner then waits.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum { FORBIDDEN, BORROWABLE, OWNED, PREEMPTIBLE };  // a rank's right to a core
enum { URGENT = 1 << 30 };                           // added to a holder that even the owner waits for

// The times are nanoseconds of CLOCK_MONOTONIC.
typedef struct {
    _Alignas(64) atomic_uint holder;  // a rank's id, or 0
    atomic_llong expires;
    atomic_llong wanted_until;  // until then, a borrower has prompt tokens to compute
} core_lease;

// A core, as one rank sees it.
typedef struct {
    core_lease *lease;
    const _Atomic uint8_t *right;  // the launcher changes it when a pool is resized
    const atomic_int *urgent;      // whether the rank's current step is
    unsigned rank;
} core;

int64_t now_ns(void);
void futex_wait(atomic_uint *, unsigned while_equal_to, int64_t timeout_ns);
void futex_wake(atomic_uint *);

// Takes or renews the lease. False if this rank may not use the core now.
int hold_core(const core *, int64_t now);
void release_core(const core *);
// Sleeps until the core may have become free.
void wait_for_core(const core *);

// A borrower says whether it has prompt tokens to compute, and the owner asks.
void set_core_wanted(const core *, int wanted, int64_t now);
int is_core_wanted(const core *, int64_t now);
