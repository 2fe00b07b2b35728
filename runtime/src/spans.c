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

static void lend_input(clm_port *port, const clmlc_span *span) {
    port->lent = span->bytes ? span->data : NULL;
    port->has_value = !span->bytes;
    port->is_staged = false;
    port->given = span->bytes;
    port->reach = MAX(port->reach, span->bytes);
}

clmlc_status clmlc_run_with(clmlc_module *module, const clmlc_span *inputs, size_t input_count,
                            const clmlc_span *outputs, size_t output_count) {
    NEED(module);
    TRY(check_spans(module, true, inputs, input_count));
    TRY(check_spans(module, false, outputs, output_count));
    TRY(check_apart(module, outputs, output_count));
    TRY(clmlc_wait(module));
    for (size_t i = 0; i < input_count; i++)
        lend_input(&module->inputs[inputs[i].index], &inputs[i]);
    for (size_t i = 0; i < output_count; i++) {
        clm_port *port = &module->outputs[outputs[i].index];
        if (port->bytes && !facts_of(module, port)->varies) port->lent = outputs[i].data;
    }
    clmlc_status status = clmlc_run(module);
    for (size_t i = 0; i < clm_port_count(module); i++) module->inputs[i].lent = NULL;
    TRY(status);
    for (const clmlc_span *span = outputs; output_count--; span++)
        if (facts_of(module, &module->outputs[span->index])->varies)
            TRY(clmlc_get_output(module, span->index, span->data, span->bytes));
    return CLMLC_OK;
}
