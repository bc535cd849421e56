// Which program this is.
#pragma once

// Of the source files; the build writes it.
extern const char SOURCE_DIGEST[];

#ifdef LOCKSTEP_CUDA_VERSION
#define BUILD_FOR "CUDA " LOCKSTEP_CUDA_VERSION
#else
#define BUILD_FOR "CPU only"
#endif

// For printf, with SOURCE_DIGEST.
#define BUILD_FORMAT "lockstep " LOCKSTEP_VERSION " (source %s, " BUILD_FOR ")"
