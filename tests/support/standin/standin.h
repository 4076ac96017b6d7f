/* What the parts of the stand-in share. README.md says what it assumes, and on what authority. */
#pragma once
#define _GNU_SOURCE
#include <driver_types.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_GPUS = 16 };

/* Return an error as CUDA's runtime does, which also keeps it for cudaGetLastError. */
#define CHECK(call)                       \
    do {                                  \
        cudaError_t error_ = (call);      \
        if (error_)                       \
            return last_error = error_;   \
    } while (0)

/* Define a function that has nothing to do here, whatever its arguments. */
#define SUCCEEDS(name) \
    int name(void) { return 0; }

/* These are in devices.c. */
extern __thread cudaError_t last_error;
extern _Atomic cudaError_t lasting_error;
const char *setting(const char *name, const char *otherwise);
const char *host_name(void);
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
int current_gpu(void);
cudaError_t use_context(void);

/* These are in streams.c. A stream or an event is the number of the last task put into it. */
typedef struct {
    _Atomic long last_task;
} Stream;
void enqueue(Stream *stream, void (*run)(void *), void *argument);
bool is_idle(void);
