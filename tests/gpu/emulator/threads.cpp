#include "tests/gpu/emulator/threads.h"

#include <algorithm>
#include <array>
#include <link.h>
#include <random>
#include <sched.h>
#include <string.h>
#include <ucontext.h>

extern "C" {
#include "base/error.h"
}

dim3 threadIdx, blockIdx, blockDim, gridDim;
// `__shared__` means thread_local here. So while a kernel runs, the program's thread-local storage is the
// running block's shared memory, and this is its dynamic part.
alignas(1024) thread_local char shared_bytes[emulator::MOST_SHARED_BYTES];

namespace emulator {

constexpr size_t STACK_BYTES = 96 << 10;
constexpr unsigned EARLY_BLOCKS = 2, BLOCKS_A_MULTIPROCESSOR = 2;

enum State { READY, AT_WARP, AT_BLOCK, AT_INPUTS, GIVING_WAY, ENDED };

using Context = void *[5]; // for __builtin_setjmp, which unlike swapcontext makes no system call

struct Copy {
    void *to;
    size_t size, group;
    std::array<char, 16> bytes;
};

struct Thread {
    Context context;
    unsigned index;
    State state;
    Thread *next; // the lane that runs after it
    Combine combine;
    void *operands;
    std::vector<Copy> copies;
    size_t groups;
};

struct Block {
    unsigned index;
    std::vector<Thread *> threads;
    std::vector<char> shared; // while another block runs
};

int setting(const char *variable, int otherwise) {
    return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

int multiprocessors() {
    return setting("EMULATOR_MULTIPROCESSORS", 6);
}

static std::mt19937 chance(setting("EMULATOR_SEED", 0));
static Context scheduler;
static Kernel *kernel;
static Thread *running;
static std::vector<Thread *> idle;

void fail(const char *complaint) {
    die("emulator: %s, in thread %u of block %u of %s", complaint, threadIdx.x, blockIdx.x, kernel->name);
}

static __attribute__((noipa)) void jump(Context to) {
    __builtin_longjmp(to, 1);
}

// To the first lane from `next` on that is ready, or else to the scheduler.
static __attribute__((noipa)) void pass_on(Context from, Thread *next) {
    while (next && next->state != READY) next = next->next;
    running = next;
    if (next) threadIdx = next->index;
    if (!__builtin_setjmp(from)) jump(next ? next->context : scheduler);
}

static void pause(State state) {
    running->state = state;
    pass_on(running->context, running->next);
}

static void serve_kernels() {
    for (;;) {
        pause(ENDED);
        kernel->run_thread();
    }
}

static Thread *take_thread() {
    if (!idle.empty()) {
        Thread *thread = idle.back();
        idle.pop_back();
        return thread;
    }
    Thread *thread = running = new Thread{};
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES - chance() % 64 * 64}; // spread over the cache
    makecontext(&start, serve_kernels, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
    return thread;
}

void meet_warp(Combine combine, void *operands) {
    running->combine = combine;
    running->operands = operands;
    pause(AT_WARP);
}

void meet_block() {
    pause(AT_BLOCK);
}

void meet_earlier_kernels() {
    kernel->has_waited = true;
    if (!kernel->has_inputs) pause(AT_INPUTS);
}

void give_way() {
    pause(GIVING_WAY);
}

void start_copy(void *to, const void *from_or_null, size_t size) {
    if (((uintptr_t)to | (uintptr_t)from_or_null) % size) fail("a copy is not aligned");
    Copy copy = {to, size, running->groups, {}};
    if (from_or_null) memcpy(copy.bytes.data(), from_or_null, size);
    running->copies.push_back(copy);
    memset(to, POISON, size);
}

void cp_async_commit() {
    running->groups++;
}

void land_copies(size_t pending_groups) {
    auto &copies = running->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending_groups < running->groups; copy++)
        memcpy(copy->to, copy->bytes.data(), copy->size);
    copies.erase(copies.begin(), copy);
}

char *dynamic_shared_memory() {
    return shared_bytes;
}

static std::pair<char *, size_t> all_shared_memory() {
    std::pair<char *, size_t> found;
    auto in_program = [](dl_phdr_info *program, size_t, void *out) {
        for (auto part = program->dlpi_phdr; part < program->dlpi_phdr + program->dlpi_phnum; part++) {
            if (part->p_type == PT_TLS)
                *(decltype(found) *)out = {(char *)program->dlpi_tls_data, part->p_memsz};
        }
        return 1;
    };
    dl_iterate_phdr(in_program, &found);
    return found;
}

// Keeps the host's own thread-local variables from the blocks that run in its lifetime.
struct SavedThreadLocals {
    const std::pair<char *, size_t> memory = all_shared_memory();
    const std::vector<char> bytes{memory.first, memory.first + memory.second};

    ~SavedThreadLocals() {
        memcpy(memory.first, bytes.data(), bytes.size());
    }
};

// Until its lanes wait for something outside it.
static void run_warp(Thread *const *lanes) {
    const int stride = chance() % LANES | 1, first = chance() % LANES;
    for (int i = 0; i < LANES; i++)
        lanes[(first + i * stride) % LANES]->next =
            i + 1 < LANES ? lanes[(first + (i + 1) * stride) % LANES] : 0;
    for (;;) {
        pass_on(scheduler, lanes[first]);
        void *operands[LANES] = {};
        Combine combine = nullptr;
        for (int i = 0; i < LANES; i++) {
            if (lanes[i]->state == ENDED) continue;
            if (lanes[i]->state != AT_WARP) return;
            if (combine && combine != lanes[i]->combine) fail("lanes meet in different instructions");
            combine = lanes[i]->combine;
            operands[i] = lanes[i]->operands;
        }
        if (!combine) return;
        combine(operands);
        for (int i = 0; i < LANES; i++) lanes[i]->state = lanes[i]->state == ENDED ? ENDED : READY;
    }
}

static size_t wake(Block &block, State state) {
    size_t count = 0;
    for (Thread *thread : block.threads) {
        if (thread->state == state) thread->state = READY, count++;
    }
    return count;
}

// Until it ends, which gives true, or waits for something outside it.
static bool run_warps(Block &block) {
    std::vector<size_t> warps(block.threads.size() / LANES);
    std::iota(warps.begin(), warps.end(), 0);
    wake(block, GIVING_WAY);
    if (kernel->has_inputs) wake(block, AT_INPUTS);
    do {
        std::shuffle(warps.begin(), warps.end(), chance);
        for (size_t warp : warps) run_warp(&block.threads[warp * LANES]);
        size_t counts[ENDED + 1] = {};
        for (Thread *thread : block.threads) counts[thread->state]++;
        if (counts[GIVING_WAY] || counts[AT_INPUTS]) return false;
        if (counts[AT_WARP]) fail("some lanes of a warp wait for the block, and others for them");
    } while (wake(block, AT_BLOCK));
    return true;
}

// Frees a block that has ended, and keeps any other resident.
static void run_block(Kernel *owner, Block *block) {
    static const auto found = all_shared_memory();
    const auto [shared, shared_size] = found;
    static const std::vector<char> poison(shared_size, POISON);
    kernel = owner;
    blockIdx = block->index, blockDim = owner->threads, gridDim = owner->blocks;
    memcpy(shared, block->shared.empty() ? poison.data() : block->shared.data(), shared_size);
    if (!run_warps(*block)) {
        block->shared.assign(shared, shared + shared_size);
        owner->resident.push_back(block);
        return;
    }
    if (memcmp(shared_bytes + owner->shared_bytes, poison.data(), MOST_SHARED_BYTES - owner->shared_bytes))
        fail("more shared memory was written than the launch asked for");
    idle.insert(idle.end(), block->threads.begin(), block->threads.end());
    delete block;
}

static void start_block(Kernel *owner) {
    Block *block = new Block{owner->unstarted.back()};
    owner->unstarted.pop_back();
    for (unsigned i = 0; i < owner->threads; i++) {
        Thread *thread = take_thread();
        thread->index = i, thread->state = READY;
        thread->copies.clear();
        block->threads.push_back(thread);
    }
    run_block(owner, block);
}

static void shuffle_blocks(Kernel *owner) {
    owner->unstarted.resize(owner->blocks);
    std::iota(owner->unstarted.begin(), owner->unstarted.end(), 0);
    std::shuffle(owner->unstarted.begin(), owner->unstarted.end(), chance);
}

void Kernel::start_early() {
    if (!resident.empty()) return;
    const SavedThreadLocals saved;
    shuffle_blocks(this);
    while (!unstarted.empty() && resident.size() < EARLY_BLOCKS) start_block(this);
    if (resident.empty()) fail("no block waited for its inputs");
}

void Kernel::finish() {
    const SavedThreadLocals saved;
    const size_t room = BLOCKS_A_MULTIPROCESSOR * multiprocessors();
    if (resident.empty()) shuffle_blocks(this);
    has_inputs = true;
    while (!unstarted.empty() || !resident.empty()) {
        std::vector<Block *> waiting;
        waiting.swap(resident);
        for (Block *block : waiting) run_block(this, block);
        while (!unstarted.empty() && resident.size() < room) start_block(this);
        if (!resident.empty()) sched_yield();
    }
    // The next kernel would wait for this one alone, and so overtake those before it.
    if (!has_waited) fail("no block waited for its inputs");
}

} // namespace emulator
