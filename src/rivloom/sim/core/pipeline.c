// Fetch, in-order issue and the entry points for the host.
#include "hart.h"

static Operation **bucket_of(Hart *hart, uint32_t word) {
    return &hart->buckets[word * 0x9e3779b1u / (0x100000000 / OPERATION_BUCKETS)];
}

static inline bool suits(const Operation *op, uint32_t mode) {
    return (mode & op->mode_mask) == op->mode;
}

// The slow path of fetch: finds the operation at pc, or stops so that the host can decode it.
static NOINLINE Operation *fetch(Hart *hart, const Window *code, bool resuming) {
    uint64_t offset = hart->r.pc - code->base;
    Slot *slot = &code->slots[offset / 2];
    uint64_t size = (code->bytes[offset] & 3) == 3 ? 4 : 2;
    if (slot->breakpoint && !resuming) return hart->stop = STOP_BREAKPOINT, (Operation *)0;
    if (offset + size > code->readable) return hart->stop = STOP_BAD_FETCH, (Operation *)0;
    hart->r.word = 0;
    for (uint64_t i = 0; i < size; i++)
        hart->r.word |= (uint32_t)code->bytes[offset + i] << 8 * i;
    Operation *op = *bucket_of(hart, hart->r.word);
    while (op && !(op->word == hart->r.word && suits(op, hart->r.mode)))
        op = op->next;
    if (!op) hart->stop = STOP_DECODE;
    if (!slot->breakpoint) slot->operation = op;
    return op;
}

// The first cycle from `cycle` on with all of `op`'s sources ready. Unused places name x0.
static INLINE uint64_t sources_ready(const Hart *hart, const Operation *op, uint64_t cycle) {
    const uint64_t *ready = hart->ready;
    const uint8_t *source = op->sources;
    cycle = later(cycle, later(ready[source[0]], ready[source[1]]));
    PLAIN_LOOP
    for (source += 2; *source; source += 4)
        cycle = later(cycle, later(later(ready[source[0]], ready[source[1]]),
                                   later(ready[source[2]], ready[source[3]])));
    return cycle;
}

// The tick from which `op`'s pipe can take it.
static inline uint64_t pipe_free(const Hart *hart, const Operation *op) {
    const Pipe *pipe = &hart->pipes[op->pipe];
    return pipe->free + (pipe->unit == op->unit ? 0 : op->turnaround);
}

// Advances to the cycle in which `op` issues: its sources are ready, its pipe and an issue slot
// are free, and its result will not be written before an earlier instruction's.
static INLINE void issue(Hart *hart, const Operation *op) {
    uint64_t previous = hart->r.cycle, latency = op->latency;
    uint64_t cycle = previous + (hart->issued >= hart->r.issue_width);
    cycle = later(later(cycle, hart->memory.blocked), hart->last_writeback - latency);
    if (op->pipe) {
        uint64_t free = pipe_free(hart, op);
        cycle = sources_ready(hart, op, later(cycle, free / TICKS));
        hart->pipes[op->pipe] = (Pipe){later(free, cycle * TICKS) + op->occupancy, op->unit};
    } else {
        cycle = sources_ready(hart, op, cycle);
    }
    hart->last_writeback = hart->memory.arrival = cycle + latency;
    hart->issued = cycle == previous ? hart->issued + 1 : 1;
    hart->r.cycle = cycle;
}

// Marks when `op`'s results can be read, which for a load is known only once it has run.
static inline void write_back(Hart *hart, const Operation *op) {
    uint64_t *ready = &hart->ready[op->first_result], arrival = hart->memory.arrival;
    *ready = arrival;
    PLAIN_LOOP
    for (int i = op->result_count; i > 1; i -= 2)
        ready[i - 1] = ready[i - 2] = arrival;
}

// Two-bit counters, chosen by the branch's address and the outcomes before it.
static INLINE bool predict(Hart *hart, uint64_t pc, bool taken) {
    uint8_t *counter = &hart->predictor[(pc / 2 ^ hart->history) % PREDICTOR_ENTRIES];
    bool right = (*counter < 2) == taken; // a counter starts out expecting the branch to be taken
    *counter += taken ? -(*counter > 0) : *counter < 3;
    hart->history = hart->history << 1 | taken;
    return right;
}

// The address of the instruction after `op`. If it was mispredicted, the core waits.
static INLINE uint64_t follow(Hart *hart, const Operation *op, uint64_t pc) {
    uint64_t next = hart->jumped ? hart->next_pc : pc + op->size;
    hart->jumped = false;
    if (op->is_branch && !predict(hart, pc, next != pc + op->size)) {
        hart->refilled = hart->r.cycle + 1 + hart->r.mispredict_penalty;
        hart->memory.blocked = later(hart->memory.blocked, hart->refilled);
    }
    return next;
}

// Of all that `op` must wait for, what comes last. In a tie, the cause that is listed first here.
static Stall stall_cause(const Hart *hart, const Operation *op) {
    uint64_t loaded = 0;
    for (const uint8_t *source = op->sources; *source; source++)
        if (hart->waits_for_memory[*source]) loaded = later(loaded, hart->ready[*source]);
    const struct {
        Stall cause;
        int64_t until;
    } waits[] = {
        {STALL_BRANCH, hart->refilled},
        {STALL_PIPE, op->pipe ? pipe_free(hart, op) / TICKS : 0},
        {STALL_MEMORY, later(hart->memory.blocked, loaded)},
        {STALL_DEPENDENCY, sources_ready(hart, op, 0)},
        {STALL_WRITEBACK, hart->last_writeback - op->latency},
    };
    int last = 0;
    for (int i = 1; i < STALL_CAUSES; i++)
        if (waits[i].until > waits[last].until) last = i;
    return waits[last].cause;
}

// `issue`, with the cycles since the instruction before charged to this one.
static inline void issue_and_count(Hart *hart, const Operation *op, Tally *tally) {
    uint64_t previous = hart->r.cycle;
    Stall cause = stall_cause(hart, op);
    issue(hart, op);
    tally->cycles += hart->r.cycle - previous;
    hart->r.stalls[cause] += later(hart->r.cycle - previous - 1, 0);
}

static inline void count_retirement(Hart *hart, const Operation *op, Tally *tally) {
    tally->instructions++;
    hart->r.retired = op;
    PLAIN_LOOP
    for (int i = 0; i < op->result_count; i++)
        hart->waits_for_memory[op->first_result + i] = hart->memory.arrival > hart->last_writeback;
}

// The hot loop. It runs until a stop, until `limit`, or until the program leaves `code`.
static INLINE void run_window(Hart *hart, const Window *code, uint64_t limit, bool resuming,
                              bool counting) {
    uint64_t pc = hart->r.pc;
    const Slot *slot = &code->slots[(pc - code->base) / 2];
    Operation *op = fetch(hart, code, resuming);
    while (op) {
        Tally *tally = &code->tallies[slot - code->slots];
        counting ? issue_and_count(hart, op, tally) : issue(hart, op);
        op->body(hart, op);
        hart->r.x[0] = 0;
        if (RARELY(hart->stop)) {
            if (hart->stop >= STOP_BAD_FETCH) return;
            limit = 0; // the instruction retires, and is the last
        }
        write_back(hart, op);
        op->executions++;
        if (counting) count_retirement(hart, op, tally);
        hart->r.previous_pc = pc;
        bool is_last = ++hart->r.instructions >= limit;
        // The constants let the host look up the next instruction without waiting for this one.
        if (RARELY(!op->is_plain)) {
            hart->r.pc = pc = follow(hart, op, pc);
            if (pc - code->base >= code->size) return;
            slot = &code->slots[(pc - code->base) / 2];
        } else {
            hart->r.pc = pc += 4;
            slot += 2; // empty slots follow the window's last
        }
        if (RARELY(is_last)) return;
        op = slot->operation;
        if (RARELY(!op || !suits(op, hart->r.mode)))
            op = pc - code->base < code->size ? fetch(hart, code, false) : 0;
    }
}

static NOINLINE void run_plainly(Hart *hart, const Window *code, uint64_t limit, bool resuming) {
    run_window(hart, code, limit, resuming, false);
}

static NOINLINE void run_counting(Hart *hart, const Window *code, uint64_t limit, bool resuming) {
    run_window(hart, code, limit, resuming, true);
}

static const Window *find_window(const AddressMap *map, uint64_t pc) {
    for (uint32_t i = 0; i < map->window_count; i++)
        if (pc - map->windows[i].base < map->windows[i].size) return &map->windows[i];
    return 0;
}

// Runs until something needs the host, or `limit` instructions have retired in all. With
// `resuming`, a breakpoint at the first instruction is passed over.
EXPORT Stop run(Hart *hart, uint64_t limit, bool resuming) {
    for (hart->stop = STOP_NONE; !hart->stop; resuming = false) {
        if (hart->r.instructions >= limit) return STOP_LIMIT;
        const Window *code = find_window(&hart->map, hart->r.pc);
        if (!code) return STOP_BAD_FETCH;
        (hart->r.counting ? run_counting : run_plainly)(hart, code, limit, resuming);
    }
    return hart->stop;
}

EXPORT void add_operation(Hart *hart, Operation *op) {
    Operation **bucket = bucket_of(hart, op->word);
    op->next = *bucket;
    *bucket = op;
}

EXPORT void forget_code(Hart *hart) { refetch(hart); }

EXPORT AddressMap *map_of(Hart *hart) { return &hart->map; }

EXPORT Hierarchy *hierarchy_of(Hart *hart) { return &hart->memory.h; }

// The host allocates the hart and the cache lines, and checks its view of the other structures.
EXPORT const uint64_t sizes[] = {sizeof(Hart),       sizeof(Line),      sizeof(Registers),
                                 sizeof(AddressMap), sizeof(Operation), sizeof(Hierarchy)};
