// Both ends of a channel send far more than a socket holds, at the same time.
#include <pthread.h>
#include <sys/socket.h>

#include "base/numbers.h"
#include "engine/link/channel.h"
#include "tests/unit/check.h"

static const size_t SIZES[] = {0, 1, 8 << 20, 7, 3 << 20};

static Str message_number(Buffer *out, size_t number) {
    buffer_truncate(out, 0);
    char *bytes = buffer_extend(out, SIZES[number]);
    for (size_t i = 0; i < SIZES[number]; i++) bytes[i] = (char)((i + number) % 127);
    return buffer_str(out);
}

static void *exchange(void *argument) {
    Channel *channel = argument;
    Buffer message = {0};
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        channel_send(channel, message_number(&message, i));
        channel_flush(channel);
    }
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        while (!channel_has_message(channel)) {
            CHECK(!channel->ended, "message %zu", i);
            channel_wait(channel);
        }
        CHECK(str_equal(channel_take(channel), message_number(&message, i)), "message %zu", i);
    }
    buffer_free(&message);
    return NULL;
}

int main(void) {
    alarm(60); // a deadlock fails
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    Channel near = {.socket = ends[0]}, far = {.socket = ends[1]};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, exchange, &far) == 0);
    exchange(&near);
    pthread_join(thread, NULL);

    channel_send(&far, STR("last words"));
    channel_close(&far);
    channel_send(&near, STR("to nobody"));
    channel_pump(&near);
    CHECK(near.ended && str_is(channel_take(&near), "last words") && !channel_has_message(&near));
    channel_close(&near);
    return 0;
}
