"""Our scores as `evaluate` modules. Each has a file of its own, because `evaluate.load` takes a file."""
