/* The program of one CLML step, as docs/file-format.md lays it out. */
#ifndef CLMLC_CLML_PROGRAM_H
#define CLMLC_CLML_PROGRAM_H

#include <stddef.h>
#include <stdint.h>

#define ABSENT 0xFFFFFFFFu
#define MOST_VALUES 9

enum home { HOME_SLOT, HOME_CONSTANT, HOME_BORDER, HOME_VIEW, HOME_COUNT };

/* Operands; values. A window is: pad top, left, bottom, right, stride H, W.
 * An activation is: none, ReLU or ReLU6. */
enum op {
  OP_COPY,            /* source, destination */
  OP_CONVOLUTION,     /* input, weight, bias, output;
                         plain|depthwise|transpose, window, activation */
  OP_ACTIVATION,      /* input, output; activation */
  OP_POOLING,         /* input, output; max|average, window, size H, W */
  OP_FULLY_CONNECTED, /* input, weight, bias, output */
  OP_GEMM,            /* A, transposed B, output; m, n, k */
  OP_BINARY,          /* A, B, output; add|subtract|multiply|divide|minimum|maximum */
  OP_SOFTMAX,         /* input, output */
  OP_CONCAT,          /* inputs, output */
  OP_CLIP,            /* input, output; min, max */
  OP_DEPTH_TO_SPACE,  /* input, output; block */
  OP_RESIZE_BILINEAR, /* input, output; align corners */
  OP_RESHAPE,         /* input, output */
  OP_COUNT
};

typedef struct {
  uint32_t home, place, half, nchw, shape[4], first, last;
  uint64_t dense_bytes;
} program_tensor;

typedef struct {
  uint32_t op, arithmetic, operand_count, *operands, values[MOST_VALUES];
} program_call;

typedef struct {
  uint32_t tensor_count, call_count, border_count;
  program_tensor *tensors;
  program_call *calls;
  size_t table_bytes; /* All but the constants. */
} program;

/* Returns 0 if every count, index and offset is in range. Free the result either way. */
int program_read(program *result, const void *data, size_t size);
void program_free(program *listing);

#endif
