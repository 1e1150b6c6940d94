#include "memory.h"

// Queues a transfer at a level's port. Returns the cycle in which the level starts on it.
static uint64_t use_port(Level *level, uint64_t size, uint64_t now) {
    uint64_t start = later(level->port_free, now * TICKS);
    level->port_free = start + (int64_t)((int64_t)size * level->ticks_per_byte);
    level->bytes += size;
    return start / TICKS;
}

// The cycle in which the last byte of the latest transfer reaches the core.
static uint64_t port_done(const Level *level) {
    return (level->port_free - 1) / TICKS + level->latency;
}

// The line with this tag or, failing that, the one that must make room for it.
static Line *find_line(const Level *cache, uint64_t tag) {
    uint64_t sets = cache->sets;
    Line *set = cache->lines + (sets & (sets - 1) ? tag % sets : tag & (sets - 1)) * cache->ways;
    Line *oldest = set;
    for (Line *line = set; line < set + cache->ways; line++) {
        if (line->tag == tag) return line;
        if (line->last_use < oldest->last_use) oldest = line;
    }
    return oldest;
}

static uint64_t transfer_line(MemorySystem *system, uint32_t depth, uint32_t memory, uint64_t tag,
                              bool write, uint64_t now);

// Gives `line` of the cache at `depth` to `tag`. Returns when the old content has been accepted.
static uint64_t replace_line(MemorySystem *system, uint32_t depth, Line *line, uint32_t memory,
                             uint64_t tag, bool fetch, uint64_t now) {
    line->arrival = fetch ? transfer_line(system, depth + 1, memory, tag, false, now) : now;
    uint64_t accepted = now;
    if (line->dirty)
        accepted = transfer_line(system, depth + 1, line->memory, line->tag, true, now);
    line->tag = tag;
    line->memory = memory;
    line->dirty = line->prefetched = false;
    line->last_use = ++system->clock;
    return accepted;
}

// Reads a line from, or writes one back to, the level at `depth`. Returns when that is done.
static uint64_t transfer_line(MemorySystem *system, uint32_t depth, uint32_t memory, uint64_t tag,
                              bool write, uint64_t now) {
    bool is_cache = depth < system->h.cache_count;
    Level *level = is_cache ? &system->h.caches[depth] : &system->h.memories[memory];
    level->accesses++;
    uint64_t start = use_port(level, 1ull << system->h.line_shift, now);
    uint64_t done = write ? start : start + level->latency;
    if (!is_cache) return done;
    Line *line = find_line(level, tag);
    if (line->tag != tag) {
        level->misses++;
        uint64_t accepted = replace_line(system, depth, line, memory, tag, !write, now);
        if (write) done = later(done, accepted);
    }
    line->dirty |= write;
    line->last_use = ++system->clock;
    return write ? done : later(done, line->arrival);
}

// The miss slot that comes free first. Lines from different levels arrive out of order.
static uint64_t *next_slot(MemorySystem *system) {
    uint64_t *first = system->miss_done;
    for (uint64_t *slot = first; slot < system->miss_done + system->h.miss_slots; slot++)
        if (*slot < *first) first = slot;
    return first;
}

// Gives a line of the first cache to `tag`. Returns the cycle in which that can begin: fetching it
// takes a miss slot, and a dirty old content takes a place in the write buffer.
static NOINLINE uint64_t handle_miss(MemorySystem *system, Line *line, uint32_t memory,
                                     uint64_t tag, bool fetch, uint64_t now) {
    uint64_t *slot = fetch ? next_slot(system) : 0;
    uint64_t *place = line->dirty ? &system->write_done[system->oldest_write] : 0;
    uint64_t start = later(now, later(slot ? *slot : 0, place ? *place : 0));
    uint64_t accepted = replace_line(system, 0, line, memory, tag, fetch, start);
    if (slot) *slot = line->arrival;
    if (place) {
        *place = accepted;
        system->oldest_write = (system->oldest_write + 1) % system->h.miss_slots;
    }
    return start;
}

// Follows ascending runs of lines. The longer a run has lasted, the further ahead it fetches.
static NOINLINE void train_prefetcher(MemorySystem *system, uint32_t memory, uint64_t tag,
                                      uint64_t now) {
    if (!system->h.stream_count) return;
    Stream *stream = system->streams;
    for (Stream *other = stream; other < system->streams + system->h.stream_count; other++)
        if (stream->expected != tag &&
            (other->expected == tag || other->last_use < stream->last_use))
            stream = other;
    if (stream->expected != tag) {
        stream->requested = tag;
        stream->distance = 0;
    } else if (stream->distance < system->h.prefetch_distance) {
        stream->distance++;
    }
    stream->expected = tag + 1;
    stream->requested = later(stream->requested, tag);
    stream->last_use = system->clock;
    while (stream->requested < tag + stream->distance && *next_slot(system) <= now) {
        Line *line = find_line(system->h.caches, ++stream->requested);
        if (line->tag == stream->requested) continue;
        handle_miss(system, line, memory, stream->requested, true, now);
        line->prefetched = true;
    }
}

// One line of a load, a store or a software prefetch, in the first cache.
static INLINE Line *touch_line(MemorySystem *system, uint32_t memory, uint64_t tag, bool fetch,
                               bool train, uint64_t now) {
    Level *first = system->h.caches;
    Line **hint = &system->hints[tag % LINE_HINTS];
    Line *line = *hint && (*hint)->tag == tag ? *hint : find_line(first, tag);
    bool missed = line->tag != tag;
    first->accesses++;
    if (missed) {
        first->misses++;
        uint64_t start = handle_miss(system, line, memory, tag, fetch, now);
        system->blocked = later(system->blocked, start);
    }
    line->last_use = ++system->clock;
    if (train && (missed || line->prefetched)) {
        line->prefetched = false;
        train_prefetcher(system, memory, tag, now);
    }
    return *hint = line;
}

static inline void time_access(MemorySystem *system, uint32_t memory, uint64_t address,
                               uint64_t size, bool write, uint64_t now) {
    bool cached = system->h.cache_count;
    Level *first = cached ? system->h.caches : &system->h.memories[memory];
    uint64_t arrival = now + first->latency;
    if (!cached || size > 8) { // a cache serves scalars from its banks, beside the port
        system->blocked = later(system->blocked, use_port(first, size, now));
        arrival = port_done(first);
    } else {
        first->bytes += size;
    }
    first->accesses += !cached;
    uint32_t shift = system->h.line_shift;
    uint64_t end = address + size;
    for (uint64_t start = address >> shift << shift; cached && start < end;
         start += 1ull << shift) {
        // A store fetches the line first, unless it covers it or goes on from the last store.
        bool streams = start >= address && (end - start >> shift || address == system->store_end);
        Line *line =
            touch_line(system, memory, (start >> shift) + 1, !(write && streams), !write, now);
        line->dirty |= write;
        arrival = later(arrival, line->arrival);
    }
    if (write)
        system->store_end = end;
    else
        system->arrival = later(system->arrival, arrival);
}

static void time_prefetch(MemorySystem *system, uint32_t memory, uint64_t address, uint64_t now) {
    if (system->h.cache_count)
        touch_line(system, memory, (address >> system->h.line_shift) + 1, true, false, now);
}
