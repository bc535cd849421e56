#include "server/generate/parts.h"

static const Message *message_of(const Response *response) {
    return &response->choices[0].message;
}

static bool is_last(const Response *response, const Part *part) {
    return part == &message_of(response)->parts.items[message_of(response)->parts.count - 1];
}

// False while the part may grow further.
static bool stream_part(const PartWriter *writer, Response *response, Part *part, Buffer *out) {
    PartProgress *progress = &response->parts;
    if (!progress->is_open) writer->open(response, part, out);
    Str fresh = str_after(buffer_str(&part->text), progress->sent);
    if (fresh.size && !progress->is_held) writer->grow(response, fresh, out);
    if (!writer->keeps_text) message_drop_text(&response->choices[0].message, part);
    progress->is_open = is_last(response, part) && !response->choices[0].finish;
    progress->sent = progress->is_open ? part->text.size : 0;
    if (!progress->is_open) writer->close(response, part, out);
    return !progress->is_open;
}

bool parts_write(const PartWriter *writer, Response *response, Buffer *out, size_t end) {
    Message *message = &response->choices[0].message;
    PartProgress *progress = &response->parts;
    for (; progress->next < message->parts.count; progress->next++) {
        Part *part = &message->parts.items[progress->next];
        if (!part_is_shown(response, part)) continue;
        if (out->size >= end) return false;
        if (response->request->stream) {
            if (!stream_part(writer, response, part, out)) break;
        } else {
            if (progress->written) buffer_append_char(out, ',');
            writer->write(response, part, out);
        }
        progress->written++;
    }
    return true;
}

bool part_is_shown(const Response *response, const Part *part) {
    return part->kind != PART_REASONING || response->request->include_reasoning;
}

uint64_t part_id(const Response *response, const Part *part) {
    return random_at(response->request->id, (uint64_t)(part - message_of(response)->parts.items));
}

bool part_is_cut_off(const Response *response, const Part *part) {
    if (!is_last(response, part)) return false;
    if (part->kind == PART_CALL) return message_of(response)->ends_in_call;
    return response->choices[0].finish == FINISH_LENGTH;
}

const Json *part_arguments(const Part *call, Arena *arena) {
    Error ignored;
    const Json *value = json_parse(arena, buffer_str(&call->text), &ignored);
    return json_is(value, JSON_OBJECT) ? value : NULL;
}

void event_open(const char *type, Buffer *out) {
    buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void event_close(Buffer *out) {
    buffer_append(out, STR("}\n\n"));
}
