// The timing of caches and memories. It holds no data: that lives in the hart's regions.
//
// Caches are write-back, with least-recently-used replacement. A miss does not block the core: it
// delays the load's result, and takes one of a few miss slots until the line arrives. A dirty line
// that it displaces waits in a write buffer. Each level has one port that reads and writes share.
#pragma once

#include <stdbool.h>
#include <stdint.h>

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

static inline uint64_t later(uint64_t a, uint64_t b) { return a > b ? a : b; }

static void time_any_access(MemorySystem *system, uint32_t memory, uint64_t address, uint64_t size,
                            bool write, uint64_t now);

// Times an access that issues in cycle `now`. A scalar load that hits needs no more than this.
static inline void time_access(MemorySystem *system, uint32_t memory, uint64_t address,
                               uint64_t size, bool write, uint64_t now) {
    uint64_t tag = (address >> system->h.line_shift) + 1;
    Line *line = system->hints[tag % LINE_HINTS];
    if (size > 8 || write || !line || line->tag != tag || line->prefetched ||
        tag != ((address + size - 1) >> system->h.line_shift) + 1) {
        time_any_access(system, memory, address, size, write, now);
        return;
    }
    Level *first = system->h.caches;
    first->accesses++;
    first->bytes += size;
    line->last_use = ++system->clock;
    system->arrival = later(system->arrival, later(line->arrival, now + first->latency));
}
