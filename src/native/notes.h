/* What a process of the job remembers for its children, and what it has to say. */
#pragma once
#include "orders.h"

/* Copy the notes that the process has arrived with. It allocates nothing. */
void remember_arrival(Environment variables);

/* Follow a write, if it is to one of those notes. */
void remember_write(Text name, Text value);

/* The orders in `variables`. If those were built from nothing, they are this process's own. */
Text orders_in(Environment variables);

/* Read the orders, and begin `changes` with those to the notes. False if none are in force. */
bool take_up(Orders *orders, Text text, Environment variables, char *space, Changes *changes);

/* The line in UNSAID waits until the process asks for a device. */
typedef enum { NO_LINE, INHERITED_LINE, OWN_LINE, SAID_LINE } Line;
void expect_line(Line whose);
bool is_line_due(void);
void say_line(Environment variables);
