// The timing of caches and memories. It holds no data: that lives in the hart's regions.
//
// Caches are write-back, with least-recently-used replacement. A miss does not block the core: it
// delays the load's result, and takes one of a few miss slots until the line arrives. A dirty line
// that it displaces waits in a write buffer. Each level has one port that reads and writes share.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define RARELY(condition) __builtin_expect(condition, 0)

enum {
    TICKS = 64, // to a cycle, so that occupancies and bandwidths need not be whole numbers
    MAX_CACHES = 4,
    MAX_MEMORIES = 8,
    MAX_MISSES = 64,
    MAX_STREAMS = 32,
    LINE_HINTS = 1 << 12,
};

typedef struct {
    uint64_t tag;     // the address in lines, plus one; 0 if the line is empty
    uint64_t arrival; // the cycle from which its data is there
    uint64_t last_use;
    uint8_t dirty, prefetched, memory;
} Line;

// A cache or, without lines, a memory.
typedef struct {
    Line *lines;
    uint64_t base, size; // of a memory
    uint64_t sets, ways, latency;
    double ticks_per_byte;
    uint64_t port_free; // in ticks
    uint64_t accesses, misses, bytes;
} Level;

// A run of consecutive lines that the hardware prefetcher follows.
typedef struct {
    uint64_t expected, requested, distance, last_use;
} Stream;

// The part that the host sets up and reads.
typedef struct {
    Level caches[MAX_CACHES], memories[MAX_MEMORIES];
    uint32_t cache_count, line_shift, miss_slots, stream_count, prefetch_distance;
} Hierarchy;

typedef struct {
    Hierarchy h;
    uint64_t arrival; // when the data of the current instruction's loads is all there
    uint64_t blocked; // until when the core must wait for a miss slot or a port
    uint64_t clock;   // orders uses, for replacement
    uint64_t store_end;
    uint64_t miss_done[MAX_MISSES];
    uint32_t oldest_write;
    uint64_t write_done[MAX_MISSES]; // a ring, as deep as there are miss slots
    Stream streams[MAX_STREAMS];
    Line *hints[LINE_HINTS]; // where a line of the first cache was last found
} MemorySystem;

// Signed, so that a time before the start compares rightly. It is also quicker on x86.
static inline uint64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

// Times an access that issues in cycle `now`.
static inline void time_access(MemorySystem *system, uint32_t memory, uint64_t address,
                               uint64_t size, bool write, uint64_t now);

// A short cut through `time_access`, for a scalar in one line that the first cache is known to
// hold. Returns whether it applied.
static INLINE bool time_hit(MemorySystem *system, uint64_t address, int size, bool write,
                            uint64_t now) {
    uint64_t tag = (address >> system->h.line_shift) + 1;
    Line *line = system->hints[tag % LINE_HINTS];
    if (RARELY(!line || line->tag != tag || line->prefetched ||
               tag != ((address + size - 1) >> system->h.line_shift) + 1))
        return false;
    Level *first = system->h.caches;
    first->accesses++;
    first->bytes += size;
    line->last_use = ++system->clock;
    if (write) {
        line->dirty = true;
        system->store_end = address + size;
    } else {
        system->arrival = later(system->arrival, later(line->arrival, now + first->latency));
    }
    return true;
}
