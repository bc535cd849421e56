#include "server/openai/logprobs.h"

#include <math.h>

// JSON has no infinity; this is OpenAI's stand-in.
#define LEAST_LOGPROB (-9999.0F)

// A token and its log-probability.
typedef struct {
    TokenLabel label;
    float logprob;
} Scored;

// Nine digits bring back the very same float. printf would take most of the front process's time.
static void write_value(float logprob, Buffer *out) {
    if (logprob > -1e-4F) {
        buffer_printf(out, "%#.9g", logprob);
        return;
    }
    double scaled = logprob > LEAST_LOGPROB ? -logprob : -LEAST_LOGPROB;
    int decimals = 0;
    for (; scaled < 1e8; decimals++) scaled *= 10;
    char text[24], *end = text + sizeof text, *start = end;
    uint32_t digits = (uint32_t)lrint(scaled);
    for (int place = 0; digits || place <= decimals; place++, digits /= 10) {
        if (place == decimals) *--start = '.';
        *--start = (char)('0' + digits % 10);
    }
    *--start = '-';
    buffer_append(out, (Str){start, (size_t)(end - start)});
}

// The chosen token follows the `count` likeliest.
static void write_chat_entry(const Scored *tokens, int count, Buffer *out) {
    buffer_append(out, tokens[count].label.entry);
    write_value(tokens[count].logprob, out);
    buffer_append(out, STR(",\"top_logprobs\":["));
    for (int i = 0; i < count; i++) {
        buffer_append(out, tokens[i].label.entry);
        write_value(tokens[i].logprob, out);
        buffer_append(out, i + 1 < count ? STR("},") : STR("}"));
    }
    buffer_append(out, STR("]}"));
}

static bool repeats_a_name(const Scored *tokens, int index) {
    for (int i = 0; i < index; i++)
        if (str_equal(tokens[i].label.name, tokens[index].label.name)) return true;
    return false;
}

// The same tokens, keyed by name. Of two with one name, the likelier stays.
static void write_rivals(const Scored *tokens, int count, Buffer *out) {
    for (int i = 0; i <= count; i++) {
        if (repeats_a_name(tokens, i)) continue;
        buffer_append_char(out, i ? ',' : '{');
        buffer_append(out, tokens[i].label.name);
        buffer_append_char(out, ':');
        write_value(tokens[i].logprob, out);
    }
    buffer_append_char(out, '}');
}

// Appends a comma, unless the list is empty so far.
static void list_continue(Buffer *list) {
    if (list->size) buffer_append_char(list, ',');
}

void logprobs_add(Logprobs *logprobs, int32_t token, const Score *score, size_t offset) {
    const Request *request = logprobs->request;
    Scored tokens[MAX_TOP_LOGPROBS + 1];
    int count = score ? request->top_logprobs : 0;
    for (int i = 0; i < count; i++)
        tokens[i] = (Scored){token_label(logprobs->labels, score->top_tokens[i], request->tokens_as_ids),
                             score->top_logprobs[i]};
    tokens[count] =
        (Scored){token_label(logprobs->labels, token, request->tokens_as_ids), score ? score->logprob : 0};

    list_continue(&logprobs->tokens);
    if (request->chat) {
        write_chat_entry(tokens, count, &logprobs->tokens);
        return;
    }
    buffer_append(&logprobs->tokens, tokens[count].label.name);
    list_continue(&logprobs->offsets);
    buffer_printf(&logprobs->offsets, "%zu", offset);
    list_continue(&logprobs->values);
    list_continue(&logprobs->rivals);
    if (score) {
        write_value(score->logprob, &logprobs->values);
        write_rivals(tokens, count, &logprobs->rivals);
    } else {
        buffer_append(&logprobs->values, STR("null"));
        buffer_append(&logprobs->rivals, STR("null"));
    }
}

static void move_list(Str opening, Buffer *list, Buffer *out) {
    buffer_append(out, opening);
    buffer_append(out, buffer_str(list));
    buffer_truncate(list, 0);
}

void logprobs_write(Logprobs *logprobs, Buffer *out) {
    if (logprobs->request->top_logprobs < 0) {
        buffer_append(out, STR("null"));
        return;
    }
    if (logprobs->request->chat) {
        move_list(STR("{\"content\":["), &logprobs->tokens, out);
    } else {
        move_list(STR("{\"tokens\":["), &logprobs->tokens, out);
        move_list(STR("],\"token_logprobs\":["), &logprobs->values, out);
        move_list(STR("],\"top_logprobs\":["), &logprobs->rivals, out);
        move_list(STR("],\"text_offset\":["), &logprobs->offsets, out);
    }
    buffer_append(out, STR("]}"));
}

void logprobs_free(Logprobs *logprobs) {
    buffer_free(&logprobs->tokens);
    buffer_free(&logprobs->values);
    buffer_free(&logprobs->rivals);
    buffer_free(&logprobs->offsets);
}
