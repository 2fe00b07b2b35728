package dev.clmlc;

import java.util.List;

/** What one of a model's functions, or one of its shapes, takes and gives. */
public final class Signature {
    private final String name;
    private final List<Tensor> inputs, outputs;

    Signature(String name, List<Tensor> inputs, List<Tensor> outputs) {
        this.name = name;
        this.inputs = inputs;
        this.outputs = outputs;
    }

    /** "main" for a plain model. */
    public String getName() {
        return name;
    }

    public List<Tensor> getInputs() {
        return inputs;
    }

    public List<Tensor> getOutputs() {
        return outputs;
    }

    @Override
    public String toString() {
        return name + ": " + inputs + " -> " + outputs;
    }
}
