// Scripts read both layouts, so labels and keys are vLLM's to the letter.
#include "server/bench/report.h"

#include <math.h>
#include <stdio.h>

#include "base/json_values.h"

enum { REPORT_WIDTH = 50, NAME_SIZE = 64 };

static const struct {
    const char *title, *name;
} HEADINGS[METRIC_COUNT] = {
    {"Time to First Token", "TTFT"},
    {"Time per Output Token (excl. 1st token)", "TPOT"},
    {"Inter-token Latency", "ITL"},
    {"End-to-end Latency", "E2EL"},
};

static double per_second(const Summary *summary, int64_t count) {
    return (double)count / summary->duration;
}

static double percentile_ms(const Samples *samples, double percent) {
    return 1000 * samples_percentile(samples, percent);
}

// The table.

static void print_rule(const char *title, char fill) {
    char line[REPORT_WIDTH + 1] = {0};
    Str text = str_from(title);
    memset(line, fill, REPORT_WIDTH);
    memcpy(line + (REPORT_WIDTH - text.size) / 2, text.data, text.size);
    puts(line);
}

static void print_count(const char *label, int64_t count) {
    printf("%-40s %-10lld\n", label, (long long)count);
}

static void print_figure(const char *label, double figure) {
    printf("%-40s %-10.2f\n", label, figure);
}

static void print_time(const char *statistic, Metric metric, double milliseconds) {
    char label[2 * NAME_SIZE];
    snprintf(label, sizeof label, "%s %s (ms):", statistic, HEADINGS[metric].name);
    print_figure(label, milliseconds);
}

static void print_metric(const BenchOptions *options, const Summary *summary, Metric metric) {
    const Samples *samples = &summary->samples[metric];
    print_rule(HEADINGS[metric].title, '-');
    print_time("Mean", metric, 1000 * samples_mean(samples));
    print_time("Median", metric, percentile_ms(samples, 50));
    for (size_t i = 0; i < options->percentile_count; i++) {
        char statistic[NAME_SIZE];
        snprintf(statistic, sizeof statistic, "P%.10g", options->percentiles[i]);
        print_time(statistic, metric, percentile_ms(samples, options->percentiles[i]));
    }
    if (metric == METRIC_ITL && summary->steady_gaps.count > 0)
        print_time("Median steady", metric, percentile_ms(&summary->steady_gaps, 50));
}

void report_print(const BenchOptions *options, const Summary *summary) {
    print_rule(" Serving Benchmark Result ", '=');
    print_count("Successful requests:", summary->completed);
    print_count("Failed requests:", summary->failed);
    if (options->max_concurrency) print_count("Maximum request concurrency:", options->max_concurrency);
    if (isfinite(options->request_rate))
        print_figure("Request rate configured (RPS):", options->request_rate);
    print_figure("Benchmark duration (s):", summary->duration);
    print_count("Total input tokens:", summary->input_tokens);
    print_count("Total generated tokens:", summary->output_tokens);
    print_figure("Request throughput (req/s):", per_second(summary, summary->completed));
    if (options->goodput.count > 0)
        print_figure("Request goodput (req/s):", per_second(summary, summary->good));
    print_figure("Output token throughput (tok/s):", per_second(summary, summary->output_tokens));
    print_figure("Peak output token throughput (tok/s):", summary->peak_chunks);
    print_figure("Peak concurrent requests:", summary->peak_concurrency);
    print_figure("Total token throughput (tok/s):",
                 per_second(summary, summary->input_tokens + summary->output_tokens));
    for (Metric metric = 0; metric < METRIC_COUNT; metric++) {
        if (options->shown[metric]) print_metric(options, summary, metric);
    }
    print_rule("", '=');
}

// The JSON. Each member follows another.

static void write_key(Buffer *out, Str key) {
    buffer_append_char(out, ',');
    json_write_string(out, key);
    buffer_append_char(out, ':');
}

static void write_text(Buffer *out, const char *key, const char *text) {
    write_key(out, str_from(key));
    Json value = json_of_text(text);
    json_write(out, &value);
}

static void write_count(Buffer *out, const char *key, int64_t count) {
    buffer_printf(out, ",\"%s\":%lld", key, (long long)count);
}

static void write_figure(Buffer *out, const char *key, double figure) {
    write_key(out, str_from(key));
    json_write_double(out, figure);
}

static void write_rate(Buffer *out, const char *key, double rate) {
    if (isinf(rate)) {
        write_text(out, key, "inf");
    } else {
        write_figure(out, key, rate);
    }
}

static void write_settings(Buffer *out, const BenchOptions *options) {
    write_text(out, "endpoint_type", BACKEND_NAMES[options->backend]);
    write_text(out, "backend", BACKEND_NAMES[options->backend]);
    write_text(out, "label", options->label);
    write_text(out, "model_id", options->model);
    write_text(out, "tokenizer_id", options->tokenizer ? options->tokenizer : options->model);
    write_count(out, "num_prompts", options->num_prompts);
    for (size_t i = 0; i < options->metadata.count; i++) {
        const char *pair = options->metadata.items[i];
        Str key = {pair, strcspn(pair, "=")};
        write_key(out, key);
        json_write_string(out, str_from(pair + key.size + 1));
    }
    write_rate(out, "request_rate", options->request_rate);
    write_rate(out, "burstiness", options->burstiness);
    if (options->max_concurrency) {
        write_count(out, "max_concurrency", options->max_concurrency);
    } else {
        write_text(out, "max_concurrency", NULL);
    }
}

static void write_totals(Buffer *out, const BenchOptions *options, const Summary *summary) {
    write_figure(out, "duration", summary->duration);
    write_count(out, "completed", summary->completed);
    write_count(out, "failed", summary->failed);
    write_count(out, "total_input_tokens", summary->input_tokens);
    write_count(out, "total_output_tokens", summary->output_tokens);
    write_figure(out, "request_throughput", per_second(summary, summary->completed));
    write_figure(out, "request_goodput", options->goodput.count ? per_second(summary, summary->good) : NAN);
    write_figure(out, "output_throughput", per_second(summary, summary->output_tokens));
    write_figure(out, "total_token_throughput",
                 per_second(summary, summary->input_tokens + summary->output_tokens));
    write_figure(out, "max_output_tokens_per_s", summary->peak_chunks);
    write_count(out, "max_concurrent_requests", summary->peak_concurrency);
}

static void write_time(Buffer *out, const char *statistic, Metric metric, double milliseconds) {
    buffer_printf(out, ",\"%s_%s_ms\":", statistic, METRIC_NAMES[metric]);
    json_write_double(out, milliseconds);
}

static void write_metric(Buffer *out, const BenchOptions *options, const Samples *samples, Metric metric) {
    write_time(out, "mean", metric, 1000 * samples_mean(samples));
    write_time(out, "median", metric, percentile_ms(samples, 50));
    write_time(out, "std", metric, 1000 * samples_deviation(samples));
    for (size_t i = 0; i < options->percentile_count; i++) {
        char statistic[NAME_SIZE];
        snprintf(statistic, sizeof statistic, "p%.10g", options->percentiles[i]);
        write_time(out, statistic, metric, percentile_ms(samples, options->percentiles[i]));
    }
}

typedef enum { INPUT_LENS, OUTPUT_LENS, START_TIMES, TTFTS, ITLS, TEXTS, ERRORS, DETAIL_COUNT } Detail;

static void write_gaps(Buffer *out, const Trial *trial) {
    buffer_append_char(out, '[');
    for (size_t i = 1; i < trial->chunk_times.count; i++) {
        if (i > 1) buffer_append_char(out, ',');
        buffer_printf(out, "%.9f", trial->chunk_times.items[i] - trial->chunk_times.items[i - 1]);
    }
    buffer_append_char(out, ']');
}

static void write_detail(Buffer *out, const Trial *trial, Detail detail) {
    switch (detail) {
    case INPUT_LENS:
        buffer_printf(out, "%d", trial->input_tokens);
        break;
    case OUTPUT_LENS:
        buffer_printf(out, "%d", trial->output_tokens);
        break;
    case START_TIMES:
        json_write_double(out, trial->start);
        break;
    case TTFTS:
        json_write_double(out, trial->chunk_times.count ? trial_first_token(trial) - trial->start : 0);
        break;
    case ITLS:
        write_gaps(out, trial);
        break;
    case TEXTS:
        json_write_string(out, buffer_str(&trial->text));
        break;
    default:
        json_write_string(out, str_from(trial->failure ? trial->failure : ""));
    }
}

static void write_details(Buffer *out, const Trial *trials, int count) {
    static const char *const keys[DETAIL_COUNT] = {"input_lens", "output_lens",     "start_times", "ttfts",
                                                   "itls",       "generated_texts", "errors"};
    for (Detail detail = 0; detail < DETAIL_COUNT; detail++) {
        write_key(out, str_from(keys[detail]));
        for (int i = 0; i < count; i++) {
            buffer_append_char(out, i ? ',' : '[');
            write_detail(out, &trials[i], detail);
        }
        buffer_append_char(out, ']');
    }
}

void report_write_json(Buffer *out, const BenchOptions *options, const char *date, const Summary *summary,
                       const Trial *trials) {
    buffer_printf(out, "{\"date\":\"%s\"", date);
    write_settings(out, options);
    write_totals(out, options, summary);
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        write_metric(out, options, &summary->samples[metric], metric);
    if (summary->steady_gaps.count > 0)
        write_time(out, "median_steady", METRIC_ITL, percentile_ms(&summary->steady_gaps, 50));
    if (options->save_detailed) write_details(out, trials, options->num_prompts);
    buffer_append(out, STR("}\n"));
}
