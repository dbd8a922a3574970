/* The guard's rule. It is that of _devsel_hook/rule.py, and tests/cases/guard.json binds both. */
#pragma once
#include "orders.h"

/* Give every variable the value that it is to have, once those that are written have been written.
 * Mark those that are overruled, and add the names of the cards that are then shown to `shown`. */
void apply_rule(Orders *orders, Room *shown);
