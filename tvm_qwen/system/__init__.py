"""Files, processes, signals, progress, errors and text: what any program needs."""
