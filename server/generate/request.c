#include "server/generate/request.h"

size_t request_copied_ids(const Request *request) {
    size_t listed = (size_t)request->bias_count + request->allowed_token_count + request->stop_token_count;
    size_t count = 0;
    for (int i = 0; i < request->prompt_count; i++) count += request->prompts[i].tokens.count + listed;
    return count * request->n;
}

const Json *request_keep(Request *request, const Json *value) {
    Json *copy = ARENA_NEW(&request->arena, Json, 1);
    *copy = json_copy(&request->arena, value);
    return copy;
}

void request_free(Request *request) {
    if (!request) return;
    for (int i = 0; i < request->prompt_count; i++) free(request->prompts[i].tokens.items);
    constraint_release(request->constraint);
    arena_free(&request->arena);
    holding_release(&request->holding);
    free(request);
}
