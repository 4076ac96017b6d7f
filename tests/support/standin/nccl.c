/* NCCL, with a Unix socket between each two ranks. The numbers are those of nccl.h. */
#include "standin.h"

#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { MAX_RANKS = 16, POLL_MS = 20 };
enum { SUCCESS = 0, UNHANDLED_CUDA_ERROR = 1, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };
enum { INT32 = 2, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8 };
static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct {
    char path[128];
} UniqueId;

typedef struct {
    char host[64];
    int gpu;
} Place;

typedef struct {
    UniqueId id;
    int rank, size, splits, sockets[MAX_RANKS];
    Place places[MAX_RANKS];
    _Atomic int is_aborted, error;
} Communicator;

static bool is_on_this_host(Communicator *comm, int rank) {
    return strcmp(comm->places[rank].host, comm->places[comm->rank].host) == 0;
}

/* These functions move bytes, and block. */

/* A lost peer on this host is waited for until the abort. One on another host is also an error. */
static void transfer(Communicator *comm, int peer, short direction, char *data, size_t bytes) {
    struct pollfd link = {comm->sockets[peer], direction};
    while (bytes && !comm->is_aborted) {
        if (poll(&link, 1, POLL_MS) < 1)
            continue;
        ssize_t moved = direction == POLLIN ? read(link.fd, data, bytes)
                                            : send(link.fd, data, bytes, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (moved > 0) {
            data += moved;
            bytes -= moved;
            continue;
        }
        if (!is_on_this_host(comm, peer))
            comm->error = REMOTE_ERROR;
        usleep(POLL_MS * 1000);
    }
}

static void broadcast(Communicator *comm, int root, void *input, void *output, size_t bytes) {
    if (comm->rank != root) {
        transfer(comm, root, POLLIN, output, bytes);
        return;
    }
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != root)
            transfer(comm, peer, POLLOUT, input, bytes);
    memmove(output, input, bytes);
}

static void all_gather(Communicator *comm, void *input, void *output, size_t bytes) {
    for (int root = 0; root < comm->size; root++)
        broadcast(comm, root, input, (char *)output + root * bytes, bytes);
}

/* These functions start and end a communicator. */

static struct sockaddr_un address_of(UniqueId id, int rank) {
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%.90s-%d", id.path, rank);
    return address;
}

/* Each rank dials those below it. The sockets are files, since test hosts share no network. */
static void connect_all(Communicator *comm) {
    struct sockaddr_un own = address_of(comm->id, comm->rank);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bind(listener, (struct sockaddr *)&own, sizeof own);
    listen(listener, MAX_RANKS);
    for (int peer = 0; peer < comm->rank; peer++) {
        struct sockaddr_un theirs = address_of(comm->id, peer);
        comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        while (connect(comm->sockets[peer], (struct sockaddr *)&theirs, sizeof theirs))
            usleep(POLL_MS * 1000);
        send(comm->sockets[peer], &comm->rank, sizeof comm->rank, MSG_NOSIGNAL);
    }
    for (int awaited = comm->size - comm->rank - 1; awaited;) {
        int peer, link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (recv(link, &peer, sizeof peer, MSG_WAITALL) == sizeof peer) {
            comm->sockets[peer] = link;
            awaited--;
        }
    }
    close(listener);
    unlink(own.sun_path);
}

int ncclGetUniqueId(UniqueId *id) {
    unsigned long random = 0;
    while (getrandom(&random, sizeof random, 0) != sizeof random)
        continue;
    *id = (UniqueId){0};
    snprintf(id->path, sizeof id->path, "/tmp/standin-%lx", random);
    return SUCCESS;
}

int ncclCommInitRank(Communicator **made, int size, UniqueId id, int rank) {
    if (use_context())
        return UNHANDLED_CUDA_ERROR;
    note("communicator of %d on GPU %d with NCCL_DEBUG=%s", size, current_gpu(), setting("NCCL_DEBUG", ""));
    Communicator *comm = *made = malloc(sizeof(Communicator));
    *comm = (Communicator){.id = id, .rank = rank, .size = size};
    connect_all(comm);
    Place own = {.gpu = current_gpu()};
    snprintf(own.host, sizeof own.host, "%s", host_name());
    all_gather(comm, &own, comm->places, sizeof(Place));
    for (int first = 0; first < size; first++)
        for (int second = 0; second < first; second++)
            if (memcmp(&comm->places[first], &comm->places[second], sizeof(Place)) == 0)
                return INVALID_USAGE;
    return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **made, int size, UniqueId id, int rank, void *config) {
    return ncclCommInitRank(made, size, id, rank);
}

int ncclCommFinalize(Communicator *comm) {
    while (!is_idle() && !comm->is_aborted)
        usleep(POLL_MS * 1000);
    return SUCCESS;
}

int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **made, void *config) {
    struct { int colour, key; } own = {colour, key}, all[MAX_RANKS];
    ncclCommFinalize(parent);
    all_gather(parent, &own, all, sizeof own);
    int rank = 0, size = 0;
    for (int other = 0; other < parent->size; other++) {
        if (all[other].colour == colour) {
            size++;
            rank += all[other].key < key || (all[other].key == key && other < parent->rank);
        }
    }
    UniqueId id = {0};
    snprintf(id.path, sizeof id.path, "%.60s.%d.%d", parent->id.path, parent->splits++, colour);
    *made = NULL;
    return colour < 0 ? SUCCESS : ncclCommInitRank(made, size, id, rank);
}

/* This waits until the host's other ranks have called it too, or are gone. */
int ncclCommDestroy(Communicator *comm) {
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank)
            shutdown(comm->sockets[peer], SHUT_WR);
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank && is_on_this_host(comm, peer))
            while (read(comm->sockets[peer], &(char){0}, 1) > 0)
                continue;
    return SUCCESS;
}

int ncclCommAbort(Communicator *comm) {
    comm->is_aborted = true;
    return SUCCESS;
}

int ncclCommGetAsyncError(Communicator *comm, int *error) {
    *error = comm->error;
    return SUCCESS;
}

int ncclCommCount(Communicator *comm, int *size) {
    *size = comm->size;
    return SUCCESS;
}

int ncclCommUserRank(Communicator *comm, int *rank) {
    *rank = comm->rank;
    return SUCCESS;
}

SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)

/* These functions queue a collective on a stream, and return at once. */

typedef struct {
    enum { SEND, RECEIVE, BROADCAST, ALL_GATHER, ALL_REDUCE } kind;
    Communicator *comm;
    void *input, *output;
    size_t count;
    int type, peer, operation;
} Call;

#define REDUCE(Type)                                                   \
    for (size_t index = 0; index < call->count; index++) {             \
        Type result = ((Type *)all)[index];                            \
        for (int rank = 1; rank < size; rank++) {                      \
            Type value = ((Type *)all)[rank * call->count + index];    \
            if (call->operation == MAXIMUM)                            \
                result = value > result ? value : result;              \
            else if (call->operation == MINIMUM)                       \
                result = value < result ? value : result;              \
            else if (call->operation == PRODUCT)                       \
                result *= value;                                       \
            else                                                       \
                result += value;                                       \
        }                                                              \
        if (call->operation == AVERAGE)                                \
            result /= size;                                            \
        ((Type *)call->output)[index] = result;                        \
    }

static void all_reduce(Call *call, size_t bytes) {
    int size = call->comm->size;
    void *all = calloc(size, bytes);
    all_gather(call->comm, call->input, all, bytes);
    switch (call->type) {
    case INT32: REDUCE(int32_t) break;
    case INT64: REDUCE(int64_t) break;
    case FLOAT32: REDUCE(float) break;
    case FLOAT64: REDUCE(double) break;
    default: REDUCE(uint8_t)
    }
    free(all);
}

static void run_call(void *argument) {
    Call *call = argument;
    size_t bytes = call->count * TYPE_BYTES[call->type];
    switch (call->kind) {
    case SEND: transfer(call->comm, call->peer, POLLOUT, call->input, bytes); break;
    case RECEIVE: transfer(call->comm, call->peer, POLLIN, call->output, bytes); break;
    case BROADCAST: broadcast(call->comm, call->peer, call->input, call->output, bytes); break;
    case ALL_GATHER: all_gather(call->comm, call->input, call->output, bytes); break;
    case ALL_REDUCE: all_reduce(call, bytes);
    }
    free(call);
}

static int issue(Stream *stream, Call call) {
    note("collective");
    enqueue(stream, run_call, memcpy(malloc(sizeof call), &call, sizeof call));
    return SUCCESS;
}

int ncclSend(void *input, size_t count, int type, int peer, Communicator *comm, Stream *stream) {
    return issue(stream, (Call){SEND, comm, input, NULL, count, type, peer});
}

int ncclRecv(void *output, size_t count, int type, int peer, Communicator *comm, Stream *stream) {
    return issue(stream, (Call){RECEIVE, comm, NULL, output, count, type, peer});
}

int ncclBroadcast(void *input, void *output, size_t count, int type, int root, Communicator *comm, Stream *stream) {
    return issue(stream, (Call){BROADCAST, comm, input, output, count, type, root});
}

int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *comm, Stream *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclAllGather(void *input, void *output, size_t count, int type, Communicator *comm, Stream *stream) {
    return issue(stream, (Call){ALL_GATHER, comm, input, output, count, type});
}

int ncclAllReduce(void *input, void *output, size_t count, int type, int operation, Communicator *comm, Stream *stream) {
    return issue(stream, (Call){ALL_REDUCE, comm, input, output, count, type, .operation = operation});
}
