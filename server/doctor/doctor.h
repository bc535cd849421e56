// `lockstep doctor`: what this machine is, which communication path it gets, and what to mend.
#pragma once

#include "comm/choice.h"

int doctor_main(int argc, char **argv);

// The report for a person.
void doctor_write_text(Buffer *out, const MachineFacts *facts, const PathChoice *choice);
// The report that --facts reads back.
void doctor_write_json(Buffer *out, const MachineFacts *facts, const PathChoice *choice);
