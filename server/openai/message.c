#include "server/openai/message.h"

#include <inttypes.h>

// Starts a member of an object that may have none yet.
static void write_key(Str key, Buffer *out) {
    if (out->data[out->size - 1] != '{') buffer_append_char(out, ',');
    buffer_append(out, key);
}

// The earlier parts are sent, and cannot grow any more.
static size_t first_fresh_part(const Choice *choice) {
    return choice->announced_parts - (choice->announced_parts > 0);
}

static bool has_fresh(const Choice *choice, PartKind kind) {
    if (kind == PART_REASONING && !choice->request->include_reasoning) return false;
    const Part *parts = choice->message.parts.items;
    for (size_t i = first_fresh_part(choice); i < choice->message.parts.count; i++)
        if (parts[i].kind == kind && (parts[i].text.size || i >= choice->announced_parts)) return true;
    return false;
}

static void write_joined(const Choice *choice, PartKind kind, Buffer *out) {
    const Part *parts = choice->message.parts.items;
    buffer_append_char(out, '"');
    for (size_t i = first_fresh_part(choice); i < choice->message.parts.count; i++)
        if (parts[i].kind == kind) json_write_escaped(out, buffer_str(&parts[i].text));
    buffer_append_char(out, '"');
}

static void write_joined_or_null(const Choice *choice, Str key, PartKind kind, Buffer *out) {
    write_key(key, out);
    if (has_fresh(choice, kind)) {
        write_joined(choice, kind, out);
    } else {
        buffer_append(out, STR("null"));
    }
}

static void take_away(Choice *choice) {
    Message *message = &choice->message;
    for (size_t i = first_fresh_part(choice); i < message->parts.count; i++)
        message_drop_text(message, &message->parts.items[i]);
    choice->announced_parts = message->parts.count;
}

// Clients read one name or the other.
static void write_reasoning(const Choice *choice, Buffer *out) {
    write_joined_or_null(choice, STR("\"reasoning\":"), PART_REASONING, out);
    write_joined_or_null(choice, STR("\"reasoning_content\":"), PART_REASONING, out);
}

// Clients join every string that a stream repeats, so only a call's first delta has its id, type and name.
static void write_call(Choice *choice, const Part *call, bool is_new, Buffer *out) {
    choice->announced_calls += is_new;
    size_t index = choice->announced_calls - 1;
    buffer_append_char(out, '{');
    if (choice->request->stream) buffer_printf(out, "\"index\":%zu,", index);
    if (is_new) {
        uint64_t id = random_at(choice->request->id, (uint64_t)(choice->index + 1) << 32 | index);
        buffer_printf(out, "\"id\":\"chatcmpl-tool-%016" PRIx64 "\",\"type\":\"function\",", id);
        buffer_append(out, STR("\"function\":{\"name\":"));
        json_write_string(out, buffer_str(&call->name));
    } else {
        buffer_append(out, STR("\"function\":{"));
    }
    write_key(STR("\"arguments\":"), out);
    json_write_string(out, buffer_str(&call->text));
    buffer_append(out, STR("}},"));
}

// False, with nothing written, if no call has anything new.
static bool write_calls(Choice *choice, Buffer *out) {
    if (!has_fresh(choice, PART_CALL)) return false;
    write_key(STR("\"tool_calls\":["), out);
    for (size_t i = first_fresh_part(choice); i < choice->message.parts.count; i++) {
        const Part *part = &choice->message.parts.items[i];
        bool is_new = i >= choice->announced_parts;
        if (part->kind == PART_CALL && (is_new || part->text.size)) write_call(choice, part, is_new, out);
    }
    out->data[out->size - 1] = ']'; // in place of the last comma
    return true;
}

void message_write(Choice *choice, Buffer *out) {
    buffer_append(out, STR("{\"role\":\"assistant\""));
    if (choice->message.parts.count) {
        write_joined_or_null(choice, STR("\"content\":"), PART_TEXT, out);
    } else {
        write_key(STR("\"content\":\"\""), out);
    }
    write_reasoning(choice, out);
    if (!write_calls(choice, out)) write_key(STR("\"tool_calls\":null"), out);
    buffer_append_char(out, '}');
    take_away(choice);
}

void message_write_delta(Choice *choice, Buffer *out) {
    buffer_append_char(out, '{');
    if (has_fresh(choice, PART_REASONING)) write_reasoning(choice, out);
    write_calls(choice, out);
    // Some clients take any content for the end of the reasoning or of the calls.
    if (has_fresh(choice, PART_TEXT) || !choice->parser) {
        write_key(STR("\"content\":"), out);
        write_joined(choice, PART_TEXT, out);
    }
    buffer_append_char(out, '}');
    take_away(choice);
}

void message_write_text(Choice *choice, Buffer *out) {
    write_joined(choice, PART_TEXT, out);
    take_away(choice);
}
