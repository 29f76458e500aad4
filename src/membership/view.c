/* A generation's members, and the rules on who may go on and who may take a seat. */
#include "membership/membership.h"

#include <string.h>

void gs_view_copy(gs_view *to, const gs_view *from) {
    memcpy(to, from, gs_view_bytes(from->seats));
}

bool gs_view_is_valid(const gs_view *view, size_t bytes, int seats) {
    if (bytes != gs_view_bytes(seats) || view->seats != seats || view->size < 1 ||
        view->size > seats)
        return false;
    for (int rank = 0; rank < seats; rank++)
        if (view->members[rank].seat < 0 || view->members[rank].seat >= seats)
            return false;
    return true;
}

int gs_view_find(const gs_view *view, uint64_t incarnation) {
    for (int rank = 0; rank < view->size; rank++)
        if (view->members[rank].incarnation == incarnation)
            return rank;
    return -1;
}

int gs_view_find_seat(const gs_view *view, int seat) {
    for (int rank = 0; rank < view->size; rank++)
        if (view->members[rank].seat == seat)
            return rank;
    return -1;
}

int gs_view_find_machine(const gs_view *view, uint64_t machine) {
    for (int rank = 0; rank < view->size; rank++)
        if (view->members[rank].machine == machine)
            return rank;
    return -1;
}

const gs_node *gs_view_holder(const gs_view *view, int seat) {
    const gs_node *holder = view->members;
    while (holder->seat != seat && holder + 1 < view->members + view->seats)
        holder++;
    return holder;
}

/* ---- Who may go on --------------------------------------------------------------------------- */

static int count_machines(const gs_view *view) {
    int machines = 0;
    for (int rank = 0; rank < view->size; rank++)
        machines += gs_view_find_machine(view, view->members[rank].machine) == rank;
    return machines;
}

/* Machines are counted instead of ranks, or the larger of two would go on without asking the
 * witness. For the same reason, word of a death breaks no tie. */
static gs_quorum quorum_of_machines(const gs_view *view, const gs_view *ready) {
    int lead = 2 * count_machines(ready) - count_machines(view);
    return lead > 0 ? GS_QUORUM : lead == 0 ? GS_TIE : GS_NO_QUORUM;
}

/* The ready members must outnumber all who might form another side. A member on the machine of a
 * ready one cannot, since it will be fenced; but a few ranks are not to throw out many that are
 * merely stopped. Two equal sides cannot each have heard of a death on the other, so a confirmed
 * death breaks a tie. docs/architecture.md has the argument. */
gs_quorum gs_view_quorum(const gs_view *view, const gs_presence *presence, const gs_view *ready,
                         bool has_witness) {
    int elsewhere = 0, stopped = 0;
    bool death_confirmed = false;
    for (int rank = 0; rank < view->size; rank++) {
        if (gs_view_find_machine(ready, view->members[rank].machine) >= 0) {
            stopped += presence[rank] == GS_SILENT;
            continue;
        }
        elsewhere++;
        death_confirmed |= presence[rank] == GS_DEAD;
    }
    if (ready->size < stopped)
        return GS_NO_QUORUM;
    if (has_witness)
        return quorum_of_machines(view, ready);
    return ready->size + death_confirmed > elsewhere ? GS_QUORUM : GS_NO_QUORUM;
}

/* ---- Who may take a seat --------------------------------------------------------------------- */

/* Variables are compared only on one machine, since many of them describe it. */
gs_succession gs_succession_of(const gs_node *process, const gs_node *holder) {
    const gs_origin *own = &process->origin, *earlier = &holder->origin;
    if (process->token == holder->token || own->is_declared ||
        (own->launch && own->launch == earlier->launch))
        return GS_SUCCESSOR;
    if (own->command != earlier->command)
        return GS_OTHER_COMMAND;
    return process->machine == holder->machine && own->environment != earlier->environment
               ? GS_OTHER_VARIABLES
               : GS_ALIKE;
}
