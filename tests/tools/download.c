// download MODEL FILES [REVISION] prints the model's folder. FILES is a sum of HubFiles, and the variable
// TEMPLATE stands for --chat-template.
#include <stdio.h>

#include "models/hub/hub.h"

int main(int count, char **arguments) {
    if (count < 3) die("usage: download MODEL FILES [REVISION]");
    Arena arena = {0};
    Error error;
    unsigned files = (unsigned)strtoul(arguments[2], NULL, 10);
    const char *folder =
        hub_resolve(&arena, arguments[1], arguments[3], files, getenv("TEMPLATE"), NULL, &error);
    if (folder) {
        puts(folder);
    } else {
        fprintf(stderr, "error: %s\n", error.message);
    }
    arena_free(&arena);
    return folder ? 0 : 1;
}
