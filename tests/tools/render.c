// Renders the JSON job on each line of standard input, and answers each with a line of JSON that has
// `text` or `error`, and `seconds`.
//   Jinja alone:     {"source", "variables", "now"}
//   A conversation:  {"folder", "replacement", "messages", "tools", "variables", "add_generation_prompt",
//                     "continue_final_message", "now"}, or "mentions" in place of the messages
// With "threads", that many render at once and must agree.
#include <pthread.h>
#include <stdio.h>

#include "base/clock.h"
#include "text/chat_template.h"
#include "text/jinja/jinja.h"

typedef struct {
    const Json *job;
    const Jinja *jinja;
    const ChatTemplate *template;
    pthread_t thread;
    bool ok;
    Buffer text;
    Error error;
    double seconds;
} Task;

static const char *get_string(const Json *job, const char *key) {
    const Json *value = json_get(job, key);
    return value ? value->string.data : NULL;
}

static int64_t get_integer(const Json *job, const char *key) {
    const Json *value = json_get(job, key);
    return value ? value->integer : 0;
}

static void *run_task(void *argument) {
    Task *task = argument;
    const Json *job = task->job;
    Conversation conversation = {
        .messages = json_get(job, "messages"),
        .tools = json_get(job, "tools"),
        .variables = json_get(job, "variables"),
        .add_generation_prompt = json_is_true(json_get(job, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_get(job, "continue_final_message")),
        .now = get_integer(job, "now"),
    };
    double start = clock_seconds();
    task->ok = task->jinja ? jinja_render(task->jinja, conversation.variables, conversation.now, &task->text,
                                          &task->error)
                           : chat_template_render(task->template, &conversation, &task->text, &task->error);
    task->seconds = clock_seconds() - start;
    INVARIANT(task->ok || task->text.size == 0);
    return NULL;
}

static void run_together(Task *task) {
    size_t count = (size_t)get_integer(task->job, "threads");
    Task *others = NEW(Task, count);
    for (size_t i = 0; i < count; i++) {
        others[i] = *task;
        INVARIANT(pthread_create(&others[i].thread, NULL, run_task, &others[i]) == 0);
    }
    run_task(task);
    for (size_t i = 0; i < count; i++) {
        pthread_join(others[i].thread, NULL);
        INVARIANT(others[i].ok == task->ok &&
                  str_equal(buffer_str(&others[i].text), buffer_str(&task->text)));
        buffer_free(&others[i].text);
    }
    free(others);
}

static void run_job(Task *task) {
    const Json *source = json_get(task->job, "source");
    if (source) {
        Jinja *jinja = jinja_parse(source->string, &task->error);
        task->jinja = jinja;
        if (jinja) run_together(task);
        jinja_free(jinja);
        return;
    }
    ChatTemplate *template;
    const char *word = get_string(task->job, "mentions");
    if (!chat_template_load(get_string(task->job, "folder"), get_string(task->job, "replacement"), &template,
                            &task->error))
        return;
    task->template = template;
    if (!template) {
        error_set(&task->error, "no template");
    } else if (word) {
        task->ok = true;
        buffer_append(&task->text, chat_template_mentions(template, word) ? STR("yes") : STR("no"));
    } else {
        run_together(task);
    }
    chat_template_free(template);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        Arena arena = {0};
        Task task = {0};
        task.job = json_parse(&arena, (Str){line, (size_t)size}, &task.error);
        if (!task.job) die("%s", task.error.message);
        run_job(&task);
        Buffer answer = {0};
        json_write_string(&answer, task.ok ? buffer_str(&task.text) : str_from(task.error.message));
        printf("{\"%s\": %s, \"seconds\": %g}\n", task.ok ? "text" : "error", answer.data, task.seconds);
        buffer_free(&answer);
        buffer_free(&task.text);
        arena_free(&arena);
    }
    free(line);
    return 0;
}
