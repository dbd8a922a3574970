/* Holding a program that is about to be started. */
#pragma once
#include "environment.h"

/* The changes that hold a child that is to have `variables`. `program` is its path, or NULL.
 * It allocates nothing and takes no lock, so it is safe after vfork. */
void hold_child(Text text, Environment variables, const char *program, char *space,
                Changes *changes);
