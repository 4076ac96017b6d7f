/* The driver, NVML, and the runtime's calls on devices and memory. A GPU's memory is the host's. */
#include "standin.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <sys/utsname.h>

static const size_t GPU_BYTES = 1L << 33;

__thread cudaError_t last_error;
_Atomic cudaError_t lasting_error;

static pid_t started_by;
static int visible_count, visible[MAX_GPUS];
static _Atomic bool has_context[MAX_GPUS];
static __thread int current;

const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

const char *host_name(void) {
    static __thread struct utsname system;
    uname(&system);
    return setting("NCCL_HOSTID", system.nodename);
}

void note(const char *format, ...) {
    char text[200];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    int log = open(setting("STANDIN_LOG", "/dev/null"), O_WRONLY | O_APPEND | O_CREAT, 0666);
    dprintf(log, "%s rank %s: %s\n", host_name(), setting("RANK", "none"), text);
    close(log);
}

static int installed_count(void) {
    bool one_is_missing = fnmatch(setting("STANDIN_MISSING", ""), host_name(), 0) == 0;
    return atoi(setting("STANDIN_GPUS", "4")) - one_is_missing;
}

static cudaError_t defect_of(int gpu) {
    char hosts[64];
    int broken, error;
    if (sscanf(setting("STANDIN_BROKEN", ""), "%63[^:]:%d:%d", hosts, &broken, &error) != 3)
        return cudaSuccess;
    return broken == gpu && fnmatch(hosts, host_name(), 0) == 0 ? error : cudaSuccess;
}

int current_gpu(void) { return visible[current]; }

/* Tests call this through ctypes. From then on, the GPU answers every call with this error. */
void standin_break(cudaError_t error) { lasting_error = error; }

/* The driver starts once, reads its variables then, and is of no use to a forked child. */

static void read_visible_gpus(const char *list) {
    if (!list) {
        for (; visible_count < installed_count(); visible_count++)
            visible[visible_count] = visible_count;
        return;
    }
    char *copy = strdup(list), *rest = copy, *entry;
    while ((entry = strsep(&rest, ","))) {
        int gpu;
        bool is_valid = sscanf(entry, "%d", &gpu) == 1 || sscanf(entry, "%*3[GPUMI]-%d", &gpu) == 1;
        if (!is_valid || gpu < 0 || gpu >= installed_count())
            break;
        visible[visible_count++] = gpu;
    }
    free(copy);
}

static void start_driver(void) {
    started_by = getpid();
    read_visible_gpus(getenv("CUDA_VISIBLE_DEVICES"));
    note("driver with CUDA_LAUNCH_BLOCKING=%s", setting("CUDA_LAUNCH_BLOCKING", ""));
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_driver);
    if (started_by != getpid())
        return cudaErrorInitializationError;
    return visible_count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t use_context(void) {
    CHECK(cuInit(0));
    CHECK(defect_of(current_gpu()));
    if (!atomic_exchange(&has_context[current], true))
        note("context on GPU %d", current_gpu());
    CHECK(lasting_error);
    return cudaSuccess;
}

int cuDeviceGetCount(int *count) {
    *count = visible_count;
    return started_by == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[device];
    return cudaSuccess;
}

int cuCtxGetCurrent(void **context) {
    *context = has_context[current] ? &visible[current] : NULL;
    return cudaSuccess;
}

int cuDriverGetVersion(int *version) {
    *version = 13020;
    return cudaSuccess;
}

int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }

static int not_supported(void) { return cudaErrorNotSupported; }

int cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags, int *outcome
) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function)
        *function = not_supported;
    if (outcome)
        *outcome = 0;
    return cudaSuccess;
}

/* NVML counts all of the machine's GPUs, and does not start the driver. */

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = installed_count();
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
    *handle = index + 1;
    return 0;
}

int nvmlDeviceGetUUID(intptr_t handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", handle - 1);
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }

/* A test gives each GPU's utilisation, as in STANDIN_BUSY=90,0. Each per cent holds 1 MB. */
static unsigned busy_share(intptr_t handle) {
    const char *shares = setting("STANDIN_BUSY", "");
    while (--handle && shares)
        shares = strchr(shares, ',') ? strchr(shares, ',') + 1 : NULL;
    return shares ? atoi(shares) : 0;
}

int nvmlDeviceGetUtilizationRates(intptr_t handle, unsigned rates[2]) {
    rates[0] = rates[1] = busy_share(handle);
    return 0;
}

int nvmlDeviceGetMemoryInfo(intptr_t handle, unsigned long long total_free_used[3]) {
    total_free_used[0] = GPU_BYTES;
    total_free_used[2] = busy_share(handle) << 20;
    total_free_used[1] = GPU_BYTES - total_free_used[2];
    return 0;
}

/* Each thread has a current device, and the first call that needs a context makes one there. */

int cudaGetDeviceCount(int *count) {
    CHECK(cuInit(0));
    *count = visible_count;
    return cudaSuccess;
}

int cudaGetDevice(int *device) {
    CHECK(cuInit(0));
    *device = current;
    return cudaSuccess;
}

int cudaSetDevice(int device) {
    CHECK(cuInit(0));
    if (device < 0 || device >= visible_count)
        return last_error = cudaErrorInvalidDevice;
    current = device;
    return use_context();
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    CHECK(cuInit(0));
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in",
        .major = 9,
        .totalGlobalMem = GPU_BYTES,
        .warpSize = 32,
        .multiProcessorCount = 1,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .pciBusID = visible[device],
    };
    return cudaSuccess;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
    return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 0;
    return cudaSuccess;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return cudaSuccess;
}

int cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = GPU_BYTES;
    return use_context();
}

int cudaMalloc(void **memory, size_t bytes) {
    CHECK(use_context());
    if (bytes > GPU_BYTES || posix_memalign(memory, 512, bytes))
        return last_error = cudaErrorMemoryAllocation;
    memset(*memory, 0, bytes);
    return cudaSuccess;
}

int cudaHostAlloc(void **memory, size_t bytes, unsigned flags) { return cudaMalloc(memory, bytes); }

int cudaFree(void *memory) {
    free(memory);
    return cudaSuccess;
}

int cudaFreeHost(void *memory) { return cudaFree(memory); }
