/* Runs on the caller's memory. That outlives the run, so it needs no copy in pinned memory. */
#include "module.h"

static clmlc_status check_spans(clmlc_module *module, bool are_inputs, const clmlc_span *spans,
                                size_t count) {
    if (count) NEED(spans);
    for (size_t i = 0; i < count; i++) {
        TRY(clm_check_span(module, are_inputs, &spans[i]));
        for (size_t j = 0; j < i; j++)
            if (spans[j].index == spans[i].index)
                return clm_fail(CLMLC_ERROR_ARGUMENT, "%s %zu is given twice.",
                                are_inputs ? "Input" : "Output", spans[i].index);
    }
    return CLMLC_OK;
}

static const clmlc_tensor *facts_of(const clmlc_module *module, const clm_port *port) {
    return &module->plan->tensors[port->tensor].facts;
}

/* An output may overwrite an input, which has been read by then, but not another output. */
static clmlc_status check_apart(const clmlc_module *module, const clmlc_span *spans, size_t count) {
    for (const clmlc_span *a = spans; a < spans + count; a++)
        for (const clmlc_span *b = spans; b < a; b++)
            if (MAX((uintptr_t)a->data, (uintptr_t)b->data) <
                MIN((uintptr_t)a->data + a->bytes, (uintptr_t)b->data + b->bytes))
                return clm_fail(CLMLC_ERROR_ARGUMENT,
                                "Outputs '%.200s' and '%.200s' overlap. Give each its own memory.",
                                facts_of(module, &module->outputs[b->index])->name,
                                facts_of(module, &module->outputs[a->index])->name);
    return CLMLC_OK;
}

/* A discrete GPU's driver would copy ordinary memory itself, and take twice as long. */
static bool lends(const clmlc_module *module, const clm_port *port, const clmlc_span *span) {
    return span->bytes && !module->workspace->device.is_discrete &&
           (port->is_input || !facts_of(module, port)->varies);
}

static clmlc_status give_input(clmlc_module *module, const clmlc_span *span) {
    clm_port *port = &module->inputs[span->index];
    if (!lends(module, port, span))
        return clmlc_set_input(module, span->index, span->data, span->bytes);
    port->lent = span->data;
    port->has_value = port->is_staged = false;
    port->given = span->bytes;
    port->reach = MAX(port->reach, span->bytes);
    return CLMLC_OK;
}

static clmlc_status run(clmlc_module *module, const clmlc_span *inputs, size_t input_count,
                        const clmlc_span *outputs, size_t output_count) {
    for (size_t i = 0; i < input_count; i++) TRY(give_input(module, &inputs[i]));
    for (size_t i = 0; i < output_count; i++) {
        clm_port *port = &module->outputs[outputs[i].index];
        if (lends(module, port, &outputs[i])) port->lent = outputs[i].data;
    }
    TRY(clmlc_run(module));
    for (size_t i = 0; i < output_count; i++)
        if (!module->outputs[outputs[i].index].lent)
            TRY(clmlc_get_output(module, outputs[i].index, outputs[i].data, outputs[i].bytes));
    return CLMLC_OK;
}

clmlc_status clmlc_run_with(clmlc_module *module, const clmlc_span *inputs, size_t input_count,
                            const clmlc_span *outputs, size_t output_count) {
    NEED(module);
    TRY(check_spans(module, true, inputs, input_count));
    TRY(check_spans(module, false, outputs, output_count));
    TRY(check_apart(module, outputs, output_count));
    TRY(clmlc_wait(module));
    clmlc_status status = run(module, inputs, input_count, outputs, output_count);
    for (size_t i = 0; i < clm_port_count(module); i++) module->inputs[i].lent = NULL;
    return status;
}
