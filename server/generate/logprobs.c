#include "server/generate/logprobs.h"

#include <math.h>

// JSON has no infinity; this is OpenAI's stand-in.
#define LEAST_LOGPROB (-9999.0F)

typedef struct {
    int32_t token;
    float logprob; // NaN for a prompt's first token
} Candidate;

typedef struct {
    uint32_t offset;
    Candidate candidates[]; // the likeliest, and then the chosen one
} Record;

// A candidate, ready to be written.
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

size_t logprobs_record_size(const Request *request) {
    return request->top_logprobs < 0 ? 0 : sizeof(Record) + (request->top_logprobs + 1) * sizeof(Candidate);
}

void logprobs_add(Logprobs *logprobs, int32_t token, const Score *score, size_t offset) {
    int count = logprobs->request->top_logprobs;
    Record *record = (Record *)buffer_extend(&logprobs->records, logprobs_record_size(logprobs->request));
    record->offset = (uint32_t)offset;
    for (int i = 0; score && i < count; i++)
        record->candidates[i] = (Candidate){score->top_tokens[i], score->top_logprobs[i]};
    record->candidates[count] = (Candidate){token, score ? score->logprob : NAN};
}

typedef enum { LIST_CONTENT, LIST_TOKENS, LIST_VALUES, LIST_RIVALS, LIST_OFFSETS } List;

static Scored label(const Logprobs *logprobs, Candidate candidate) {
    return (Scored){token_label(logprobs->labels, candidate.token, logprobs->request->tokens_as_ids),
                    candidate.logprob};
}

static void write_item(const Logprobs *logprobs, const Record *record, Buffer *out) {
    int count = logprobs->request->top_logprobs;
    Candidate chosen = record->candidates[count];
    if (logprobs->list == LIST_TOKENS) {
        buffer_append(out, label(logprobs, chosen).label.name);
    } else if (logprobs->list == LIST_OFFSETS) {
        buffer_printf(out, "%u", record->offset);
    } else if (isnan(chosen.logprob)) {
        buffer_append(out, STR("null"));
    } else if (logprobs->list == LIST_VALUES) {
        write_value(chosen.logprob, out);
    } else {
        Scored tokens[MAX_TOP_LOGPROBS + 1];
        for (int i = 0; i < count; i++) tokens[i] = label(logprobs, record->candidates[i]);
        tokens[count] = label(logprobs, chosen);
        (logprobs->list == LIST_CONTENT ? write_chat_entry : write_rivals)(tokens, count, out);
    }
}

void logprobs_begin_writing(Logprobs *logprobs, LogprobsForm form) {
    size_t size = logprobs_record_size(logprobs->request);
    logprobs->count = size ? logprobs->records.size / size : 0;
    logprobs->next = 0;
    logprobs->list = form == LOGPROBS_OF_CHAT ? LIST_CONTENT : LIST_TOKENS;
    logprobs->last_list = form == LOGPROBS_OF_CHAT ? LIST_CONTENT : LIST_OFFSETS;
}

bool logprobs_write(Logprobs *logprobs, Buffer *out, size_t end) {
    static const char *const openings[] = {"{\"content\":[", "{\"tokens\":[", "],\"token_logprobs\":[",
                                           "],\"top_logprobs\":[", "],\"text_offset\":["};
    size_t size = logprobs_record_size(logprobs->request);
    if (!size) {
        buffer_append(out, STR("null"));
        return true;
    }
    INVARIANT((size_t)logprobs->last_list < COUNT_OF(openings));
    for (; logprobs->list <= logprobs->last_list; logprobs->list++, logprobs->next = 0) {
        if (!logprobs->next) buffer_append(out, str_from(openings[logprobs->list]));
        for (; logprobs->next < logprobs->count; logprobs->next++) {
            if (logprobs->next && out->size >= end) return false;
            if (logprobs->next) buffer_append_char(out, ',');
            write_item(logprobs, (const Record *)(logprobs->records.data + logprobs->next * size), out);
        }
    }
    buffer_append(out, STR("]}"));
    buffer_consume(&logprobs->records, logprobs->count * size);
    return true;
}

void logprobs_free(Logprobs *logprobs) {
    buffer_free(&logprobs->records);
}
