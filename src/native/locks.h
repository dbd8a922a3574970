/* Giving a process its own hold on the job's locks, so that they last for as long as it does. */
#pragma once
#include "text.h"

/* `note` is the value of _DEVSEL_LOCKS, or NONE. It allocates nothing. */
void join_the_job(Text note);
