// Which rank may use each of a host's cores. engine/devices/core_table.py lays this out in shared memory.
//
// A rank may always run on a core that it owns. It may borrow another's core while nobody holds that core's
// lease. The owner takes the lease back by overwriting it, so it never waits for a borrower, and the borrower
// leaves when its task ends. A lease expires, so a rank that has died or frozen keeps no core idle.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum { FORBIDDEN, BORROWABLE, OWNED };  // a rank's right to a core

// The times are nanoseconds of CLOCK_MONOTONIC.
typedef struct {
    _Alignas(64) atomic_uint holder;  // a rank's id, or 0
    atomic_llong expires;
} core_lease;

// A core, as one rank sees it.
typedef struct {
    core_lease *lease;
    const _Atomic uint8_t *right;  // the launcher changes it when a pool is resized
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
