// The benchmark's command line, checked and ready to use.
#pragma once

#include "server/flags/flags.h"

typedef enum { BACKEND_OPENAI, BACKEND_VLLM, BACKEND_CHAT } Backend;
typedef enum { METRIC_TTFT, METRIC_TPOT, METRIC_ITL, METRIC_E2EL, METRIC_COUNT } Metric;

extern const char *const BACKEND_NAMES[];
extern const char *const METRIC_NAMES[METRIC_COUNT];

typedef struct {
    Backend backend;
    const char *base_url, *host, *endpoint;
    int port;
    FlagList headers;
    int ready_seconds;
    const char *model, *served_model_name, *tokenizer;

    int dataset; // there is only the random one
    int num_prompts, input_length, output_length, prefix_length;
    double range_ratio;
    uint64_t seed;
    double request_rate, burstiness;
    int max_concurrency; // 0 is no limit
    int num_warmups;

    bool ignore_eos;
    // NaN leaves the choice to the server.
    double temperature, top_p, top_k, min_p, presence_penalty, frequency_penalty, repetition_penalty;
    const Json *extra_body;

    const char *percentile_metrics, *metric_percentiles, *label, *result_dir, *result_filename;
    FlagList goodput, metadata;
    bool disable_progress, save_result, save_detailed, append_result;

    // Worked out from the above.
    const char *root_url; // the server's, with no /v1
    const char *endpoint_url;
    bool shown[METRIC_COUNT];
    double objectives[METRIC_COUNT]; // the most seconds that a good request takes
    double *percentiles;
    size_t percentile_count;
} BenchOptions;

// As flags_parse.
bool bench_options_parse(int argc, char **argv, Arena *arena, BenchOptions *options, int *status);
