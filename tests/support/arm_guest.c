// Runs under qemu, and makes the calls of emulated_arm.py into an Arm build of the kernels.
//
// Their pointers are addresses of the test process, which are unmapped here. So the first touch of a page faults,
// and the handler borrows it: it maps a copy at the same address. After the call, each page that changed goes
// back as it was and as it is, and the test process takes the bytes that differ.
//
// Usage: arm_guest LIBRARY DESCRIPTOR, where the descriptor is open on the test process's /proc/self/mem.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MAX_PAGES = 1 << 16, MAX_ARGUMENTS = 12 };

// Every parameter of the library is an integer or a pointer, and a callee ignores those that it does not have.
typedef int64_t function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                         int64_t, int64_t);

typedef struct {
    char symbol[64];
    int64_t is_call, arguments[MAX_ARGUMENTS];  // otherwise the answer is the symbol's address
} request;

static int test_memory;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t borrowed;
static char *pages[MAX_PAGES], originals[MAX_PAGES][PAGE];

// The library gets this in place of libc's, whose DC ZVA instruction qemu 7 does not resume correctly after a fault.
__attribute__((visibility("default"), optimize("no-tree-loop-distribute-patterns"))) void *
memset(void *to, int value, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = (char)value;
    return to;
}

static void fail(const char *what, const void *address) {
    fprintf(stderr, "arm_guest: %s, at %p\n", what, address);
    _exit(1);
}

static void borrow(int signal, siginfo_t *fault, void *context) {
    char *page = (char *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    pthread_mutex_lock(&lock);
    if (msync(page, PAGE, MS_ASYNC)) {  // or else another thread has just borrowed it
        if (borrowed == MAX_PAGES) fail("too many pages in one call", page);
        if (pread(test_memory, originals[borrowed], PAGE, (off_t)page) != PAGE) fail("a bad pointer", page);
        // It is filled elsewhere, so that no other thread sees it empty.
        char *copy = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(copy, originals[borrowed], PAGE);
        if (mremap(copy, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page) != page) fail("cannot map", page);
        pages[borrowed++] = page;
    }
    pthread_mutex_unlock(&lock);
    (void)signal, (void)context;
}

static void give_back(void) {
    pthread_mutex_lock(&lock);
    while (borrowed) {
        char *page = pages[--borrowed];
        if (memcmp(page, originals[borrowed], PAGE)) {
            fwrite(&page, sizeof page, 1, stdout);
            fwrite(originals[borrowed], PAGE, 1, stdout);
            fwrite(page, PAGE, 1, stdout);
        }
        munmap(page, PAGE);
    }
    pthread_mutex_unlock(&lock);
}

int main(int count, char **arguments) {
    void *library = count == 3 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    if (!library) fail("cannot open the library", NULL);
    test_memory = atoi(arguments[2]);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, NULL);
    for (request r; fread(&r, sizeof r, 1, stdin); fflush(stdout)) {
        give_back();  // what a pool's threads have touched since the last call may be stale
        function *f = dlsym(library, r.symbol);
        if (!f) fail(r.symbol, NULL);
        const int64_t *a = r.arguments;
        const int64_t result =
            r.is_call ? f(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]) : (int64_t)f;
        give_back();
        fwrite((int64_t[]){0, result}, sizeof result, 2, stdout);  // 0 ends the pages
    }
    _exit(0);
}
