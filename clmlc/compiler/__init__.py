"""From a model to a module: `compile`, its options, and the pipeline of passes."""
