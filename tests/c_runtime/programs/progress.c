/* progress MODEL [earlier]
 *
 * Loads the model, and prints each call of `on_build`. With `earlier`, it passes the options as an
 * app does that was built before they had that field.
 */
#include "../../runtime/src/system.h"
#include "check.h"

static void print(void *stream, size_t built, size_t total) {
    fprintf(stream, "%zu/%zu\n", built, total);
}

int main(int count, char **words) {
    clmlc_options options = {.size = sizeof options, .on_build = print, .on_build_context = stdout};
    if (count > 2) options.size = offsetof(clmlc_options, on_build);
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *module;
    OK(clmlc_workspace_create(&options, &workspace));
    OK(clmlc_model_open(words[1], &model));
    OK(clmlc_module_load(workspace, model, &module));
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    return 0;
}
