#!/bin/sh
# Forty trials, all started at once. Each waits its turn for an idle card and has it to itself.
#   sh sweep.sh python train.py --seed
set -eu
seq 40 | xargs -P 40 -n 1 devsel run cuda:free --wait -- "$@"
