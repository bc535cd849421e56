#include "server/openai/choice.h"

#include "base/json_values.h"
#include "base/numbers.h"
#include "base/utf8.h"

static void score_prompt_token(Choice *choice, int32_t token, const Score *score) {
    logprobs_add(&choice->logprobs, token, score, choice->echo_characters);
    const Tokenizer *tokenizer = choice->detokenizer.tokenizer;
    if (!tokenizer) return;
    Str piece = tokenizer_piece(tokenizer, token), echo = choice->prompt->echo;
    Str rest = str_after(echo, choice->echo_scored);
    // The echo lacks what the tokenizer added: a BOS, or a space before the first word.
    if (!str_starts_with(rest, piece)) {
        if (tokenizer_is_special(tokenizer, token)) return;
        piece.size -= str_starts_with(piece, STR(" "));
    }
    rest.size = MIN(rest.size, piece.size);
    choice->echo_scored += rest.size;
    choice->echo_characters += utf8_length(rest);
}

void choice_init(Choice *choice, const Service *service, const Request *request, int index) {
    const Prompt *prompt = &request->prompts[index / request->n];
    *choice = (Choice){
        .request = request,
        .prompt = prompt,
        .index = index,
        .logprobs = {.request = request, .labels = service->token_labels},
        .detokenizer = {service->tokenizer, .started = true},
        .stop_matches = NEW(int, request->stop_strings.count),
        .characters = utf8_length(prompt->echo),
    };
    if (request->parsing.thinking || request->parsing.format)
        choice->parser = parser_new(&request->parsing, &choice->message);
    buffer_append(&choice->text, prompt->echo);
    if (request->echo && request->top_logprobs >= 0)
        score_prompt_token(choice, prompt->tokens.items[0], NULL);
}

static void add_text_of(Choice *choice, int32_t token) {
    Detokenizer *detokenizer = &choice->detokenizer;
    bool is_marker =
        choice->parser && parser_has_marker(choice->parser, tokenizer_piece(detokenizer->tokenizer, token));
    detokenizer->skip_special = choice->request->skip_special_tokens && !is_marker;
    detokenizer_push(detokenizer, token, &choice->text);
}

static void add_token(Choice *choice, const EngineEvent *event) {
    const Request *request = choice->request;
    choice->token_count++;
    if (request->return_token_ids) ARRAY_PUSH(&choice->tokens, event->token);
    if (request->top_logprobs >= 0)
        logprobs_add(&choice->logprobs, event->token, event->score, choice->characters);

    bool stops = event->finish == FINISH_STOP;
    for (int i = 0; stops && i < request->own_stop_token_count; i++) {
        if (request->stop_tokens[i] == event->token) choice->stop_reason = json_of_integer(event->token);
    }
    if (choice->detokenizer.tokenizer && (!stops || request->include_stop)) add_text_of(choice, event->token);
}

static void watch_for_stop_strings(Choice *choice, Str added) {
    const Request *request = choice->request;
    StopSearch search = stop_strings_search(request->stop_strings, choice->stop_matches, added);
    if (!search.found) {
        choice->held = request->include_stop ? 0 : search.tail;
        return;
    }
    size_t unwanted = search.tail - (request->include_stop ? search.found->text.size : 0);
    buffer_truncate(&choice->text, choice->text.size - unwanted);
    choice->finish = FINISH_STOP;
    choice->stop_reason = json_of_string(search.found->text);
}

static void add_to_message(Choice *choice) {
    Str ready = choice_ready_text(choice);
    if (choice->parser) {
        parser_push(choice->parser, ready);
        bool cut_off = choice->finish == FINISH_LENGTH || choice->stop_reason.type != JSON_NULL;
        if (choice->finish) parser_finish(choice->parser, cut_off);
        if (parser_is_full(choice->parser)) choice->finish = FINISH_STOP;
    } else {
        buffer_append(&choice->message.content, ready);
    }
    buffer_consume(&choice->text, ready.size);
}

Str choice_ready_text(const Choice *choice) {
    return str_slice(buffer_str(&choice->text), 0, choice->text.size - choice->held);
}

void choice_advance(Choice *choice, const EngineEvent *event) {
    size_t old_size = choice->text.size;
    choice->cached_count = event->cached_count;
    choice->finish = event->finish;
    if (event->in_prompt && event->token >= 0) {
        score_prompt_token(choice, event->token, event->score);
    } else if (event->token >= 0) {
        add_token(choice, event);
    }
    if (choice->finish && choice->detokenizer.tokenizer)
        detokenizer_finish(&choice->detokenizer, &choice->text);

    Str added = str_slice(buffer_str(&choice->text), old_size, choice->text.size);
    if (choice->request->top_logprobs >= 0) choice->characters += utf8_length(added);
    if (choice->token_count > choice->request->min_tokens) watch_for_stop_strings(choice, added);
    if (choice->finish) choice->held = 0;
    if (choice->request->chat) add_to_message(choice);
}

void choice_free(Choice *choice) {
    if (choice->detokenizer.tokenizer) detokenizer_finish(&choice->detokenizer, &choice->text);
    buffer_free(&choice->text);
    parser_free(choice->parser);
    message_free(&choice->message);
    logprobs_free(&choice->logprobs);
    free(choice->tokens.items);
    free(choice->stop_matches);
}
