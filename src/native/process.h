/* What the two halves of the preloaded library share. process.c has them. */
#pragma once
#include "guard.h"
#include "libc.h"

/* The function that this library's function of the same name stands in front of. */
#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

/* The orders in `variables`. If those were built from nothing, they are this process's own. */
Text orders_in(Environment variables);

/* The changes that hold a child that is to have `variables`. `program` is its path, or NULL.
 * It allocates nothing and takes no lock, so it is safe after vfork. */
void hold_child(Text text, Environment variables, const char *program, char *space,
                Changes *changes);

/* Make the process's own environment fit to be inherited. It allocates. */
void mend_environ(void);
