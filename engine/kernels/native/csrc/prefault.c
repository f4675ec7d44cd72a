// Has the kernel supply memory's pages before they are needed, at a low priority.
// A step that touches a new huge page itself waits while all of it is cleared.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "kernels.h"

enum { POPULATE_WRITE = 23, STRIDE = 2 << 20 };  // the first is Linux 5.14's; older ones just refuse

typedef struct {
    char *start, *stop;
} region;

static void *populate(void *argument) {
    region r = *(region *)argument;
    free(argument);
    setpriority(PRIO_PROCESS, 0, 10);  // this thread's; any lower, and it would sit on the memory map's lock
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
