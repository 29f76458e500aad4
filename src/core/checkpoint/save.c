/* gradsync_checkpoint_save. */
#include "core/checkpoint/checkpoint.h"

static gradsync_status complete_file(gs_checkpoint *call, gs_writer *writer) {
    GS_TRY(gs_writer_write_header(writer));
    for (bool done = false; !done;) {
        GS_TRY(gs_new_file_flush_some(&writer->file, &done));
        GS_TRY(gs_checkpoint_report_progress(call));
    }
    return gs_new_file_complete(&writer->file);
}

/* Shares rank 0's status. The ranks enter the barrier only once they have heard it, so on OK none
 * of them had gone on without rank 0 by the time that it returned that status. If they do so later,
 * their next save finds the temporary name that rank 0 has taken, and removes it. */
static gradsync_status confirm_membership(gs_checkpoint *call, gradsync_status status) {
    GS_TRY(gs_checkpoint_share_status(call, status));
    return gs_control_barrier(gs_control_of(call->group));
}

static gradsync_status write_file(gs_checkpoint *call, gs_writer *writer) {
    GS_TRY(gs_writer_plan(writer, &call->tensors));
    bool writes = call->rank == 0;
    GS_TRY(confirm_membership(call, writes ? gs_writer_create(writer, call->path) : GRADSYNC_OK));
    if (writes)
        gs_new_file_remove_abandoned(&writer->file);
    GS_TRY(gs_move_tensors(call, writer->order, gs_writer_write_piece, writer));
    GS_TRY(confirm_membership(call, writes ? complete_file(call, writer) : GRADSYNC_OK));
    return gs_checkpoint_share_status(call,
                                      writes ? gs_new_file_publish(&writer->file) : GRADSYNC_OK);
}

static gradsync_status save(gs_checkpoint *call) {
    gs_writer writer;
    gradsync_status status = write_file(call, &writer);
    gs_writer_close(&writer);
    return status;
}

gradsync_status gradsync_checkpoint_save(gradsync_group *group, const char *path,
                                         const gradsync_tensor *tensors, size_t num_tensors,
                                         gradsync_stream stream) {
    return gs_checkpoint_run((gs_checkpoint){group, stream, path, .saving = true}, tensors,
                             num_tensors, save);
}
