"""The script that runs under Mesa. It builds each kernel and reports what OpenCL says of it."""

import ctypes
import json
import os
import sys

MARKER = "=== clmlc kernel ==="


def main() -> None:
    import pyopencl as cl

    try:
        # The OpenCL loader would not say why the driver cannot be loaded.
        ctypes.CDLL(sys.argv[1])
    except OSError as error:
        sys.exit(str(error))
    request = json.load(sys.stdin)
    (device,) = cl.get_platforms()[0].get_devices()
    context = cl.Context([device])
    info = cl.kernel_work_group_info
    answers = []
    for name, source in request["kernels"]:
        os.write(2, f"\n{MARKER}\n".encode())
        program = cl._cl._Program(context, source)
        program._build(request["options"].encode(), [device])
        kernel = cl.Kernel(program, name)
        queries = (info.WORK_GROUP_SIZE, info.PRIVATE_MEM_SIZE)
        answers.append([kernel.get_work_group_info(query, device) for query in queries])
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
