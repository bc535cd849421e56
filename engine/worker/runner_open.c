// Starting a runner: check the model, share out the memory, warm up, capture graphs, and load the weights.
// Whatever can be refused is refused before the weights are read.
#include "base/log.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "engine/link/messages.h"
#include "engine/worker/budget.h"
#include "engine/worker/runner_state.h"
#include "kernels/dry_run/device.h"
#include "models/architecture.h"
#include "models/preload.h"

static Results claim_results(Claim *claim, void *(*take)(Claim *, size_t, size_t), const StepSize *largest) {
    return (Results){
        .drawn = take(claim, largest->draws, sizeof(int32_t)),
        .drawn_scores = take(claim, largest->draws, sizeof(Score)),
        .prompt_scores = take(claim, largest->scored, sizeof(Score)),
    };
}

static void claim_biases_and_masks(Runner *runner, Claim *claim, const EngineLimits *limits) {
    size_t mask_bytes = mask_words(limits->vocabulary) * sizeof(uint32_t);
    runner->bias_room = limits->bias_room;
    runner->mask_rows = limits->mask_rows;
    runner->biases = claim_memory(claim, limits->bias_room, sizeof(TokenBias));
    runner->masks = claim_memory(claim, limits->mask_rows, mask_bytes);
    for (int i = 0; i < STEPS_A_RANK; i++) {
        runner->flights[i].new_biases = claim_staging(claim, limits->bias_room, sizeof(TokenBias));
        runner->flights[i].new_masks = claim_staging(claim, runner->largest.draws, mask_bytes);
    }
}

// This rank's share of its device, or the least share that any rank has. No rank allocates meanwhile.
static void measure_memory(const Runner *runner, size_t *available, size_t *total) {
    const Peers *peers = &runner->peers;
    rank_group_barrier(&peers->group);
    runner->device->ops->memory(runner->device, available, total);
    *available = rank_group_min(&peers->group, *available / peers->ranks_on_device);
    *total = rank_group_min(&peers->group, *total / peers->all_ranks_on_device);
}

// Takes the memory whose size follows from the largest step, and notes it in the budget.
static bool claim_workspace(Runner *runner, const EngineLimits *limits, Budget *budget, Error *error) {
    Device *device = runner->device;
    int tokens = limits->max_num_batched_tokens, spans = MIN(limits->max_num_seqs, tokens);
    runner->largest = (StepSize){.tokens = tokens, .spans = spans, .draws = spans, .scored = tokens};
    WorkLimits work = {.tokens = tokens, .spans = spans, .logit_rows = MIN(tokens, LOGIT_ROWS)};
    Claim claim = {.device = device};
    model_claim_activations(runner->model, &claim, &work);
    runner->logits = claim_memory(&claim, (size_t)work.logit_rows * work.vocabulary, sizeof(float));
    runner->results = claim_results(&claim, claim_memory, &runner->largest);
    claim_biases_and_masks(runner, &claim, limits);
    if (claim.failed || claim.bytes > budget->available) {
        return error_set(
            error,
            "steps of %d tokens need %.2f GiB, but %s has %.2f GiB free: lower --max-num-batched-tokens",
            tokens, (double)claim.bytes / GIB, device->name, (double)budget->available / GIB);
    }

    size_t before, after, total;
    measure_memory(runner, &before, &total);
    if (!device->ops->reserve(device, &work, error)) return false;
    measure_memory(runner, &after, &total);
    budget->workspace =
        rank_group_max(&runner->peers.group, claim.bytes + (before > after ? before - after : 0));
    return true;
}

// Takes the memory whose size follows from the number of blocks and the longest sequence.
static bool claim_cache(Runner *runner, const EngineLimits *limits, Error *error) {
    Claim claim = {.device = runner->device};
    size_t tokens = (size_t)limits->block_count * limits->block_size;
    model_claim_cache(runner->model, &claim, tokens);
    model_claim_states(runner->model, &claim, limits->state_count);
    runner->largest.has_states = limits->state_count > 0;
    runner->history = claim_memory(&claim, tokens, sizeof(int32_t));

    runner->block_size = limits->block_size;
    runner->largest.blocks =
        (size_t)runner->largest.spans * CEIL_DIV(limits->max_model_len, limits->block_size);
    size_t step_bytes = step_lay_out(NULL, runner->largest).bytes;
    runner->buffer = claim_memory(&claim, 1, step_bytes);
    for (int i = 0; i < STEPS_A_RANK; i++) {
        runner->flights[i].buffer = claim_staging(&claim, 1, step_bytes);
        runner->flights[i].results = claim_results(&claim, claim_staging, &runner->largest);
        if (runner->pools)
            runner->flights[i].embeddings = claim_staging(&claim, runner->largest.draws,
                                                          runner->model->config.hidden_size * sizeof(Bf16));
    }
    return !claim.failed ||
           error_set(error,
                     "%s has no room for a KV cache of %.2f GiB: lower --gpu-memory-utilization or "
                     "--num-gpu-blocks-override",
                     runner->device->name, (double)claim.bytes / GIB);
}

// `rank` counts through the engine's stages.
static Model *open_model(const EngineOptions *options, int rank, Error *error) {
    int size = options->layout.tensor_size;
    Place place = {rank % size, size, options->expert_parallel, rank / size, options->layout.stages};
    Model *model = model_open(options->model_folder, options->hf_overrides, place, error);
    if (!model) return NULL;
    model_use_fp8(model, options->fp8_weights, options->fp8_cache);
    if (options->runner == RUNNER_POOLING) model_drop_lm_head(model);
    const Rope *rope = &model->config.rope;
    if (!rope->is_dynamic || options->max_model_len <= rope->max_length) return model;
    error_set(error, "--max-model-len is %d, but dynamic RoPE is supported only within the trained %d tokens",
              options->max_model_len, rope->max_length);
    model_close(model);
    return NULL;
}

// Raises the budget to what this shard needs.
static void count_shard(Budget *budget, const Model *model) {
    budget->weights = MAX(budget->weights, weights_bytes(&model->weights));
    budget->cache_a_token = MAX(budget->cache_a_token, model_cache_bytes_a_token(model) + sizeof(int32_t));
    budget->state_bytes = MAX(budget->state_bytes, model_state_bytes(model));
}

// Every rank budgets for the most that any needs, and so comes to the same limits. The budget starts as zero,
// or has counted other shards.
static bool make_budget(Runner *runner, const EngineOptions *options, Budget *budget, EngineLimits *limits,
                        Error *error) {
    const Device *device = runner->device;
    const RankGroup *group = &runner->peers.group;
    count_shard(budget, runner->model);
    budget->weights = rank_group_max(group, budget->weights);
    budget->cache_a_token = rank_group_max(group, budget->cache_a_token);
    budget->state_bytes = rank_group_max(group, budget->state_bytes);
    budget->device_name = device->name;
    budget->is_gpu = device->is_gpu;
    budget->ranks_on_device = runner->peers.all_ranks_on_device;
    budget->longest_sequence = runner->model->config.rope.max_length;
    measure_memory(runner, &budget->available, &budget->total);
    budget->available = MIN(budget->available, budget->total); // other engines may be yet to take theirs
    const Routing *routing = &runner->model->config.experts.routing;
    *limits = (EngineLimits){runner->model->config.vocabulary,
                             .sparsity = routing->count / MAX(routing->chosen, 1)};
    budget_choose_batch(budget, options, limits);
    return claim_workspace(runner, limits, budget, error) &&
           budget_choose_cache(budget, options, limits, error);
}

// Counts each stage's first rank, which holds the most, and stands for the last of them with no peers to wait
// for. The caller closes its model, if any.
static Runner runner_for_dry_run(DryRunDevice *dry, const EngineOptions *options, Budget *budget,
                                 Error *error) {
    int sharing = dry->device.is_gpu ? 1 : ranks_in_all(options->layout);
    Runner runner = {&dry->device, .peers = {{.rank_count = 1}, .ranks_on_device = sharing, sharing}};
    *budget = (Budget){0};
    for (int rank = 0; rank < ranks_of_engine(options->layout); rank += options->layout.tensor_size) {
        model_close(runner.model);
        runner.model = open_model(options, rank, error);
        if (!runner.model) break;
        count_shard(budget, runner.model);
    }
    return runner;
}

// Ends the complaint about a budget with the fewest GPUs of its kind that would do. Returns false.
static bool suggest_ranks(const Budget *refused, EngineOptions options, Error *error) {
    if (!refused->is_gpu || options.promised.block_count) return false;
    int *size = &options.layout.tensor_size;
    for (int given = *size; ranks_of_engine(options.layout) <= MAX_GPUS; ++*size) {
        DryRunDevice dry = dry_run_device(refused->device_name, true, refused->available, refused->total);
        Error ignored;
        Budget budget;
        EngineLimits limits;
        Runner runner = runner_for_dry_run(&dry, &options, &budget, &ignored);
        bool fits = runner.model && make_budget(&runner, &options, &budget, &limits, &ignored);
        model_close(runner.model);
        if (fits && *size == given) return false; // so the trouble is not one of room
        if (fits) return error_set(error, "%s; it would fit with -tp %d", error->message, *size);
    }
    return refused->weights > refused->available &&
           error_set(error, "%s; no -tp would do on such GPUs, but a larger -pp may", error->message);
}

static bool settle_budget(Runner *runner, const EngineOptions *options, Budget *budget, EngineLimits *limits,
                          Error *error) {
    if (!make_budget(runner, options, budget, limits, error)) return suggest_ranks(budget, *options, error);
    if (runner->peers.group.rank == 0) budget_log(budget, options, limits);
    return true;
}

bool runner_dry_run(const EngineOptions *options, size_t memory, Error *error) {
    bool is_gpu = options->device.kind != DEVICE_CPU;
    size_t total = memory, available = memory - (is_gpu ? MIN(memory, CUDA_CONTEXT_BYTES) : 0);
    if (!memory) machine_memory(&available, &total);
    DryRunDevice dry = dry_run_device(is_gpu ? "the GPU" : "the CPU", is_gpu, available, total);
    Budget budget;
    Runner runner = runner_for_dry_run(&dry, options, &budget, error);
    Error lack;
    if (is_gpu && runner.model && !model_check_device(runner.model, runner.device, &lack))
        log_warning("%s", lack.message);
    EngineLimits limits;
    bool fits = runner.model && settle_budget(&runner, options, &budget, &limits, error);
    model_close(runner.model);
    return fits;
}

// The device is checked only now, because a checkpoint's tensors have the last word on their format.
static bool take_memory(Runner *runner, const EngineOptions *options, EngineLimits *limits, Error *error) {
    return model_check_device(runner->model, runner->device, error) &&
           settle_budget(runner, options, &(Budget){0}, limits, error) &&
           claim_cache(runner, limits, error) &&
           weights_place(&runner->model->weights, runner->device, error);
}

// One prompt, in the first blocks.
static void prefill_once(Runner *runner, const EngineLimits *limits, int length) {
    Sampling sampling = {.temperature = 1, .top_p = 0.9F, .repetition_penalty = 1};
    Plan plan = {0};
    ARRAY_PUSH(&plan.entries,
               (PlanEntry){.token_count = length, .length = length, .draws = true, .sampling = sampling});
    for (int i = 0; i < length; i++) ARRAY_PUSH(&plan.tokens, 0);
    for (int i = 0; i < CEIL_DIV(length, limits->block_size); i++) ARRAY_PUSH(&plan.blocks, i);
    runner_submit(runner, &plan);
    wait_for_device(runner->device);
    runner->collected = runner->submitted; // nobody wants its outcome
    plan_free(&plan);
}

// The GPU stands still while a kernel is loaded, and cuBLASLt has others for every few rows. So that requests
// seldom wait for that, one layer takes prompts of many lengths.
static void warm_up(Runner *runner, const EngineLimits *limits) {
    enum { LONGEST = 8192, SHORTEST = 256 };
    int *layer_count = &runner->model->shard.layers.count, all_layers = *layer_count;
    *layer_count = 1;
    int length = MIN(LONGEST, MIN(limits->max_model_len, limits->max_num_batched_tokens));
    do {
        prefill_once(runner, limits, length);
        length -= length / 16;
    } while (length >= SHORTEST);
    *layer_count = all_layers;
}

// 1, 2, 4, 8, 16, 24, 32, 40, and on with four sizes to each doubling.
static int next_captured_size(int size) {
    int step = MIN(size, 8);
    while (step * 8 <= size) step *= 2;
    return size + step;
}

static void capture_decoding(Runner *runner) {
    int largest = runner->largest.spans;
    for (int size = 1; size < largest; size = next_captured_size(size)) runner_capture(runner, size);
    runner_capture(runner, largest);
}

// The weights are still zeros.
static void prepare_steps(Runner *runner, const EngineOptions *options, const EngineLimits *limits) {
    rank_group_barrier(&runner->peers.group); // so that no kernel spins while a peer takes its memory
    double start = clock_seconds();
    if (runner->device->is_gpu) warm_up(runner, limits);
    if (runner->device->ops->launch_graph && !options->enforce_eager && !runner->pools)
        capture_decoding(runner);
    runner_check_peers(runner);
    if (runner->peers.group.rank == 0 && runner->graphs.count)
        log_info("captured decode graphs for %zu batch sizes in %.2f s", runner->graphs.count,
                 clock_seconds() - start);
}

// `checkpoint` is NULL for random weights.
static bool start(Runner *runner, const EngineOptions *options, Checkpoint *checkpoint, EngineLimits *limits,
                  Error *error) {
    Weights *weights = &runner->model->weights;
    Preload preload = {0};
    const char *folder = options->model_folder;
    if (checkpoint && !checkpoint_open(checkpoint, folder, error)) return false;
    if (!fingerprint_check(&options->fingerprint, folder, checkpoint, error)) return false;
    if (checkpoint) {
        if (!model_untie_lm_head(runner->model, checkpoint, error) ||
            !weights_find(weights, checkpoint, error))
            return false;
        preload_start(&preload, weights);
    }
    bool fits = take_memory(runner, options, limits, error);
    if (fits) prepare_steps(runner, options, limits);
    preload_stop(&preload);
    if (!fits) return false;
    if (!checkpoint) return weights_randomize(weights, runner->device, options->seed, error);
    // The second check finds a file that was overwritten while it was read.
    return weights_load(weights, runner->device, error) &&
           fingerprint_check(&options->fingerprint, folder, checkpoint, error);
}

Runner *runner_open(Device *device, const Peers *peers, const EngineOptions *options, EngineLimits *limits,
                    Error *error) {
    double began = clock_seconds();
    Runner *runner = NEW(Runner, 1);
    runner->device = device;
    runner->peers = *peers;
    runner->pools = options->runner == RUNNER_POOLING;
    Model *model = runner->model = open_model(options, peers->group.rank, error);
    if (model) model->comm = peers->comm, model->handoff = peers->handoff;
    Checkpoint checkpoint = {0};
    bool started =
        model && start(runner, options, options->dummy_weights ? NULL : &checkpoint, limits, error);
    checkpoint_close(&checkpoint);
    if (!started) {
        runner_close(runner);
        return NULL;
    }
    rank_group_barrier(&peers->group);
    if (peers->group.rank == 0) {
        log_info("loaded %s%s in %.2f s", model->config.architecture->name,
                 options->dummy_weights ? " with random weights" : "", clock_seconds() - began);
    }
    return runner;
}

void runner_close(Runner *runner) {
    if (!runner) return;
    runner->device->ops->close(runner->device);
    model_close(runner->model);
    free(runner->graphs.items);
    free(runner);
}
