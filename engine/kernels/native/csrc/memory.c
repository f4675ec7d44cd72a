// The system calls on memory that Python lacks.
#define _GNU_SOURCE
#include <sys/mman.h>

#include "kernels.h"

// These values of madvise need Linux 5.14 and 6.1. Older versions return an error, which is harmless.
enum { POPULATE_WRITE = 23, COLLAPSE = 25 };
enum { HUGE_PAGE = 2 << 20 };

// One huge page at a time, since each call keeps the process's other threads from mapping memory.
void prefault(char *start, int64_t bytes) {
    for (char *page = start - (uintptr_t)start % HUGE_PAGE; page < start + bytes; page += HUGE_PAGE)
        madvise(page, HUGE_PAGE, POPULATE_WRITE);
}

char *map_shared(int descriptor, int64_t bytes) {
    char *room = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return NULL;
    const size_t before = -(uintptr_t)room % HUGE_PAGE;
    munmap(room, before);
    munmap(room + before + bytes, HUGE_PAGE - before);
    char *start = mmap(room + before, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
    return start == MAP_FAILED ? NULL : start;
}

void unmap_shared(char *start, int64_t bytes) { munmap(start, bytes); }

// Linux usually gives shared memory small pages, but collapses those of a range on request. The range needs
// one page for that, and while it has no more there is nearly nothing to copy.
void use_huge_pages(char *start, int64_t bytes) {
    for (char *page = start - (uintptr_t)start % HUGE_PAGE; page < start + bytes; page += HUGE_PAGE) {
        (void)*(volatile char *)page;
        madvise(page, HUGE_PAGE, COLLAPSE);
    }
}

void make_read_only(char *start, int64_t bytes) { mprotect(start, bytes, PROT_READ); }
