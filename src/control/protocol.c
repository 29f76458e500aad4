/* Messages, and the links that carry them. */
#include "control/protocol.h"
#include "net/net.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

/* ---- Messages -------------------------------------------------------------------------------- */

#define BEFORE(field) (offsetof(gs_message, field) - GS_MESSAGE_HEADER)

static const struct {
    size_t fixed, item, max_items;
} shapes[GS_MESSAGE_KINDS] = {
    [GS_MESSAGE_REPORT] = {BEFORE(report.calls.items), sizeof(gs_call), GS_CALLS_PER_MESSAGE},
    [GS_MESSAGE_ARRIVAL] = {BEFORE(arrival.gathered), 1, GS_CHUNK_SIZE},
    [GS_MESSAGE_PROPOSAL] = {BEFORE(failure.text), 1, GS_MESSAGE_SIZE},
    [GS_MESSAGE_WELCOME] = {sizeof(((gs_message *)NULL)->welcome), 1, 0},
    [GS_MESSAGE_HUB_STATUS] = {sizeof(gs_hub_status), 1, 0},
    [GS_MESSAGE_CHUNK] = {0, 1, GS_CHUNK_SIZE},
    [GS_MESSAGE_FINAL_CALLS] = {BEFORE(calls.items), sizeof(gs_call), GS_CALLS_PER_MESSAGE},
    [GS_MESSAGE_AWAITED] = {0, 1, GS_MESSAGE_SIZE},
    [GS_MESSAGE_FAILURE] = {BEFORE(failure.text), 1, GS_MESSAGE_SIZE},
    [GS_MESSAGE_SUMMARIES] = {BEFORE(summaries.items), sizeof(gs_rank_summary),
                              GS_SUMMARIES_PER_MESSAGE},
};

void gs_message_set_header(gs_message *message, gs_message_kind kind, size_t items) {
    message->kind = kind;
    message->size = (uint32_t)(shapes[kind].fixed + items * shapes[kind].item);
}

size_t gs_message_items(const gs_message *message) {
    return (message->size - shapes[message->kind].fixed) / shapes[message->kind].item;
}

void gs_message_of_failure(gs_message *message, gs_message_kind kind, const gs_failure *failure,
                           bool append_awaited) {
    size_t size = strlen(failure->message.text) + 1;
    message->failure.status = failure->status;
    message->failure.append_awaited = append_awaited;
    memcpy(message->failure.text, failure->message.text, size);
    gs_message_set_header(message, kind, size);
}

static bool has_known_shape(const gs_message *message) {
    if (message->kind >= GS_MESSAGE_KINDS || message->size < shapes[message->kind].fixed)
        return false;
    return (message->size - shapes[message->kind].fixed) % shapes[message->kind].item == 0 &&
           gs_message_items(message) <= shapes[message->kind].max_items;
}

static bool is_text(const char *text, size_t size) {
    return size > 0 && text[size - 1] == '\0';
}

static bool is_run(const gs_calls *calls, size_t items, uint64_t last) {
    return calls->first > 0 && items <= last && calls->first - 1 <= last - items;
}

static bool has_valid_fields(const gs_message *message) {
    size_t items = gs_message_items(message);
    const gs_arrival *arrival = &message->arrival;
    uint64_t calls;
    switch (message->kind) {
    case GS_MESSAGE_REPORT:
        calls = message->report.status.position.calls;
        return calls < INT64_MAX && is_run(&message->report.calls, items, calls);
    case GS_MESSAGE_FINAL_CALLS:
        return is_run(&message->calls, items, INT64_MAX);
    case GS_MESSAGE_ARRIVAL:
        return arrival->kind < GS_SETUP_KINDS &&
               items == (arrival->kind == GS_SETUP_GATHER ? arrival->size : 0);
    case GS_MESSAGE_PROPOSAL:
    case GS_MESSAGE_FAILURE:
        return message->failure.status > GRADSYNC_OK &&
               message->failure.status <= GRADSYNC_ERR_JOINED &&
               is_text(message->failure.text, items);
    case GS_MESSAGE_AWAITED:
        return is_text(message->awaited, items);
    case GS_MESSAGE_WELCOME:
        return message->welcome.local_rank >= 0 && message->welcome.machines > 0;
    default:
        return true;
    }
}

ptrdiff_t gs_message_decode(const void *bytes, size_t size, gs_message *message) {
    if (size < GS_MESSAGE_HEADER)
        return 0;
    memcpy(message, bytes, GS_MESSAGE_HEADER);
    if (!has_known_shape(message))
        return -1;
    size_t whole = GS_MESSAGE_HEADER + message->size;
    if (size < whole)
        return 0;
    memcpy(message, bytes, whole);
    return has_valid_fields(message) ? (ptrdiff_t)whole : -1;
}

bool gs_is_beyond(const gs_position *position, const gs_position *end) {
    return position->calls > end->calls || position->setups > end->setups ||
           position->progress > end->progress;
}

bool gs_rank_status_needs_reply(const gs_rank_status *now, const gs_rank_status *before) {
    return now->wanted != before->wanted || now->status_poll != before->status_poll ||
           now->queries != before->queries || now->requests != before->requests ||
           now->flags != before->flags;
}

/* ---- Links ----------------------------------------------------------------------------------- */

typedef union ancillary {
    char bytes[CMSG_SPACE(sizeof(int))];
    size_t alignment;
} ancillary;

static bool watch(int epoll, int operation, int descriptor, uint32_t events, uint64_t tag) {
    struct epoll_event event = {.events = events, .data.u64 = tag};
    return epoll_ctl(epoll, operation, descriptor, &event) == 0;
}

/* Watching the process is optional: kernels before 5.3 and some sandboxes have no pidfd_open. */
static void watch_process(gs_link *link, pid_t pid) {
    if (pid <= 0 || pid == getpid())
        return;
    link->process = gs_descriptor_own((int)syscall(SYS_pidfd_open, pid, 0));
    if (link->process >= 0)
        watch(link->epoll, EPOLL_CTL_ADD, link->process, EPOLLIN,
              link->tag | GS_LINK_PROCESS_ENDED);
}

gradsync_status gs_link_open(gs_link *link, const gs_connection *connection, int epoll,
                             uint64_t tag) {
    link->socket = connection->socket;
    link->is_local = connection->is_local;
    link->epoll = epoll;
    link->tag = tag;
    link->process = link->attached = link->received = -1;
    if (!watch(epoll, EPOLL_CTL_ADD, link->socket, EPOLLIN, tag)) {
        gs_socket_close(&link->socket);
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot watch a socket: %s", strerror(errno));
    }
    link->is_open = true;
    watch_process(link, connection->pid);
    return GRADSYNC_OK;
}

void gs_link_close(gs_link *link) {
    if (!link->is_open)
        return;
    link->is_open = false;
    /* While another process holds a copy of a descriptor, closing it does not remove it from
     * epoll. */
    watch(link->epoll, EPOLL_CTL_DEL, link->socket, 0, 0);
    if (link->process >= 0)
        watch(link->epoll, EPOLL_CTL_DEL, link->process, 0, 0);
    gs_socket_close(&link->socket);
    gs_descriptor_close(&link->process);
    gs_descriptor_close(&link->received);
}

static ssize_t send_rest(const gs_link *link) {
    struct iovec rest = {(char *)&link->out + link->out_sent, link->out_size - link->out_sent};
    struct msghdr header = {.msg_iov = &rest, .msg_iovlen = 1};
    ancillary extra = {0};
    if (link->attached >= 0 && link->out_sent == 0) {
        header.msg_control = &extra;
        header.msg_controllen = sizeof extra;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
        rights->cmsg_len = CMSG_LEN(sizeof(int));
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &link->attached, sizeof(int));
    }
    return sendmsg(link->socket, &header, MSG_NOSIGNAL);
}

bool gs_link_flush(gs_link *link) {
    if (!link->is_open)
        return false;
    bool is_full = false;
    while (!link->cannot_send && link->out_sent < link->out_size) {
        ssize_t sent = send_rest(link);
        if (sent < 0) {
            /* The peer's last messages may still be unread, so only a read ends a link. Other
             * errors, such as too many descriptors in flight, are temporary. */
            link->cannot_send = errno == EPIPE || errno == ECONNRESET;
            is_full = errno == EAGAIN;
            break;
        }
        link->out_sent += (size_t)sent;
    }
    if (is_full != link->awaits_room)
        watch(link->epoll, EPOLL_CTL_MOD, link->socket, is_full ? EPOLLIN | EPOLLOUT : EPOLLIN,
              link->tag);
    link->awaits_room = is_full;
    return link->out_sent == link->out_size;
}

void gs_link_post(gs_link *link, int descriptor) {
    link->attached = descriptor;
    link->out_size = GS_MESSAGE_HEADER + link->out.size;
    link->out_sent = 0;
}

static ssize_t receive_more(gs_link *link) {
    struct iovec room = {link->in + link->in_size, sizeof link->in - link->in_size};
    ancillary extra;
    struct msghdr header = {.msg_iov = &room,
                            .msg_iovlen = 1,
                            .msg_control = &extra,
                            .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t received = recvmsg(link->socket, &header, MSG_CMSG_CLOEXEC);
    const struct cmsghdr *rights = received > 0 ? CMSG_FIRSTHDR(&header) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
        gs_descriptor_close(&link->received);
        memcpy(&link->received, CMSG_DATA(rights), sizeof(int));
        link->received = gs_descriptor_own(link->received);
    }
    return received;
}

gs_link_result gs_link_read(gs_link *link, gs_message *message) {
    for (;;) {
        ptrdiff_t taken = gs_message_decode(link->in, link->in_size, message);
        if (taken < 0)
            return GS_LINK_GARBLED;
        if (taken > 0) {
            link->in_size -= (size_t)taken;
            memmove(link->in, link->in + taken, link->in_size);
            return GS_LINK_MESSAGE;
        }
        ssize_t received = receive_more(link);
        if (received <= 0)
            return received < 0 && (errno == EAGAIN || errno == EINTR) ? GS_LINK_EMPTY
                                                                       : GS_LINK_ENDED;
        link->in_size += (size_t)received;
    }
}

int gs_link_take_descriptor(gs_link *link) {
    int descriptor = link->received;
    link->received = -1;
    return descriptor;
}

void gs_link_refuse(int socket, gs_message_kind kind, const gs_failure *failure) {
    gs_message message;
    gs_message_of_failure(&message, kind, failure, false);
    gs_socket_send(socket, &message, GS_MESSAGE_HEADER + message.size, 0);
    gs_socket_close(&socket);
}
