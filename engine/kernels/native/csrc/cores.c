#define _GNU_SOURCE
#include "cores.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SECOND = 1000000000, LEASE_NS = SECOND / 10 };

int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * SECOND + t.tv_nsec;
}

// A timeout of 0 means none.
void futex_wait(atomic_uint *word, unsigned while_equal_to, int64_t timeout_ns) {
    struct timespec timeout = {timeout_ns / SECOND, timeout_ns % SECOND};
    syscall(SYS_futex, word, FUTEX_WAIT, while_equal_to, timeout_ns ? &timeout : NULL);
}

void futex_wake(atomic_uint *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX); }

// It writes seldom, since this runs before every task.
static void renew(atomic_llong *until, int64_t now) {
    if (*until < now + LEASE_NS * 3 / 4) *until = now + LEASE_NS;
}

int hold_core(const core *c, int64_t now) {
    const int right = *c->right;
    if (right == FORBIDDEN) return 0;
    for (unsigned holder = c->lease->holder;;) {
        const int is_taken = holder && holder != c->rank && now < c->lease->expires;
        if (is_taken && right != OWNED) return 0;
        renew(&c->lease->expires, now);
        if (holder == c->rank || atomic_compare_exchange_strong(&c->lease->holder, &holder, c->rank)) return 1;
    }
}

void release_core(const core *c) {
    unsigned holder = c->lease->holder;
    if (holder == c->rank && atomic_compare_exchange_strong(&c->lease->holder, &holder, 0))
        futex_wake(&c->lease->holder);
}

void wait_for_core(const core *c) {
    const unsigned holder = c->lease->holder;
    if (*c->right == FORBIDDEN) usleep(LEASE_NS / 1000);
    else if (holder) futex_wait(&c->lease->holder, holder, LEASE_NS / 2);
}
