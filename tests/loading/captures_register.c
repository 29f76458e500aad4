/* Prints NCCL_GRAPH_REGISTER as the loaded library leaves it, and whether it relies on a 0. */
#include "backend/backend.h"

#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const char *value = getenv("NCCL_GRAPH_REGISTER");
    printf("%s %s\n", value ? value : "unset", gs_captures_may_register() ? "keeps" : "frees");
    return 0;
}
