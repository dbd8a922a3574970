/* The changes that hold an environment to the orders. Nothing here touches the process. */
#pragma once
#include "orders.h"

/* Judge the watched variables that differ from how the guard last left them. */
void judge_arrival(Orders *orders, Environment variables, Changes *changes);

/* Judge one write. What is written is among the changes, in the form in which it is to be made. */
void judge_write(Orders *orders, Environment variables, Variable *variable, Text value,
                 Changes *changes);

/* Give each list of this role its entry, or take that out. */
void keep_lists(Orders *orders, Role role, bool is_wanted, Environment variables, Changes *changes);
