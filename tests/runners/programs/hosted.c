// An ordinary C program: arguments, standard input, the heap, floats and the clock.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <time.h>

static _Thread_local int from_thread = 5;

static int ascending(const void *a, const void *b) { return *(int *)a - *(int *)b; }

static int misbehave(const char *how) {
    if (!strcmp(how, "abort")) abort();
    if (!strcmp(how, "open")) return open("/dev/null", O_RDONLY) < 0 ? errno : 0;
    volatile char *page = mmap(0, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *page = 1;
    munmap((void *)page, 4096);
    return *page;
}

int main(int count, char **arguments) {
    if (count == 2) return misbehave(arguments[1]);
    for (int i = 1; i < count; i++)
        printf("[%s]", arguments[i]);
    int *numbers = 0, length = 0, number;
    while (scanf("%d", &number) == 1) {
        numbers = realloc(numbers, ++length * 100000 * sizeof *numbers);
        numbers[length - 1] = number;
    }
    qsort(numbers, length, sizeof *numbers, ascending);
    for (int i = 0; i < length; i++)
        printf(" %.3f", numbers[i] / 7.0);
    memset(numbers, 1, 1 << 18);
    free(numbers);
    char *zeros = calloc(1 << 20, 1);
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf(" %d %d %lu %d\n", from_thread, !memchr(zeros, 1, 1 << 20), getauxval(AT_PAGESZ),
           now.tv_sec || now.tv_nsec);
    fputs("to stderr\n", stderr);
    return 0;
}
