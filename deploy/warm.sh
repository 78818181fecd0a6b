#!/bin/sh
# Writes the sample file, and fills Numba's cache with the loops that learning it takes.
set -eu
python sample.py deliveries.csv
streamsgd fit deliveries.csv --target minutes
