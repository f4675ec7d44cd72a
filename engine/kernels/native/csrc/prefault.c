// Faults memory in before it is needed, on a low-priority thread. Otherwise a step that touches a new huge
// page would wait while Linux zeroes all of it.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "kernels.h"

// MADV_POPULATE_WRITE needs Linux 5.14. Older versions return an error, which is harmless.
enum { POPULATE_WRITE = 23, STRIDE = 2 << 20 };

typedef struct {
    char *start, *stop;
} region;

static void *populate(void *argument) {
    region r = *(region *)argument;
    free(argument);
    // Affects only this thread. At a still lower priority it would hold the process's mmap lock for too long.
    setpriority(PRIO_PROCESS, 0, 10);
    for (; r.start < r.stop; r.start += STRIDE) madvise(r.start, STRIDE, POPULATE_WRITE);
    return NULL;
}

void prefault(char *start, int64_t bytes) {
    region *r = malloc(sizeof *r);
    if (!r) return;
    *r = (region){start - (uintptr_t)start % STRIDE, start + bytes};
    pthread_t thread;
    if (pthread_create(&thread, NULL, populate, r)) free(r);
    else pthread_detach(thread);
}
