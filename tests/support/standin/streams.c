/* Streams, events and kernels. One thread runs the tasks of all streams, in the order of their issue. */
#include "standin.h"

enum { QUEUE_LENGTH = 1024, POLL_US = 1000 };

static struct {
    void (*run)(void *);
    void *argument;
} queue[QUEUE_LENGTH];
static _Atomic long issued, finished;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queue_has_grown = PTHREAD_COND_INITIALIZER;

/* The default streams are the handles 0, 1 and 2. */
static Stream *resolved(Stream *stream) {
    static Stream default_stream;
    return (uintptr_t)stream <= 2 ? &default_stream : stream;
}

static cudaError_t await_task(long number) {
    while (finished < number && !lasting_error)
        usleep(POLL_US);
    return use_context();
}

static void *run_tasks(void *unused) {
    for (;; finished++) {
        pthread_mutex_lock(&queue_lock);
        while (finished == issued)
            pthread_cond_wait(&queue_has_grown, &queue_lock);
        pthread_mutex_unlock(&queue_lock);
        queue[finished % QUEUE_LENGTH].run(queue[finished % QUEUE_LENGTH].argument);
    }
    return NULL;
}

void enqueue(Stream *stream, void (*run)(void *), void *argument) {
    await_task(issued - QUEUE_LENGTH / 2);  // A full queue blocks the caller, as on a GPU.
    pthread_mutex_lock(&queue_lock);
    if (!issued)
        pthread_create(&(pthread_t){0}, NULL, run_tasks, NULL);
    queue[issued % QUEUE_LENGTH].run = run;
    queue[issued % QUEUE_LENGTH].argument = argument;
    resolved(stream)->last_task = ++issued;
    pthread_cond_signal(&queue_has_grown);
    pthread_mutex_unlock(&queue_lock);
}

bool is_idle(void) { return finished == issued; }

int cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    CHECK(use_context());
    *stream = calloc(1, sizeof(Stream));
    return cudaSuccess;
}

int cudaStreamQuery(Stream *stream) {
    CHECK(lasting_error);
    return finished < resolved(stream)->last_task ? cudaErrorNotReady : cudaSuccess;
}

int cudaStreamSynchronize(Stream *stream) { return await_task(resolved(stream)->last_task); }

int cudaStreamWaitEvent(Stream *stream, Stream *event, unsigned flags) {
    if (resolved(stream)->last_task < event->last_task)
        resolved(stream)->last_task = event->last_task;
    return cudaSuccess;
}

int cudaEventCreateWithFlags(Stream **event, unsigned flags) {
    return cudaStreamCreateWithPriority(event, 0, 0);
}

int cudaEventRecord(Stream *event, Stream *stream) {
    event->last_task = resolved(stream)->last_task;
    return use_context();
}

int cudaEventRecordWithFlags(Stream *event, Stream *stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

int cudaEventQuery(Stream *event) { return cudaStreamQuery(event); }

int cudaEventSynchronize(Stream *event) { return cudaStreamSynchronize(event); }

int cudaEventElapsedTime(float *milliseconds, Stream *start, Stream *end) {
    *milliseconds = 0;
    return cudaSuccess;
}

int cudaDeviceSynchronize(void) { return await_task(issued); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -3;
    return use_context();
}

int cudaStreamIsCapturing(Stream *stream, int *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(Stream *stream, int *status) {
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(Stream *stream, int *status) {
    return cudaStreamIsCapturing(stream, status);
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, Stream *stream) {
    CHECK(cudaStreamSynchronize(stream));
    memmove(to, from, bytes);
    return cudaSuccess;
}

int cudaMemsetAsync(void *to, int byte, size_t bytes, Stream *stream) {
    CHECK(cudaStreamSynchronize(stream));
    memset(to, byte, bytes);
    return cudaSuccess;
}

SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

/* A kernel does nothing. kernels/sitecustomize.py has the CPU do the work where a test needs it. */

int cudaLaunchKernel(void) { return use_context(); }

int __cudaLaunchKernel(void) { return use_context(); }

SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)

static void sleep_for(void *milliseconds) { usleep((intptr_t)milliseconds * 1000); }

/* Tests call this through ctypes, to queue a kernel that takes its time. */
void standin_slow_kernel(int milliseconds) { enqueue(NULL, sleep_for, (void *)(intptr_t)milliseconds); }
