// Fetch, in-order issue and the entry points for the host.
#include "hart.h"

static Operation **bucket_of(Hart *hart, uint32_t word) {
    return &hart->buckets[word * 0x9e3779b1u / (0x100000000 / OPERATION_BUCKETS)];
}

static inline bool suits(const Operation *op, uint32_t mode) {
    return (mode & op->mode_mask) == op->mode;
}

// The slow path of fetch: finds the operation at pc, or stops so that the host can decode it.
static Operation *fetch(Hart *hart, const Region *code, bool resuming) {
    uint64_t offset = hart->r.pc - code->base;
    Slot *slot = &code->slots[offset / 2];
    uint64_t size = (code->bytes[offset] & 3) == 3 ? 4 : 2;
    if (slot->breakpoint && !resuming) return hart->stop = STOP_BREAKPOINT, (Operation *)0;
    if (offset + size > code->size) return hart->stop = STOP_BAD_FETCH, (Operation *)0;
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

// Advances to the cycle in which `op` issues: its sources are ready, its pipe and an issue slot
// are free, and its result will not be written before an earlier instruction's.
static inline uint64_t issue(Hart *hart, const Operation *op) {
    uint64_t cycle = hart->r.cycle + (hart->issued >= hart->r.issue_width);
    for (int i = 0; i < op->source_count; i++)
        cycle = later(cycle, hart->ready[op->sources[i]]);
    uint64_t pipe_free = hart->pipe_free[op->pipe];
    if (hart->pipe_unit[op->pipe] != op->unit) pipe_free += op->turnaround;
    hart->pipe_unit[op->pipe] = op->unit;
    cycle = later(cycle, later(pipe_free / TICKS, hart->memory.blocked));
    cycle = later(cycle + op->latency, hart->last_writeback) - op->latency;
    hart->pipe_free[op->pipe] = later(pipe_free, cycle * TICKS) + op->occupancy;
    hart->last_writeback = hart->memory.arrival = cycle + op->latency;
    hart->issued = cycle == hart->r.cycle ? hart->issued + 1 : 1;
    return hart->r.cycle = cycle;
}

// Two-bit counters, chosen by the branch's address and the outcomes before it.
static inline bool predict(Hart *hart, uint64_t pc, bool taken) {
    uint8_t *counter = &hart->predictor[(pc / 2 ^ hart->history) % PREDICTOR_ENTRIES];
    bool right = (*counter < 2) == taken; // a counter starts out expecting the branch to be taken
    *counter += taken ? -(*counter > 0) : *counter < 3;
    hart->history = hart->history << 1 | taken;
    return right;
}

static inline void execute(Hart *hart, Operation *op) {
    uint64_t pc = hart->r.pc, cycle = issue(hart, op);
    hart->next_pc = pc + op->size;
    op->body(hart, op);
    if (hart->stop >= STOP_BAD_FETCH) return;
    hart->r.x[0] = 0;
    for (int i = 0; i < op->result_count; i++)
        hart->ready[op->first_result + i] = hart->memory.arrival;
    if (op->is_branch && !predict(hart, pc, hart->next_pc != pc + op->size))
        hart->memory.blocked = later(hart->memory.blocked, cycle + 1 + hart->r.mispredict_penalty);
    op->executions++;
    hart->r.instructions++;
    hart->r.pc = hart->next_pc;
}

// Runs until something needs the host, or `limit` instructions have retired in all. With
// `resuming`, a breakpoint at the first instruction is passed over.
EXPORT Stop run(Hart *hart, uint64_t limit, bool resuming) {
    const Region *code = 0;
    for (hart->stop = STOP_NONE; !hart->stop; resuming = false) {
        if (hart->r.instructions >= limit) return STOP_LIMIT;
        uint64_t pc = hart->r.pc;
        if (!code || pc - code->base >= code->size) code = find_region(hart, pc, 2);
        if (!code || !code->slots) return STOP_BAD_FETCH;
        Operation *op = code->slots[(pc - code->base) / 2].operation;
        if (!op || !suits(op, hart->r.mode)) op = fetch(hart, code, resuming);
        if (op) execute(hart, op);
    }
    return hart->stop;
}

EXPORT void add_operation(Hart *hart, Operation *op) {
    Operation **bucket = bucket_of(hart, op->word);
    op->next = *bucket;
    *bucket = op;
}

EXPORT bool add_region(Hart *hart, const Region *region) {
    if (hart->region_count == MAX_REGIONS) return false;
    hart->regions[hart->region_count++] = *region;
    return true;
}

EXPORT Hierarchy *hierarchy_of(Hart *hart) { return &hart->memory.h; }

// The host allocates the hart and the cache lines, and checks its view of the other structures.
EXPORT const uint64_t sizes[] = {sizeof(Hart),   sizeof(Line),      sizeof(Registers),
                                 sizeof(Region), sizeof(Operation), sizeof(Hierarchy)};
