"""For the processes that tests start: with fewer collections, importing torch takes a fifth less time."""

import gc

gc.set_threshold(50_000)
