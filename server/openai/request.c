#include "server/openai/request.h"

size_t request_copied_ids(const Request *request) {
    size_t listed = (size_t)request->bias_count + request->allowed_token_count + request->stop_token_count;
    size_t count = 0;
    for (int i = 0; i < request->prompt_count; i++) count += request->prompts[i].tokens.count + listed;
    return count * request->n;
}

const Json *request_keep(Request *request, const Json *value) {
    Buffer text = {0};
    json_write(&text, value);
    Error ignored;
    const Json *copy = json_parse(&request->arena, buffer_str(&text), &ignored);
    buffer_free(&text);
    INVARIANT(copy);
    return copy;
}

void request_free(Request *request) {
    if (!request) return;
    for (int i = 0; i < request->prompt_count; i++) free(request->prompts[i].tokens.items);
    constraint_release(request->constraint);
    arena_free(&request->arena);
    free(request);
}
