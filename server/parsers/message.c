#include "server/parsers/message.h"

#include "base/error.h"

static Part *last_part(const Message *message) {
    return &message->parts.items[message->parts.count - 1];
}

void message_append(Message *message, PartKind kind, Str text) {
    if (!text.size) return;
    if (!message->parts.count || last_part(message)->kind != kind) {
        INVARIANT(kind != PART_CALL);
        ARRAY_PUSH(&message->parts, (Part){.kind = kind});
    }
    buffer_append(&last_part(message)->text, text);
    message->size += text.size;
}

void message_begin_call(Message *message, Str name) {
    ARRAY_PUSH(&message->parts, (Part){.kind = PART_CALL});
    buffer_append(&last_part(message)->name, name);
    message->call_count++;
}

void message_drop_text(Message *message, Part *part) {
    message->size -= part->text.size;
    if (part != last_part(message)) buffer_free(&part->text);
    buffer_truncate(&part->text, 0);
}

void message_join(const Message *message, PartKind kind, Buffer *out) {
    for (size_t i = 0; i < message->parts.count; i++)
        if (message->parts.items[i].kind == kind)
            buffer_append(out, buffer_str(&message->parts.items[i].text));
}

void message_free(Message *message) {
    for (size_t i = 0; i < message->parts.count; i++) {
        buffer_free(&message->parts.items[i].name);
        buffer_free(&message->parts.items[i].text);
    }
    free(message->parts.items);
}
