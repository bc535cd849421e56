// The formats that --reasoning-parser and --tool-call-parser name, in vLLM's and SGLang's spellings.
#pragma once

#include "base/error.h"

// Every reasoning parser splits at <think> and </think>, and the prompt decides what a reply starts in.
typedef enum { REASONING_NONE, REASONING_TAGGED } ReasoningFormat;

typedef enum {
    TOOLS_NONE,
    TOOLS_HERMES,
    TOOLS_LLAMA3,
    TOOLS_QWEN3_CODER,
    TOOLS_DEEPSEEK_V3,
    TOOLS_DEEPSEEK_V31,
} ToolFormat;

// A NULL or empty name is the NONE format. The error lists the known names, but not the flag's.
bool reasoning_format_named(const char *name, ReasoningFormat *format, Error *error);
bool tool_format_named(const char *name, ToolFormat *format, Error *error);
