package dev.clmlc;

import java.nio.Buffer;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * One function of a loaded model. Each run brings all its inputs and takes its own outputs, so
 * threads cannot get each other's. The driver reads and writes the buffers where they lie.
 */
public class Entry {
    final Handle handle;

    /** Held during each call on any entry of the module. */
    final Object turn;

    private final long pointer;
    private final Signature signature;

    Entry(Handle handle, Object turn, long pointer, Signature signature) {
        this.handle = handle;
        this.turn = turn;
        this.pointer = pointer;
        this.signature = signature;
    }

    public final String getName() {
        return signature.getName();
    }

    public final List<Tensor> getInputs() {
        return signature.getInputs();
    }

    public final List<Tensor> getOutputs() {
        return signature.getOutputs();
    }

    public final Tensor input(String name) {
        return getInputs().get(Tensor.find("input", name, getInputs()));
    }

    public final Tensor output(String name) {
        return getOutputs().get(Tensor.find("output", name, getOutputs()));
    }

    /** Runs a function of one input and one output, and gives the shape of the result. */
    public final int[] run(Buffer input, Buffer output) {
        return run(Collections.singletonMap(only("inputs", getInputs()), input), output);
    }

    /** Runs a function of one output, and gives the shape of the result. */
    public final int[] run(Map<String, ? extends Buffer> inputs, Buffer output) {
        String name = only("outputs", getOutputs());
        return run(inputs, Collections.singletonMap(name, output)).get(name);
    }

    /**
     * Runs once, and waits. If the run fails, the outputs hold no result.
     *
     * @param outputs those that you want. One that varies needs room for its most, and the result
     *     lies at its start
     * @return the shape of each of those results
     */
    public final Map<String, int[]> run(
            Map<String, ? extends Buffer> inputs, Map<String, ? extends Buffer> outputs) {
        Map<String, Buffer> wanted = new LinkedHashMap<>(outputs);
        Map<String, int[]> shapes = new LinkedHashMap<>();
        synchronized (turn) {
            Spans spans = spans(inputs, wanted);
            handle.enter();
            try {
                Native.run(pointer, spans.buffers, spans.places, getInputs().size());
                for (String name : wanted.keySet()) shapes.put(name, shapeOfResult(name));
            } finally {
                handle.leave();
            }
        }
        return shapes;
    }

    /** Runs once, and gives the device time of each step. State advances, as in any run. */
    public final List<StepTime> profile(Map<String, ? extends Buffer> inputs) {
        synchronized (turn) {
            Spans spans = spans(inputs, new HashMap<String, Buffer>());
            handle.enter();
            try {
                return Arrays.asList(Native.profile(pointer, spans.buffers, spans.places));
            } finally {
                handle.leave();
            }
        }
    }

    private int[] shapeOfResult(String name) {
        int index = Tensor.find("output", name, getOutputs());
        Tensor output = getOutputs().get(index);
        int[] shape = output.getShape();
        if (output.isVarying()) Native.outputShape(pointer, index, shape);
        return shape;
    }

    private Spans spans(Map<String, ? extends Buffer> inputs, Map<String, Buffer> outputs) {
        for (String name : inputs.keySet()) input(name);
        Spans spans = new Spans(getInputs().size() + outputs.size());
        for (int index = 0; index < getInputs().size(); index++) {
            Tensor input = getInputs().get(index);
            if (!inputs.containsKey(input.getName())) {
                throw ClmlcException.argument("The input " + input + " is missing.");
            }
            spans.add(index, input, inputs.get(input.getName()), false);
        }
        for (Map.Entry<String, Buffer> output : outputs.entrySet()) {
            int index = Tensor.find("output", output.getKey(), getOutputs());
            spans.add(index, getOutputs().get(index), output.getValue(), true);
        }
        return spans;
    }

    private static String only(String noun, List<Tensor> tensors) {
        if (tensors.size() == 1) return tensors.get(0).getName();
        throw ClmlcException.argument(
                "The model has the " + noun + " " + tensors + ". Give them in a map, by name.");
    }
}
