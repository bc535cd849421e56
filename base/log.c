#include "base/log.h"

#include <stdio.h>
#include <time.h>

#include "base/error.h"

void log_line(const char *level, const char *format, ...) {
    char message[1024];
    FORMAT_INTO(message, format);
    for (char *c = message; *c; c++) {
        if ((unsigned char)*c < ' ') *c = '?'; // quoted text must not forge a line
    }

    time_t now = time(NULL);
    struct tm local;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%F %T", localtime_r(&now, &local));
    fprintf(stderr, "%s %s %s\n", stamp, level, message);
}
